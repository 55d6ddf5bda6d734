"""Signals as input to the supervisor's loop: each handler does nothing but leave a byte in a pipe."""

import os
import signal
import threading
from collections.abc import Iterable
from contextlib import suppress


class Signals:
    def __init__(self, numbers: Iterable[signal.Signals]) -> None:
        """Catch `numbers`, except those that are ignored, as under `nohup`. Only the main thread can catch any."""
        self.fd, self._wake = os.pipe()
        os.set_blocking(self.fd, False)
        os.set_blocking(self._wake, False)
        self._earlier_wake: int | None = None
        self._earlier_handlers = {}
        if threading.current_thread() is threading.main_thread():
            self._earlier_wake = signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
            for number in numbers:
                if signal.getsignal(number) != signal.SIG_IGN:
                    self._earlier_handlers[number] = signal.signal(number, lambda *_: None)

    def take(self) -> list[signal.Signals]:
        """What has arrived, each once: `timeout` and its like signal both a process and its group."""
        with suppress(BlockingIOError):
            arrived = dict.fromkeys(os.read(self.fd, 4096))
            return [signal.Signals(number) for number in arrived if number in self._earlier_handlers]
        return []

    def close(self) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if self._earlier_wake is not None:
            signal.set_wakeup_fd(self._earlier_wake)
        os.close(self.fd)
        os.close(self._wake)
