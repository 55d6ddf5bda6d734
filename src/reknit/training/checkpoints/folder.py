"""A folder of checkpoints: their names, and how they are published, pruned and set aside. It imports no torch."""

import contextlib
import os
import re
import secrets
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from reknit.errors import CheckpointError, FolderError, UsageError
from reknit.system.locks import FolderLock, lock_folder
from reknit.training.checkpoints.bucket import Bucket
from reknit.training.checkpoints.directory import Directory
from reknit.training.checkpoints.lease import Lease
from reknit.training.checkpoints.storage import WRITING

WORD = r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}"
UNVERIFIED = "unverified"
ROLLED_BACK = "rolled-back"
OTHER_RUN = "other-run"
EXIT_SPOOL = ".last-step-"
"""Begins the name of a temporary folder for the files of a worker that exits."""
_STATUSES = (WRITING, UNVERIFIED, ROLLED_BACK, OTHER_RUN)

_NAME = re.compile(
    rf"(?P<file>(?:(?P<name>{WORD})\.)?(?:loop(?P<loop>\d+)-)?step-(?P<step>\d+)-v(?P<version>\d+)\.pt)"
    rf"(?:\.(?P<status>{'|'.join(_STATUSES)})|\.\w+\.(?P<partial>partial))?"
)
_PART = re.compile(rf"(?P<part>(?P<file>.+\.pt)\.[0-9a-f]{{8}}\.part)(?:\.{WRITING}|\.\w+\.partial)?")
_FROZEN_PART = re.compile(r"frozen-[0-9a-f]{16}\.part")
_TRIAL_BYTES = 8192
_QUICK_LOOK_S = 3.0


class CheckpointId(NamedTuple):
    step: int
    version: int
    """That of the group that wrote it, which only rises from run to run."""
    loop: int = 1
    name: str | None = None

    @property
    def file_name(self) -> str:
        prefix = (f"{self.name}." if self.name else "") + (f"loop{self.loop}-" if self.loop > 1 else "")
        return f"{prefix}step-{self.step:09d}-v{self.version}.pt"

    def part_name(self, token: str) -> str:
        """With another `token` for each try at a checkpoint, the parts of two tries cannot be mixed up."""
        return f"{self.file_name}.{token}.part"

    @property
    def moment(self) -> tuple[str | None, int, int]:
        """What it has in common with its parts. In a bucket it may be published under a later version."""
        return self.name, self.loop, self.step

    @property
    def age(self) -> tuple[int, int, int]:
        """Is higher for the newer of two with one name. A job that went back may give that name to an earlier step."""
        return (self.version, self.loop, self.step) if self.name else (self.loop, self.step, self.version)


class CheckpointFile(NamedTuple):
    id: CheckpointId
    file_name: str
    size: int
    status: str | None
    """Why it does not count, if it does not."""


class CheckpointFolder:
    """Its methods raise `OSError` if the disk or the store does."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        text = os.fspath(location).removeprefix("file://").removeprefix("local://")
        self.storage = Bucket(text) if "://" in text else Directory(Path(text).absolute())
        self.has_seen_any = False
        """The last answer of `has_any`. A bucket that has had a checkpoint is not asked again."""
        self._holder: tuple[str, Callable[[], bool]] | None = None
        self._lock: FolderLock | Lease | None = None

    def __str__(self) -> str:
        return self.storage.location

    @classmethod
    def at_or_in(cls, location: str | os.PathLike[str]) -> "CheckpointFolder":
        """`location` may also be a run folder."""
        outer = cls(location)
        inner = cls(f"{outer.location}/checkpoints")
        return inner if not outer.files() and inner.storage.sizes() else outer

    @property
    def location(self) -> str:
        """The folder's path or URL, with its secrets."""
        return self.storage.url if isinstance(self.storage, Bucket) else self.storage.location

    @property
    def identity(self) -> str:
        """Equal for members that share this folder. All share a bucket."""
        return self._lock.identity if isinstance(self._lock, FolderLock) else ""

    @property
    def spool(self) -> Path:
        """A local folder for temporary files."""
        return Path(tempfile.gettempdir() if self.storage.is_bucket else str(self))

    def path_of(self, file_name: str) -> str:
        """Under a URL this is only for messages, because its secrets are masked."""
        return f"{self}/{file_name}"

    def claim(self, job: str, is_lead: Callable[[], bool] = lambda: True, *, is_initial: bool = True) -> None:
        """Keep other jobs out. A replacement must get in even if the disk has filled up, or the store is down."""
        self._holder = job, is_lead
        try:
            if is_initial and self.storage.is_bucket:
                Lease(self.storage, job, is_lead).take()
            self.reclaim()
            if is_initial:  # A folder which refuses anything that a checkpoint needs then shows at the start.
                with self.storage.create(trial := f".trial-{secrets.token_hex(4)}") as file:
                    file.write(bytes(_TRIAL_BYTES))
                self.storage.remove(trial)
                for left in () if self.storage.is_bucket else self.spool.glob(f"{EXIT_SPOOL}*"):
                    shutil.rmtree(left, ignore_errors=True)  # A supervisor was killed before it could.
        except OSError as error:
            self.release()
            advice = ". Check that the bucket exists, and that the keys may list, read, write and delete in it"
            raise FolderError(
                f"cannot write checkpoints to the folder {self}: {root_cause(error)}{advice * self.storage.is_bucket}"
            ) from None

    def reclaim(self) -> None:
        """Undo `release`."""
        if self._lock is not None or self._holder is None:
            return
        if self.storage.is_bucket:
            self._lock = Lease(self.storage, *self._holder)
            self._lock.keep()
        else:
            self._lock = lock_folder(Path(str(self)), self._holder[0])

    def release(self) -> None:
        lock = self._lock
        self._lock = None
        if lock is not None:
            lock.close()

    def require_claim(self) -> None:
        if isinstance(self._lock, FolderLock):
            self._lock.renew()
        elif self._holder is not None and self.storage.is_bucket:
            Lease(self.storage, *self._holder).require()

    def files(self, timeout_s: float | None = None) -> list[CheckpointFile]:
        """Every checkpoint file, even one that does not count. `timeout_s` shortens the wait for a URL."""
        sizes = self.storage.sizes(timeout_s)
        files = []
        for match in filter(None, map(_NAME.fullmatch, sizes)):
            name = match[0]
            file = match["file"]
            status = WRITING if match["partial"] else match["status"]
            if status is None and any(sizes.get(f"{file}.{each}") == 0 for each in _STATUSES):
                continue
            if match["status"] and not sizes[name] and file in sizes:
                name = file
            files.append(CheckpointFile(_id_of(match), name, sizes[name], status))
        return files

    def published(self, *, loop: int | None = None, name: str | None = None) -> list[CheckpointFile]:
        """The checkpoints of one name, or those without any name. The newest comes first."""
        files = (file for file in self.files() if not file.status and file.id.name == name)
        return sorted((file for file in files if loop in (None, file.id.loop)), key=lambda file: file.id.age)[::-1]

    def has_any(self) -> bool:
        """Whether any loop has a checkpoint without a name. One that is still being written counts."""
        if not (self.storage.is_bucket and self.has_seen_any):
            with contextlib.suppress(OSError):
                files = self.files(_QUICK_LOOK_S)
                self.has_seen_any = any(not file.id.name and file.status in (None, WRITING) for file in files)
        return self.has_seen_any

    def read_note(self, topic: str) -> str | None:
        """A note is a word in the name of an empty file, for what a worker must know before it loads a checkpoint."""
        notes = (name.removeprefix(f".{topic}-") for name in self.storage.sizes() if name.startswith(f".{topic}-"))
        return next(filter(str.isalnum, notes), None)

    def has_note(self, topic: str, word: str) -> bool:
        """This asks for the file by its name, since a network file system may list what it saw a while ago."""
        return Path(self.path_of(f".{topic}-{word}")).exists()

    def write_note(self, topic: str, word: str) -> None:
        self.storage.touch([note := f".{topic}-{word}"])
        for name in self.storage.sizes():
            if name.startswith(f".{topic}-") and not name.startswith(f"{note}.") and name != note:
                self.storage.remove(name)

    def part_sizes(self) -> Counter[tuple[str | None, int, int]]:
        """The bytes of the parts of sharded checkpoints, by `CheckpointId.moment`."""
        sizes = Counter[tuple[str | None, int, int]]()
        for id, _, _, size in self._parts():
            sizes[id.moment] += size
        return sizes

    def has_whole(self, name: str) -> bool:
        sizes = self.storage.sizes()
        return name in sizes and f"{name}.{WRITING}" not in sizes

    def next_version(self) -> int:
        """From this version on, a new file neither has the name of one that is here, nor loses to it."""
        return max((file.id.version + bool(file.id.name or file.status) for file in self.files()), default=0)

    def read_file(self, name: str) -> BinaryIO:
        """Use it in a `with`."""
        return self.storage.open(checked_name(name))

    def write_file(self, name: str, size: int = 0) -> contextlib.AbstractContextManager[BinaryIO]:
        """Publish the bytes that the block writes, whole or not at all. `size` says roughly how many they are."""
        self.require_claim()
        return self.storage.publish(checked_name(name), size, self.require_claim)

    def free_id(self, id: CheckpointId) -> CheckpointId | None:
        """A bucket cannot replace a file in one move. None means that this named one is there already."""
        taken = {file.id for file in self.files() if file.status != WRITING} if self.storage.is_bucket else set()
        if id.name and id in taken:
            return None
        while id in taken:
            id = id._replace(version=id.version + 1)
        return id

    def remove_abandoned(self, version: int) -> None:
        """Remove what killed writers have left. One of a later version may be this writer's successor."""
        for file in self.files():
            if file.status == WRITING and (file.id.version <= version or not self.storage.is_bucket):
                self.storage.remove_abandoned(file.id.file_name)

    def prune(self, written: CheckpointId, keep: int, progress: dict[str, Any]) -> None:
        """Never anything newer than `written`: this may be an evicted lead that has woken up."""
        self.require_claim()
        if written.name:
            doomed = self.published(name=written.name)[1:]
        else:
            older = [file for file in self.published(loop=written.loop) if file.id.age <= written.age]
            sound = _last_sound(older, progress)
            doomed = [file for file in older[keep:] if file not in sound]
        for file in doomed:
            with contextlib.suppress(OSError):
                self.storage.remove(file.file_name)
        for file in self.files() if self.storage.is_bucket else ():
            if file.status == WRITING and file.id.name == written.name and file.id.age < written.age:
                self._remove_unfinished(file.id.file_name)

    def prune_parts(self, written: CheckpointId, listed: Collection[str]) -> None:
        """Remove the parts that no checkpoint can list, unless they are newer than `written`."""
        if not (parts := list(self._parts())):
            return
        others = {file.id.moment for file in self.files() if file.status != WRITING and file.id != written}
        for id, part, name, _ in parts:
            if id.name == written.name and id.age <= written.age and id.moment not in others and part not in listed:
                self.storage.remove_abandoned(part)
                self.storage.remove(name)

    def set_aside(self, loop: int, after: int, status: str) -> list[str]:
        """Hide the checkpoints of later steps and loops, named ones too. Returns the files that now mark them."""
        later = [file for file in self.files() if not file.status and (file.id.loop, file.id.step) > (loop, after)]
        return self.hide(later, status)

    def hide(self, files: Iterable[CheckpointFile], status: str) -> list[str]:
        """Returns the files that now mark these."""
        self.require_claim()
        # The newest go first, so that what is left at any moment is the past of one job.
        names = [file.file_name for file in sorted(files, key=lambda file: (file.id.loop, file.id.step), reverse=True)]
        self.storage.hide(names, status)
        return [self.path_of(f"{name}.{status}") for name in names]

    def rolled_back(self) -> tuple[str, ...]:
        """The names of those that a rollback has set aside, and of which another machine's disk may have copies."""
        with contextlib.suppress(OSError):  # The search for a checkpoint will report it.
            if not self.storage.is_bucket:
                return tuple(file.id.file_name for file in self.files() if file.status == ROLLED_BACK)
        return ()

    def mark_rolled_back(self, names: Iterable[str]) -> None:
        """Also where there is no such file, since the marks keep later checkpoints from getting the same names."""
        if marks := [f"{name}.{ROLLED_BACK}" for name in filter(_NAME.fullmatch, names)]:
            with contextlib.suppress(OSError):
                self.storage.touch(marks)

    def _parts(self) -> Iterator[tuple[CheckpointId, str, str, int]]:
        """For each file of a part: its checkpoint, the part, and the file's name and size."""
        for name, size in self.storage.sizes().items():
            if (part := _PART.fullmatch(name)) and (match := _NAME.fullmatch(part["file"])):
                yield _id_of(match), part["part"], name, size

    def _remove_unfinished(self, name: str) -> None:
        self.storage.remove_abandoned(name)
        with contextlib.suppress(OSError):
            self.storage.remove(name)
            self.storage.remove(f"{name}.{WRITING}")


def require_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(WORD, name):
        raise UsageError(
            f"a checkpoint's name becomes part of a file name, so it must be one word such as 'best', of at most 64 "
            f"letters, digits, '-' and '_', got {name!r}"
        )


def root_cause(error: BaseException) -> str:
    """`torch.save` buries a full disk under an error about file positions."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    return (cause and (cause.strerror or str(cause))) or str(error)


def _id_of(match: re.Match[str]) -> CheckpointId:
    return CheckpointId(int(match["step"]), int(match["version"]), int(match["loop"] or 1), match["name"])


def frozen_part_name(digest: str) -> str:
    """Any number of checkpoints may list such a part, so it is never removed."""
    return f"frozen-{digest[:16]}.part"


def checked_name(name: str) -> str:
    """The name may have come from another machine, or from a file."""
    main = part["file"] if (part := _PART.fullmatch(name)) else name
    if not (_NAME.fullmatch(main) or _FROZEN_PART.fullmatch(name)):
        raise CheckpointError(f"{name!r} is not the name of a checkpoint")
    return name


def _last_sound(files: list[CheckpointFile], progress: dict[str, Any]) -> list[CheckpointFile]:
    """The newest of a verified step, and the newest from before the state was spoiled."""
    verified = progress.get("verified")
    spoiled_in = progress.get("spoiled_in")
    of_verified = [file for file in files if verified is not None and file.id.step <= verified]
    unspoiled = [file for file in files if spoiled_in is not None and file.id.step < spoiled_in]
    return of_verified[:1] + unspoiled[:1]
