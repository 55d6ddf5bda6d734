"""Files in a directory: on a disk, on a network file system, or in a mounted bucket."""

import contextlib
import errno
import fcntl
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from reknit.training.checkpoints.metered_file import MeteredFile
from reknit.training.checkpoints.storage import Storage

_ABANDONED_S = 3600.0
_NOT_OFFERED = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV, errno.EBADF)


class Directory(Storage):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.location = str(path)

    @cached_property
    def is_bucket(self) -> bool:
        """Whether a file here cannot be renamed or appended to. Finding that out writes one."""
        first = self.path / f".trial-{secrets.token_hex(4)}"
        second = first.with_suffix(".renamed")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            first.write_bytes(b"\0")
            try:
                first.open("a+b").close()
                first.replace(second)
            except OSError as error:
                return error.errno in _NOT_OFFERED
        except OSError:
            pass  # The next real write will report it.
        finally:
            for path in (first, second):
                with contextlib.suppress(OSError):
                    path.unlink()
        return False

    def sizes(self, timeout_s: float | None = None) -> dict[str, int]:
        sizes = {}
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for path in self.path.iterdir():
                with contextlib.suppress(FileNotFoundError):
                    sizes[path.name] = (path.stat() if path.exists() else path.lstat()).st_size
        return sizes

    def open(self, name: str) -> BinaryIO:
        return MeteredFile(self.path / name, "r", self.on_progress)

    @contextlib.contextmanager
    def create(self, name: str, size: int = 0) -> Iterator[BinaryIO]:
        """Except in a bucket, the file gets its name only once it is whole."""
        self.path.mkdir(parents=True, exist_ok=True)
        if self.is_bucket:
            self.remove(name)  # A mount may refuse to overwrite.
            with MeteredFile(self.path / name, "w", self.on_progress) as file:
                yield file
                file.sync()
            return
        partial = self.path / f"{name}.{secrets.token_hex(4)}.partial"
        try:
            with MeteredFile(partial, "w", self.on_progress, syncs_early=not _is_fuse(self.path)) as file:
                with contextlib.suppress(OSError):  # This tells other writers in the folder that the file is in use.
                    fcntl.flock(file, fcntl.LOCK_EX)
                yield file
                file.sync()
                self._rename(partial.name, name)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    @contextlib.contextmanager
    def publish(self, name: str, size: int, require_claim: Callable[[], None]) -> Iterator[BinaryIO]:
        with super().publish(name, size, require_claim) if self.is_bucket else self.create(name) as file:
            yield file
            require_claim()

    def hide(self, names: Sequence[str], status: str) -> None:
        if self.is_bucket:
            super().hide(names, status)
            return
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # Another member may have been quicker.
                self._rename(name, f"{name}.{status}")

    def unpublished(self, names: Iterable[str]) -> list[str]:
        """On a disk this asks for each file by its name, since a network file system's listing may be old."""
        return (
            super().unpublished(names)
            if self.is_bucket
            else [each for each in names if not (self.path / each).exists()]
        )

    def _rename(self, old: str, new: str) -> None:
        (self.path / old).replace(self.path / new)
        with contextlib.suppress(OSError):  # Some network file systems refuse, having made it durable already.
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def remove_abandoned(self, name: str) -> None:
        for partial in self.path.glob(f"{name}.*.partial"):
            with contextlib.suppress(OSError):
                if _is_abandoned(partial):
                    partial.unlink()


def _is_abandoned(partial: Path) -> bool:
    """Nodes that share a folder may save at once. A writer locks its file before it writes to it."""
    with partial.open("r+b") as file:
        status = os.fstat(file.fileno())
        is_old = time.time() - status.st_mtime > _ABANDONED_S
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:  # It is in use, or this file system has no locks.
            return is_old
        return status.st_size > 0 or is_old


def _is_fuse(path: Path) -> bool:
    """A bucket that is mounted with FUSE takes a sync for the file's end, or uploads all of it again."""
    with contextlib.suppress(OSError):
        device = path.stat().st_dev
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
        return any(f" {os.major(device)}:{os.minor(device)} " in line and " - fuse" in line for line in mounts)
    return False
