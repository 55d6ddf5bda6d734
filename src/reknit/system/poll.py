"""Waits for files and signals, so that one loop can serve both."""

import os
import selectors
import signal
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

SCHEDULER_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
"""Schedulers send these to every process of a job. The supervisor acts on them, so its helpers must survive them."""


class Poller:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def watch(self, fd: int, on_ready: Callable[[], object], *, read: bool = True, write: bool = False) -> None:
        """Set which events of `fd` call `on_ready`. Call `forget` before closing `fd`."""
        events = selectors.EVENT_READ * read | selectors.EVENT_WRITE * write
        if not events:
            self.forget(fd)
        elif fd in self._selector.get_map():
            self._selector.modify(fd, events, on_ready)
        else:
            self._selector.register(fd, events, on_ready)

    def forget(self, fd: int) -> None:
        if fd in self._selector.get_map():
            self._selector.unregister(fd)

    def wait(self, timeout_s: float, on_wake: Callable[[], object]) -> None:
        ready = self._selector.select(timeout_s)
        on_wake()
        for key, _ in ready:
            if self._selector.get_map().get(key.fd) is key:  # An earlier callback may have closed it.
                key.data()

    def close(self) -> None:
        self._selector.close()


class Signals:
    """Turns signals into bytes on the pipe `fd`, so that no logic runs in a signal handler."""

    def __init__(self, numbers: Iterable[signal.Signals]) -> None:
        self.fd, self._wake = os.pipe()
        os.set_blocking(self.fd, False)
        os.set_blocking(self._wake, False)
        self._earlier_wake: int | None = None
        self._earlier_handlers: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():  # No other thread can catch signals.
            self._earlier_wake = signal.set_wakeup_fd(-1)
            self.catch(numbers)

    def catch(self, numbers: Iterable[signal.Signals]) -> None:
        """Ignored signals stay ignored, as `nohup` expects. SIGCHLD does not, since that would discard exit codes."""
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        for number in numbers:
            handler = signal.getsignal(number)
            if handler is not _do_nothing and (handler != signal.SIG_IGN or number == signal.SIGCHLD):
                self._earlier_handlers[number] = signal.signal(number, _do_nothing)

    def take(self) -> list[signal.Signals]:
        """Return each signal that has arrived once, because `timeout` signals both a process and its group."""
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


def _do_nothing(*_: object) -> None:
    pass
