"""The thread that writes checkpoints while training goes on, and how training waits for a disk or a store."""

import errno
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from reknit.errors import CheckpointError
from reknit.training.checkpoints.folder import CheckpointFolder, root_cause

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
        self.is_given_up: Callable[[], bool] = lambda: False
        """Whether the background thread's present write is no longer wanted. That write then fails at once."""
        self._folder = folder
        self._on_progress = on_progress
        self._training_thread = threading.current_thread()
        self._has_advanced = threading.Event()
        folder.storage.on_progress = self.note

    def note(self) -> None:
        thread = threading.current_thread()
        if thread is self._training_thread:
            self._on_progress()
        elif thread.name == Backlog.THREAD_NAME:
            self._has_advanced.set()
            if self.is_given_up():
                raise OSError(errno.ECANCELED, "a newer checkpoint takes its place")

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

    def repeat(self, attempt: Callable[[], bool], *, insists: bool) -> None:
        """Make one attempt, or with `insists` a few, until one succeeds."""
        pauses_s = list(_FINAL_PAUSES_S if insists else ())
        while not attempt() and pauses_s:
            self.pause(pauses_s.pop(0))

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


class Backlog:
    """Repeats an attempt in a thread, with growing pauses, until it succeeds."""

    THREAD_NAME = "reknit-checkpoint"

    def __init__(self, attempt: Callable[[], bool], waits: StorageWaits) -> None:
        self.is_busy = False
        """Whether the thread is in the middle of an attempt."""
        self._attempt = attempt
        self._waits = waits
        self._thread: threading.Thread | None = None
        self._halting = threading.Event()
        self._turn = threading.Lock()

    @property
    def is_halting(self) -> bool:
        return self._halting.is_set() or not threading.main_thread().is_alive()

    def pause(self, seconds: float) -> None:
        """For an attempt that waits for something. `halt` cuts this short."""
        self._halting.wait(seconds)

    def start(self) -> None:
        """This does nothing if the thread has not been halted."""
        if self._thread is None:
            self._halting.clear()
            self.is_busy = True
            self._thread = threading.Thread(target=self._run, name=self.THREAD_NAME)
            self._thread.start()

    def halt_if_idle(self) -> bool:
        with self._turn:
            if self.is_busy:
                return False
            self._halting.set()
        self.halt()
        return True

    def halt(self) -> None:
        """Wait for the attempt that is under way, and allow no other until `start`."""
        self._halting.set()
        if self._thread is not None:
            self._waits.join(self._thread)
        self._thread = None

    def _run(self) -> None:
        pause_s = _FIRST_PAUSE_S
        while self.is_busy:
            try:
                is_done = self._attempt()
            finally:
                self.is_busy = False
            if not is_done and not self._halting.wait(pause_s) and threading.main_thread().is_alive():
                with self._turn:
                    self.is_busy = not self._halting.is_set()
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
