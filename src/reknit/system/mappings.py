"""Finds the file behind some memory. On other systems than Linux it finds nothing."""

import bisect
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from reknit.system.linux import boot_id

_MAPPING = re.compile(r"^(\w+)-(\w+) \S+ (\w+) (\S+) (\d+) +(.*)\n(?:.*\n)*?Anonymous: +(\d+) kB", re.M)


class MappedFile(NamedTuple):
    """A file that has been deleted, or replaced by another, is still whole for those who have it mapped."""

    path: Path
    device: str
    inode: int
    length: int
    """How much of the file the memory needs."""
    modified_ns: int

    @property
    def identity(self) -> str:
        """Processes for which this is equal have the very same file."""
        return f"{boot_id()} {self.device} {self.inode}"

    def is_cut_short(self) -> bool:
        """To read the memory would then kill the process."""
        return (now := _stat(self.path, self.inode)) is not None and now.st_size < self.length

    def may_have_changed(self) -> bool:
        return (now := _stat(self.path, self.inode)) is not None and now.st_mtime_ns != self.modified_ns


class Mappings:
    """The files that this process has mapped, and of whose pages it has changed none."""

    def __init__(self) -> None:
        text = ""
        with suppress(OSError):
            text = Path("/proc/self/smaps").read_text(errors="surrogateescape")
        self._found = [
            (int(start, 16), int(stop, 16), int(offset, 16), device, int(inode), Path(path))
            for start, stop, offset, device, inode, path, changed_kb in _MAPPING.findall(text)
            if path.startswith("/") and not path.endswith(" (deleted)") and changed_kb == "0"
        ]

    def file_at(self, address: int, size: int) -> MappedFile | None:
        if not (at := bisect.bisect(self._found, address, key=lambda each: each[0])):
            return None
        start, stop, offset, device, inode, path = self._found[at - 1]
        if address + size > stop:
            return None
        now = _stat(path, inode)
        return MappedFile(path, device, inode, offset + address - start + size, now.st_mtime_ns if now else 0)


def _stat(path: Path, inode: int) -> os.stat_result | None:
    with suppress(OSError):
        now = path.stat()
        return now if now.st_ino == inode else None
    return None
