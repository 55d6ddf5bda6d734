"""Copies of a job's files on the driver's machine.

Ray removes a machine when the job no longer needs it, and a cloud may take all of them at once. So unless they share a
file system with the driver, it copies their event logs, their checkpoints and what the script has written, and gives
the checkpoints to each new machine.
"""

import asyncio
import math
import os
import re
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from reknit.core.events import Event
from reknit.errors import UsageError
from reknit.observe.status import read_status
from reknit.system.lines import LineBuffer

_PIECE_BYTES = 1 << 24
_PARTIAL = ".copy-"
_OUTPUT = "files"
_CHECKPOINT_FILES = (
    ".reference-world-size-*",
    ".untracked",
    "best-model-*.tar",
    "*.part",
    "*step-*.pt",
    "*step-*.pt.rolled-back",
)
"""None of these changes once it has its name. A checkpoint comes after the files that it needs."""
_SET_ASIDE = (".rolled-back", ".unverified", ".other-run")
_STEP = re.compile(r"(?P<family>.*)step-(?P<step>\d+)(-v(?P<version>\d+))?.*(?P<kind>\.\w+)")

_Call = Callable[..., Awaitable[Any]]
"""Calls a method of `Files`, by its name, on some machine."""


class Files:
    """One machine's files. The actors are of this class, and the driver has one for its own."""

    def checkpoint_files(self, folder: Path) -> list[str]:
        """Of each kind, the newest comes first."""
        found = (sorted(folder.glob(pattern), reverse=True) for pattern in _CHECKPOINT_FILES)
        return [file.name for files in found for file in files]

    def files_set_aside(self, folder: Path) -> dict[str, str]:
        """The name that each had, and the name that it has now."""
        return {file.stem: file.name for ending in _SET_ASIDE for file in folder.glob(f"*step-*.pt{ending}")}

    def written_since(self, folder: Path, since: float, run_dir: Path) -> dict[Path, float]:
        """When each file below `folder` was written. The ctime is used, since a copy may keep its original's mtime."""
        written = {}
        for parent, folders, names in os.walk(folder):
            folders[:] = [name for name in folders if _may_be_output(Path(parent, name), run_dir)]
            for file in (Path(parent, name) for name in names if _may_be_output(Path(parent, name), run_dir)):
                with suppress(FileNotFoundError):
                    if file.is_file() and (changed := file.lstat().st_ctime) >= since:
                        written[file.relative_to(folder)] = changed
        return written

    def read(self, file: Path, offset: int) -> bytes | None:
        """None if there is no such file."""
        with suppress(FileNotFoundError), file.open("rb") as opened:
            return os.pread(opened.fileno(), _PIECE_BYTES, offset)
        return None

    def size(self, file: Path) -> int | None:
        return file.stat().st_size if file.exists() else None

    def append(self, file: Path, data: bytes) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as opened:
            opened.write(data)

    def publish(self, file: Path, name: str) -> None:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
        file.replace(file.with_name(name))

    def remove(self, file: Path) -> None:
        file.unlink(missing_ok=True)


class LogCopy:
    """Follows one node's event log, and copies it unless the driver can read the log itself."""

    def __init__(self, node: Any, log: Path, copy: Path | None, offset: int) -> None:
        self._node, self._log, self._copy, self._offset = node, log, copy, offset
        self._lines = LineBuffer()

    async def new_events(self) -> list[Event]:
        events = []
        while data := await self._node.read.remote(self._log, self._offset):
            self._offset += len(data)
            lines = self._lines.feed(data)
            if self._copy:
                with suppress(OSError):  # A full disk here must not end the job.
                    Files().append(self._copy, b"".join(line + b"\n" for line in lines))
            for line in lines:
                with suppress(msgspec.DecodeError):  # A full disk can cut a line short.
                    events.append(msgspec.json.decode(line, type=Event))
        return events


class CheckpointCopy:
    def __init__(self, run_dir: Path, checkpoint_dir: str | None) -> None:
        is_on_disk = checkpoint_dir is not None and "://" not in checkpoint_dir
        self._folder = Path(str(checkpoint_dir)) if is_on_disk else run_dir / "checkpoints"
        self._copied: set[Path] = set()
        self._fetching = asyncio.Lock()
        with suppress(UsageError):  # A new run has no log.
            self.note(read_status(run_dir)[0].checkpoint)
        for left_over in self._folder.glob(f"{_PARTIAL}*"):
            left_over.unlink(missing_ok=True)

    def note(self, checkpoint: str | None) -> bool:
        """Learn from a checkpoint's path where the script keeps them. Returns False for a bucket."""
        if checkpoint is None or "://" in checkpoint:
            return False
        self._folder = Path(checkpoint).parent
        return True

    async def give(self, node: Any) -> None:
        await _copy_missing(self._folder, _here, _on(node))

    async def fetch(self, node: Any) -> None:
        """The copies that this machine has replaced with newer ones are deleted here too."""
        async with self._fetching:
            folder = self._folder
            self._copied |= await _copy_missing(folder, _on(node), _here)
            theirs = await node.checkpoint_files.remote(folder)
            here = [name for name in theirs if (folder / name).exists()]
            for file in [each for each in self._copied if each.name not in theirs]:
                if any(replaces(name, file.name) for name in here):
                    file.unlink(missing_ok=True)
                    self._copied.remove(file)


class OutputCopy:
    """What the script has written below its working folder, such as the trained model."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / _OUTPUT
        self._run_dir = run_dir
        self._copied: dict[Path, float] = {}
        self._fetching = asyncio.Lock()

    async def fetch(self, node: Any, folder: Path, since: float, *, is_final: bool) -> int:
        """Returns how many files it has copied. Of two with one name, a final one is kept, or else the newer.

        If some cannot be copied, it raises the first error once it has tried all the others.
        """
        written = await node.written_since.remote(folder, since, self._run_dir)
        copied, errors = 0, []
        # The newest go first, so that a download cannot take the time or the room that the model needs.
        for name in sorted(written, key=written.get, reverse=True):
            claim = math.inf if is_final else written[name]
            async with self._fetching:
                wins = claim > self._copied.get(name, 0)
                try:
                    if wins and await _copy(folder / name, _on(node), self.folder / name, _here):
                        self._copied[name] = claim
                        copied += 1
                except OSError as error:
                    errors.append(error)
        if errors:
            raise errors[0]
        return copied


def replaces(name: str, other: str) -> bool:
    """Whether both files are of one kind, loop and name, and the first is the newer."""
    new, old = _STEP.fullmatch(name), _STEP.fullmatch(other)
    if not (new and old and new.group("family", "kind") == old.group("family", "kind")):
        return False
    fields = ("version", "step") if "." in new["family"] else ("step", "version")  # A name may go to an earlier step.
    return [int(new[each] or 0) for each in fields] > [int(old[each] or 0) for each in fields]


def _may_be_output(path: Path, run_dir: Path) -> bool:
    """The working folder may be a home, with its caches, or the root of a container, with its mounts."""
    is_ours = path.parent == run_dir and (path.name in (_OUTPUT, "checkpoints") or path.match("events*.jsonl"))
    return not (is_ours or path.name.startswith((".", "__pycache__")) or os.path.ismount(path))


async def _here(method: str, *arguments: object) -> Any:
    return await asyncio.to_thread(getattr(Files(), method), *arguments)


def _on(node: Any) -> _Call:
    return lambda method, *arguments: getattr(node, method).remote(*arguments)


async def _copy_missing(folder: Path, source: _Call, target: _Call) -> set[Path]:
    """Returns the files that it copied. A checkpoint that either side has set aside stays so, on the target."""
    present = await target("checkpoint_files", folder)
    for name, new_name in (await source("files_set_aside", folder)).items():
        if name in present:
            await target("publish", folder / name, new_name)
    set_aside = await target("files_set_aside", folder)
    known = {*present, *set_aside, *set_aside.values()}
    missing = [folder / name for name in await source("checkpoint_files", folder) if name not in known]
    return {file for file in missing if await _copy(file, source, file, target)}


async def _copy(file: Path, source: _Call, copy: Path, target: _Call) -> bool:
    """Returns False if the job has meanwhile deleted the file, in favour of a newer one."""
    partial, offset = copy.with_name(_PARTIAL + secrets.token_hex(4)), 0
    try:
        while (data := await source("read", file, offset)) is not None:
            await target("append", partial, data)
            offset += len(data)
            if not data:
                await target("publish", partial, copy.name)
                return True
        return False
    finally:
        await target("remove", partial)
