"""Finds the file behind some memory. On other systems than Linux it finds nothing."""

import bisect
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_MAPPING = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) \S+ ([0-9a-f]+) \S+ (\d+) +(.*)\n(?:.*\n)*?Anonymous: +(\d+) kB", re.M)


class MappedFile(NamedTuple):
    path: Path
    inode: int
    length: int
    """How much of the file the memory needs."""

    def is_cut_short(self) -> bool:
        """To read the memory would then kill the process. A file that has been deleted or replaced is still whole."""
        with suppress(OSError):
            now = self.path.stat()
            return now.st_ino == self.inode and now.st_size < self.length
        return False


class Mappings:
    """The files that this process has mapped, and of whose pages it has changed none."""

    def __init__(self) -> None:
        text = ""
        with suppress(OSError):
            text = Path("/proc/self/smaps").read_text(errors="surrogateescape")
        self._found = [
            (int(start, 16), int(stop, 16), int(offset, 16), int(inode), path)
            for start, stop, offset, inode, path, changed_kb in _MAPPING.findall(text)
            if path.startswith("/") and not path.endswith(" (deleted)") and changed_kb == "0"
        ]

    def file_at(self, address: int, size: int) -> MappedFile | None:
        if not (at := bisect.bisect(self._found, address, key=lambda each: each[0])):
            return None
        start, stop, offset, inode, path = self._found[at - 1]
        return MappedFile(Path(path), inode, offset + address - start + size) if address + size <= stop else None
