"""Turns a stop signal into a request to finish the step, save and leave."""

import os
import signal
import threading
from types import FrameType
from typing import Any

from reknit.training import failpoints
from reknit.training.failpoints import Failpoint

_ALWAYS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP, signal.SIGQUIT)


def stop_signals() -> set[signal.Signals]:
    """The signals that ask for a stop, including those of `--signals-to-handle`."""
    chosen = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "").split(",")
    return {*_ALWAYS, *(number for number in signal.Signals if number.name in chosen)}


class StopSignals:
    """Handles stop signals during the loop alone. A handler that the script installed earlier is still called."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}
        self._pid = os.getpid()

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._handle)

    def uninstall(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, previous in self._previous.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, previous)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous[number]
        if os.getpid() != self._pid:
            # A forked child, such as one of a multiprocessing pool, has inherited this handler.
            signal.signal(number, previous)
            signal.raise_signal(number)
            return
        is_second_interrupt = number == self.received == signal.SIGINT
        self.received = self.received or number
        failpoints.reach(Failpoint.STOP_SIGNAL)
        if callable(previous) and (previous is not signal.default_int_handler or is_second_interrupt):
            previous(number, frame)
