"""The supervisor's private folder, and the repair of it and of the run folder when they are deleted under a job."""

import tempfile
from pathlib import Path

from reknit.errors import FolderError, UsageError
from reknit.supervisor.event_log import EventLog
from reknit.system.ipc import Listener
from reknit.system.poll import Poller

_LONGEST_TMPDIR = 64
_CHECK_S = 0.5


def make_private_folder() -> Path:
    """Make a folder for sockets. Their paths are limited to about 100 bytes, which a scheduler's TMPDIR can exceed."""
    default = tempfile.gettempdir()
    is_usable = default.isascii() and len(default) < _LONGEST_TMPDIR
    try:
        return Path(tempfile.mkdtemp(prefix="reknit-", dir=default if is_usable else "/tmp"))
    except OSError as error:
        raise UsageError(f"cannot make a temporary folder: {error.strerror}") from None


class FolderKeeper:
    def __init__(self, private: Path, listeners: list[Listener], poller: Poller, event_log: EventLog) -> None:
        self._private, self._listeners, self._poller, self._event_log = private, listeners, poller, event_log
        self._owner = private.stat().st_uid
        self._checked_at = 0.0
        self._problem: str | None = None

    def check(self, now: float) -> None:
        if now - self._checked_at < _CHECK_S:
            return
        self._checked_at, log = now, self._event_log
        try:
            if self._mend_private():
                log.warn(f"the job's sockets in {self._private} were deleted, and have been made again")
            if log.mend():
                log.warn(f"files in the run folder {log.run_dir} were deleted. Its lock and its event log are back")
            self._problem = None
        except (OSError, FolderError) as error:
            if self._problem != (problem := str(error)):
                log.warn(f"a folder of the job is gone, and cannot be made again: {problem}")
            self._problem = problem

    def _mend_private(self) -> bool:
        if not (lost := [listener for listener in self._listeners if not listener.path.exists()]):
            return False
        self._private.mkdir(0o700, parents=True, exist_ok=True)
        if self._private.lstat().st_uid != self._owner:
            raise FolderError(f"another user now owns {self._private}")
        for listener in lost:
            self._poller.forget(listener.socket.fileno())
            listener.reopen()
        return True
