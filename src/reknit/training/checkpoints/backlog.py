"""Checkpoints that are yet to be published, and the thread that keeps trying while training goes on."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from reknit.training.checkpoints.folder import CheckpointId

_FIRST_PAUSE_S = 1.0
_LONGEST_PAUSE_S = 30.0
_TICK_S = 0.1


class Unwritten(NamedTuple):
    id: CheckpointId
    content: dict[str, Any]
    stall_s: float | None = None
    """How long training waited for its copy."""
    is_retried: bool = True


class Backlog:
    def __init__(self, write: Callable[[Unwritten], bool]) -> None:
        """`write` makes one try, and returns whether it succeeded."""
        self.entries: dict[str | None, Unwritten] = {}
        """The newest of each name. Touch this only after `halt`."""
        self.is_busy = False
        """Whether the thread is in the middle of a try."""
        self.has_advanced = threading.Event()
        """Set this whenever a write gets further."""
        self._write = write
        self._thread: threading.Thread | None = None
        self._halting, self._turn = threading.Event(), threading.Lock()

    @property
    def is_halting(self) -> bool:
        return self._halting.is_set() or not threading.main_thread().is_alive()

    def pause(self, seconds: float) -> None:
        """For a write that waits for something. `halt` cuts this short."""
        self._halting.wait(seconds)

    def write_all(self) -> None:
        """Try each entry once, in the caller's thread."""
        for name, entry in list(self.entries.items()):
            if self._write(entry) or not entry.is_retried:
                del self.entries[name]

    def start(self) -> None:
        if self.entries:
            self._halting.clear()
            self.is_busy = True
            self._thread = threading.Thread(target=self._run, name="reknit-checkpoint")
            self._thread.start()

    def halt_if_idle(self) -> bool:
        """If this returns True, `halt` will not have to wait."""
        with self._turn:
            if not self.is_busy:
                self._halting.set()
            return not self.is_busy

    def halt(self, on_progress: Callable[[], None]) -> None:
        """Wait for the try that is under way, and allow no other until `start`."""
        self._halting.set()
        while self._thread is not None and self._thread.is_alive():
            self._thread.join(_TICK_S)
            if self.has_advanced.is_set():
                self.has_advanced.clear()
                on_progress()
        self._thread = None

    def _run(self) -> None:
        pause_s = _FIRST_PAUSE_S
        while self.is_busy:
            try:
                self.write_all()
            finally:
                self.is_busy = False
            if self.entries and not self._halting.wait(pause_s) and threading.main_thread().is_alive():
                with self._turn:
                    self.is_busy = not self._halting.is_set()
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
