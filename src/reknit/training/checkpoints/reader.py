"""Finds and reads the checkpoints of one loop."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from reknit.errors import CheckpointError
from reknit.training.checkpoints import file_format
from reknit.training.checkpoints.backlog import StorageWaits
from reknit.training.checkpoints.folder import OTHER_RUN, CheckpointFile, CheckpointFolder
from reknit.training.state.recipe import OLDER_RUN
from reknit.training.warn import WarnOnce, some_of

Checkpoint = tuple[CheckpointFile, dict[str, Any]]


class Reader:
    def __init__(self, folder: CheckpointFolder, loop: int, waits: StorageWaits, warn: WarnOnce) -> None:
        self.folder = folder
        self.loop = loop
        self.waits = waits
        self._warn = warn.each_time
        self._spool = folder.spool if folder.storage.is_bucket else None
        self._found: list[CheckpointFile] = []
        """The files that `read` is to try, the newest first."""

    def find(self, step: int | None = None) -> int | None:
        """The step of the newest valid checkpoint, or of that of `step`. Raises if all that there are are damaged.

        Every worker asks, so in a bucket this goes by the names alone, and `read` may fall back to an older one.
        """
        self._found = []
        files = self._published(step)
        if files and not self.folder.storage.is_bucket:
            files = files[files.index(file_format.find_newest(self.folder, files, self._warn)) :]
        self._found = files
        return files[0].id.step if files else None

    def read(self, *, is_mapped: bool) -> Checkpoint:
        """The checkpoint that `find` has found."""
        if not self._found:
            raise CheckpointError("told to resume, but no checkpoint was found")
        if not (self.folder.storage.is_bucket or is_mapped):  # `find` has checked this file already.
            path = Path(self.folder.path_of(self._found[0].file_name))
            if "parts" not in (content := self.waits.insist(lambda: file_format.read(path, self.waits.note))):
                return self._found[0], content
        return self._read_newest(self._found, is_mapped=is_mapped)

    def read_with(self, read: Callable[[str], dict[str, Any]]) -> Checkpoint:
        """As `read`, for a caller that reads the parts in its own way, and raises `Damaged` for one that is."""
        return file_format.first_whole(self.folder, self._found, self._warn, read)

    def read_file(self, name: str) -> dict[str, Any]:
        return self.waits.insist(lambda: file_format.read_main(self.folder, name, self._spool, is_mapped=True))

    def read_part(self, name: str) -> dict[str, Any]:
        return self.waits.insist(lambda: file_format.read_part(self.folder, name, self._spool))

    def peek_at_found(self) -> dict[str, Any] | None:
        """Only on a disk, where that costs next to nothing."""
        return None if self.folder.storage.is_bucket else self._peek(self._found[0])

    def peek_at_newest(self) -> dict[str, Any] | None:
        """As `peek_at_found`, without a check of the file."""
        with suppress(OSError):
            files = [] if self.folder.storage.is_bucket else self.folder.published(loop=self.loop)
            return self._peek(files[0]) if files else None
        return None

    def read_named(self) -> Checkpoint | None:
        """The main file of the newest checkpoint that has a name."""
        for file in sorted(self._named(), key=lambda file: file.id.age, reverse=True):
            with suppress(file_format.Damaged):
                return file, self.read_file(file.file_name)
        return None

    def set_aside_named(self) -> None:
        """A run that starts afresh must not replace an earlier one's files, nor have them taken for its own."""
        self._set_aside(self._named())

    def set_aside_other_runs(self, run: str) -> None:
        """A machine's own disk may have the files of another run. A bucket is the same for all, and so has one run."""
        if not run or self.folder.storage.is_bucket:
            return
        others = []
        has_met_own = set()
        files = [file for file in self.waits.insist(self.folder.files) if not file.status]
        for file in sorted(files, key=lambda file: file.id.age, reverse=True):
            if (kind := (file.id.name, file.id.loop)) not in has_met_own and (content := self._peek(file)):
                if content["progress"].get("run", OLDER_RUN) == run:
                    has_met_own.add(kind)
                else:
                    others.append(file)
        self._set_aside(others)

    def read_final(self, step: int) -> dict[str, Any] | None:
        """The checkpoint of `step`, mapped into memory."""
        return self._read_newest(files, is_mapped=True)[1] if (files := self._published(step)) else None

    def read_later(self, step: int) -> Checkpoint | None:
        """A valid checkpoint beyond `step`, which this node may have brought along. All nodes see the same bucket."""
        with suppress(OSError, CheckpointError):
            if not self.folder.storage.is_bucket:
                later = [file for file in self.folder.published(loop=self.loop) if file.id.step > step]
                return file_format.read_newest(self.folder, later, lambda _: None, is_mapped=True)
        return None

    def last_loop(self) -> int:
        return max((file.id.loop for file in self.waits.insist(self.folder.published)), default=0)

    def next_version(self) -> int:
        return self.waits.insist(self.folder.next_version)

    def _named(self) -> list[CheckpointFile]:
        return [file for file in self.waits.insist(self.folder.files) if file.id.name and not file.status]

    def _peek(self, file: CheckpointFile) -> dict[str, Any] | None:
        with suppress(Exception):  # Its checksum has not been looked at, so it may be damaged in any way.
            return file_format.peek(Path(self.folder.path_of(file.file_name)))
        return None

    def _set_aside(self, files: list[CheckpointFile]) -> None:
        if files:
            paths = self.waits.insist(lambda: self.folder.hide(files, OTHER_RUN))
            self._warn(f"the folder has checkpoints of another run, which are now set aside: {some_of(paths)}")

    def _published(self, step: int | None) -> list[CheckpointFile]:
        files = self.waits.insist(lambda: self.folder.published(loop=self.loop))
        return [file for file in files if step in (None, file.id.step)]

    def _read_newest(self, files: list[CheckpointFile], *, is_mapped: bool) -> Checkpoint:
        return self.waits.insist(
            lambda: file_format.read_newest(self.folder, files, self._warn, self._spool, is_mapped=is_mapped)
        )
