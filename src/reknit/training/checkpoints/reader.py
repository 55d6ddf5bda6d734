"""Finds and reads the checkpoints of one loop."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from reknit.errors import CheckpointError
from reknit.training.checkpoints import file_format
from reknit.training.checkpoints.backlog import StorageWaits
from reknit.training.checkpoints.folder import CheckpointFile, CheckpointFolder
from reknit.training.warn import WarnOnce

Found = tuple[CheckpointFile, dict[str, Any]]


class Reader:
    def __init__(self, folder: CheckpointFolder, loop: int, waits: StorageWaits, warn: WarnOnce) -> None:
        self.folder = folder
        self.loop = loop
        self._waits = waits
        self._warn = warn.each_time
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

    def read(self, *, is_mapped: bool) -> Found:
        """The checkpoint that `find` has found."""
        if not self._found:
            raise CheckpointError("told to resume, but no checkpoint was found")
        if not (self.folder.storage.is_bucket or is_mapped):  # `find` has checked this file already.
            path = Path(self.folder.path_of(self._found[0].file_name))
            if "parts" not in (content := self._waits.insist(lambda: file_format.read(path, self._waits.note))):
                return self._found[0], content
        return self._read_newest(self._found, is_mapped=is_mapped)

    def read_final(self, step: int) -> dict[str, Any] | None:
        """The checkpoint of `step`, mapped into memory."""
        return self._read_newest(files, is_mapped=True)[1] if (files := self._published(step)) else None

    def read_later(self, step: int) -> Found | None:
        """A valid checkpoint beyond `step`, which this node may have brought along. All nodes see the same bucket."""
        with suppress(OSError, CheckpointError):
            if not self.folder.storage.is_bucket:
                later = [file for file in self.folder.published(loop=self.loop) if file.id.step > step]
                return file_format.read_newest(self.folder, later, lambda _: None, is_mapped=True)
        return None

    def has_later_loop(self) -> bool:
        return any(file.id.loop > self.loop for file in self._waits.insist(self.folder.published))

    def next_version(self) -> int:
        return self._waits.insist(self.folder.next_version)

    def _published(self, step: int | None) -> list[CheckpointFile]:
        files = self._waits.insist(lambda: self.folder.published(loop=self.loop))
        return [file for file in files if step in (None, file.id.step)]

    def _read_newest(self, files: list[CheckpointFile], *, is_mapped: bool) -> Found:
        spool = self.folder.spool if self.folder.storage.is_bucket else None
        return self._waits.insist(
            lambda: file_format.read_newest(self.folder, files, self._warn, spool, is_mapped=is_mapped)
        )
