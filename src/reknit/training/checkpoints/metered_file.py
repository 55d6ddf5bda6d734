"""A file that reports its progress, so that a slow disk is not taken for a hung worker."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

_PIECE_BYTES = 1 << 20
_SYNC_BYTES = 64 << 20
"""Left to the end, one sync would have to wait for the whole file."""


class MeteredFile(io.FileIO):
    def __init__(self, path: Path, mode: str, on_progress: Callable[[], None], *, syncs_early: bool = False) -> None:
        super().__init__(path, mode)
        self._on_progress = on_progress
        self._syncs_early = syncs_early
        self._unsynced = 0

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        done = 0
        while done < len(view):
            done += (written := super().write(view[done : done + _PIECE_BYTES]))
            self._unsynced += written
            if self._syncs_early and self._unsynced >= _SYNC_BYTES:
                self.sync()
            self._on_progress()
        return done

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        done = 0
        while done < len(view) and (read := super().readinto(view[done : done + _PIECE_BYTES])):
            done += read
            self._on_progress()
        return done

    def sync(self) -> None:
        os.fsync(self.fileno())
        self._unsynced = 0
