"""Keeps a second job out of a folder that is in use.

Every process of the holding job has a shared `flock` on one file, whose lines name the job and its machines. The kernel
drops the lock with the last of them. A network file system does not: it keeps a dead machine's lock for minutes, or for
good. So the holders also touch the file, and a lock of other machines that nobody touches is broken after a while.
"""

import errno
import fcntl
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from reknit.errors import FolderError
from reknit.system import linux

_LOCK = ".lock"
_GATE_TIMEOUT_S = 60.0
_TOUCH_S, _STALE_S, _LOOK_S = 5.0, 45.0, 0.25
_ENOTSUPP = 524
"""The kernel's own code, which Cray's DVS and some NFS servers pass on."""
_NO_LOCKS_HERE = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, _ENOTSUPP)


class FolderLock:
    """One process's share of a lock. It is held until this object is closed or garbage-collected."""

    def __init__(self, file: BinaryIO, folder: Path, job: str) -> None:
        self._file, self._folder, self._job = file, folder, job
        self.identity = _read(file).partition("\n")[0]
        """Equal for two processes of a job if they have locked the same folder, under whichever path."""
        self._closed = threading.Event()
        _held.add(self)
        threading.Thread(target=_touch, args=(weakref.ref(self), self._closed), name="reknit-lock", daemon=True).start()

    def renew(self) -> bool:
        """Take the lock again if its file was deleted, and return whether it was."""
        if self._file.closed or is_same_file(self._file, self._folder / _LOCK):
            return False
        if isinstance(file := _lock(self._folder, self._job), _Foreign):
            raise file.refusal(self._folder)
        old, self._file = self._file, file
        old.close()
        return True

    def close(self) -> None:
        self._closed.set()
        self._file.close()

    __del__ = close


class _Foreign:
    """Another job has the lock, and has had it on other machines, which may be dead."""

    def __init__(self, file: BinaryIO) -> None:
        self.holder, status = _read(file).partition("\n")[0] or "another job", os.fstat(file.fileno())
        self.sign_of_life = status.st_ino, status.st_mtime_ns

    def refusal(self, folder: Path) -> FolderError:
        return FolderError(f"the folder {folder} is in use by {self.holder}")


class LockRequest:
    """Takes a lock without blocking, for a caller that has a loop of its own to run."""

    def __init__(self, folder: Path, job: str, warn: Callable[[str], None] = lambda message: None) -> None:
        self.job, self._folder, self._warn = job, folder, warn
        self._first: _Foreign | None = None
        self._since = self._next_look = 0.0

    def attempt(self) -> FolderLock | None:
        """None means that it is not known yet whether the present holder lives. If it does, this raises."""
        if (now := time.monotonic()) < self._next_look:
            return None
        dead = self._first if self._first and now - self._since > _STALE_S else None
        if not isinstance(found := _lock(self._folder, self.job, dead), _Foreign):
            return FolderLock(found, self._folder, self.job)
        if self._first is None:
            self._first, self._since = found, now
            self._warn(f"{self._folder} is locked by {found.holder}. Waiting up to {_STALE_S:g} s for a sign of life")
        elif found.sign_of_life != self._first.sign_of_life:
            raise found.refusal(self._folder)
        self._next_look = now + _LOOK_S
        return None


def lock_folder(folder: Path, job: str) -> FolderLock:
    """Create `folder` if needed, and lock it for `job`. A file system without locks cannot keep other jobs out."""
    request = LockRequest(folder, job)
    while (lock := request.attempt()) is None:
        time.sleep(_LOOK_S)
    return lock


def is_same_file(file: BinaryIO, path: Path) -> bool:
    """Whether `path` still leads to the open `file`."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError:
        return False


def _lock(folder: Path, job: str, dead: _Foreign | None = None) -> BinaryIO | _Foreign:
    """If the lock is still as it was in `dead`, it is broken."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".lock-gate").open("ab") as gate:
            _enter(gate, folder)
            if isinstance(found := _claim(folder, job), _Foreign) and dead and found.sign_of_life == dead.sign_of_life:
                (folder / _LOCK).replace(folder / f"{_LOCK}-broken")
                return _claim(folder, job)
            return found
    except OSError as error:
        raise FolderError(f"cannot write to the folder {folder}: {error.strerror}") from None


def _enter(gate: BinaryIO, folder: Path) -> None:
    """Let one process at a time read or change who the holder is."""
    deadline = time.monotonic() + _GATE_TIMEOUT_S
    while _try(gate, fcntl.LOCK_EX) is False:
        if time.monotonic() > deadline:
            raise FolderError(
                f"the folder {folder} is in use by a process that stalled while it took the lock. If that is gone, "
                f"delete {gate.name}"
            )
        time.sleep(0.002)


def _claim(folder: Path, job: str) -> BinaryIO | _Foreign:
    """NFS shows what others have written only once a file is opened or locked, so both happen inside the gate."""
    prefix, host = f"job {job} ", f"(host {socket.gethostname()}, "
    boot = f" on boot {linux.boot_id()[:8]}"

    def is_here(line: str) -> bool:
        """A pod keeps its host name when it moves."""
        return host in line and line.endswith(boot)

    with ExitStack() as undo:
        file = undo.enter_context((folder / _LOCK).open("a+b", buffering=0))
        is_free = _try(file, fcntl.LOCK_EX)
        is_shared = _try(file, fcntl.LOCK_SH) is not False
        lines = _read(file).splitlines()
        if is_free and not lines:  # The file is new, and a job may be about to notice that its own is gone.
            for text in filter(None, linux.read_deleted((folder / _LOCK).resolve())):
                if not (holder := text.decode(errors="replace").splitlines()[0]).startswith(prefix):
                    raise FolderError(f"the folder {folder} is in use by {holder}")
        is_ours = is_shared and bool(lines) and lines[0].startswith(prefix)
        if is_free is False and not is_ours:
            if lines and all(map(is_here, lines)):
                raise _Foreign(file).refusal(folder)
            return _Foreign(file)
        if not is_ours:
            file.truncate(0)
        if not (is_ours and any(map(is_here, lines))):
            file.write(f"{prefix}{host}pid {os.getpid()}){boot}\n".encode())
            with suppress(OSError):
                os.fsync(file.fileno())
        undo.pop_all()
    return file


def _try(file: BinaryIO, kind: int) -> bool | None:
    """None if the file system has no locks."""
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno in _NO_LOCKS_HERE:
            return None
        raise
    return True


def _read(file: BinaryIO) -> str:
    return os.pread(file.fileno(), 1 << 20, 0).decode(errors="replace")


def _touch(owner: "weakref.ref[FolderLock]", closed: threading.Event) -> None:
    """One touch in each period is enough, whichever holder makes it."""
    seen = None
    while not closed.wait(_TOUCH_S) and (lock := owner()):
        with suppress(OSError, ValueError):
            descriptor = lock._file.fileno()
            if seen in (None, os.fstat(descriptor).st_mtime_ns):
                os.utime(descriptor)
            seen = os.fstat(descriptor).st_mtime_ns
        del lock


def _drop_inherited() -> None:
    """A forked child shares its parent's locks, and could keep them after the parent's death."""
    for lock in list(_held):
        lock._closed = threading.Event()  # The parent's thread may have held this one's own lock at the fork.
        lock.close()


_held: weakref.WeakSet[FolderLock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_drop_inherited)
