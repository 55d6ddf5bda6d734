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
from pathlib import Path
from typing import BinaryIO

from reknit.errors import UsageError

_GATE_TIMEOUT_S = 60.0
_NO_LOCKS_HERE = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class FolderLock:
    """One process's share of a lock. It is held until this object is closed or garbage-collected."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        _held.add(self)

    def close(self) -> None:
        self._file.close()

    __del__ = close


def lock_folder(folder: Path, job: str) -> FolderLock:
    """Create `folder` if needed, and lock it for `job`. A file system without locks cannot keep other jobs out."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a+b", buffering=0)
        lock = FolderLock(file)
        try:
            with (folder / ".lock-gate").open("ab") as gate:
                _enter(gate, folder)
                _claim(file, folder, job)
        except OSError as error:
            if error.errno not in _NO_LOCKS_HERE:
                raise
        except UsageError:
            lock.close()
            raise
    except OSError as error:
        raise UsageError(f"cannot write to the folder {folder}: {error.strerror}") from None
    return lock


def _enter(gate: BinaryIO, folder: Path) -> None:
    """Let one process at a time read or change who the holder is."""
    deadline = time.monotonic() + _GATE_TIMEOUT_S
    while not _try_exclusive(gate):
        if time.monotonic() > deadline:
            raise UsageError(f"the folder {folder} is in use by a process that stalled while it took the lock")
        time.sleep(0.002)


def _claim(file: BinaryIO, folder: Path, job: str) -> None:
    if _try_exclusive(file):
        file.truncate(0)
        file.write(f"job {job} (host {socket.gethostname()}, pid {os.getpid()})\n".encode())
    else:
        file.seek(0)
        holder = file.read(1024).decode(errors="replace").strip()
        if not holder.startswith(f"job {job} "):
            raise UsageError(f"the folder {folder} is in use by {holder or 'another job'}")
    fcntl.flock(file, fcntl.LOCK_SH)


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
