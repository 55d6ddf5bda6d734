"""Checkpoints that are yet to be published, the thread that keeps trying, and how training waits for that."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from reknit.errors import CheckpointError
from reknit.training.checkpoints.folder import CheckpointFolder, CheckpointId, root_cause

T = TypeVar("T")

_FINAL_PAUSES_S = (1.0, 2.0, 4.0, 8.0)
"""The pauses between tries at what a job cannot do without. Together they fit in the default shutdown timeout."""
_FIRST_PAUSE_S = 1.0
_LONGEST_PAUSE_S = 30.0
_TICK_S = 0.1


class StorageWaits:
    """While training waits for a disk that is getting somewhere, or for a store within a deadline, it has not hung."""

    def __init__(self, folder: CheckpointFolder, on_progress: Callable[[], None]) -> None:
        """Make it in the thread that trains."""
        self._folder = folder
        self._on_progress = on_progress
        self._training_thread = threading.current_thread()
        self._has_advanced = threading.Event()
        folder.storage.on_progress = self.note

    def note(self) -> None:
        if threading.current_thread() is self._training_thread:
            self._on_progress()
        else:
            self._has_advanced.set()

    def join(self, thread: threading.Thread) -> None:
        while thread.is_alive():
            thread.join(_TICK_S)
            if self._has_advanced.is_set():
                self._has_advanced.clear()
                self._on_progress()

    def pause(self, seconds: float) -> None:
        for _ in range(round(seconds / _TICK_S)):
            time.sleep(_TICK_S)
            self._on_progress()

    def insist(self, action: Callable[[], T]) -> T:
        """Give a store a few tries."""
        pauses_s = list(_FINAL_PAUSES_S if self._folder.storage.is_bucket else ())
        while True:
            try:
                return action()
            except OSError as error:
                if not pauses_s:
                    raise CheckpointError(
                        f"cannot use the checkpoints in {self._folder}: {root_cause(error)}"
                    ) from None
            self.pause(pauses_s.pop(0))


class Unwritten(NamedTuple):
    id: CheckpointId
    content: dict[str, Any]
    stall_s: float | None = None
    """How long training waited for its copy."""
    is_retried: bool = True


class Backlog:
    def __init__(self, write: Callable[[Unwritten], bool], waits: StorageWaits) -> None:
        """`write` makes one try, and returns whether it succeeded."""
        self.entries: dict[str | None, Unwritten] = {}
        """The newest of each name. Touch this only after `halt`."""
        self.is_busy = False
        """Whether the thread is in the middle of a try."""
        self._write = write
        self._waits = waits
        self._thread: threading.Thread | None = None
        self._halting = threading.Event()
        self._turn = threading.Lock()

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

    def write_now(self, *, insists: bool) -> None:
        self.write_all()
        for pause_s in _FINAL_PAUSES_S if insists else ():
            if self.entries:
                self._waits.pause(pause_s)
                self.write_all()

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

    def halt(self) -> None:
        """Wait for the try that is under way, and allow no other until `start`."""
        self._halting.set()
        if self._thread is not None:
            self._waits.join(self._thread)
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
