"""Keeps a second job out of a folder that is in use.

Every process of the holding job has a shared `flock` on one file, whose text names the job. The kernel drops
the lock with the last of them, so a crash leaves nothing stale.
"""

import errno
import fcntl
import os
import socket
import time
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from reknit.errors import FolderError
from reknit.system import linux

_LOCK = ".lock"
_GATE_TIMEOUT_S = 60.0
_NO_LOCKS_HERE = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class FolderLock:
    """One process's share of a lock. It is held until this object is closed or garbage-collected."""

    def __init__(self, file: BinaryIO, folder: Path, job: str) -> None:
        self._file, self._folder, self._job = file, folder, job
        _held.add(self)

    def renew(self) -> bool:
        """Take the lock again if its file was deleted, and return whether it was."""
        if self._file.closed or is_same_file(self._file, self._folder / _LOCK):
            return False
        old, self._file = self._file, _lock(self._folder, self._job)
        old.close()
        return True

    def close(self) -> None:
        self._file.close()

    __del__ = close


def lock_folder(folder: Path, job: str) -> FolderLock:
    """Create `folder` if needed, and lock it for `job`. A file system without locks cannot keep other jobs out."""
    return FolderLock(_lock(folder, job), folder, job)


def is_same_file(file: BinaryIO, path: Path) -> bool:
    """Whether `path` still leads to the open `file`."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError:
        return False


def _lock(folder: Path, job: str) -> BinaryIO:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as undo:
            file = undo.enter_context((folder / _LOCK).open("a+b", buffering=0))
            try:
                with (folder / ".lock-gate").open("ab") as gate:
                    _enter(gate, folder)
                    _claim(file, folder, job)
            except OSError as error:
                if error.errno not in _NO_LOCKS_HERE:
                    raise
            undo.pop_all()
    except OSError as error:
        raise FolderError(f"cannot write to the folder {folder}: {error.strerror}") from None
    return file


def _enter(gate: BinaryIO, folder: Path) -> None:
    """Let one process at a time read or change who the holder is."""
    deadline = time.monotonic() + _GATE_TIMEOUT_S
    while not _try_exclusive(gate):
        if time.monotonic() > deadline:
            raise FolderError(f"the folder {folder} is in use by a process that stalled while it took the lock")
        time.sleep(0.002)


def _claim(file: BinaryIO, folder: Path, job: str) -> None:
    if _try_exclusive(file):
        if not file.seek(0, os.SEEK_END):  # The file is new, and a job may be about to notice that its own is gone.
            for text in filter(None, linux.read_deleted((folder / _LOCK).resolve())):
                _require_holder(text, folder, job)
        file.truncate(0)
        file.write(f"job {job} (host {socket.gethostname()}, pid {os.getpid()})\n".encode())
    else:
        _require_holder(os.pread(file.fileno(), 1024, 0), folder, job)
    fcntl.flock(file, fcntl.LOCK_SH)


def _require_holder(text: bytes, folder: Path, job: str) -> None:
    holder = text.decode(errors="replace").strip()
    if not holder.startswith(f"job {job} "):
        raise FolderError(f"the folder {folder} is in use by {holder or 'another job'}")


def _try_exclusive(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _drop_inherited() -> None:
    """A forked child shares its parent's locks, and could keep them after the parent's death."""
    for lock in list(_held):
        lock.close()


_held: weakref.WeakSet[FolderLock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_drop_inherited)
