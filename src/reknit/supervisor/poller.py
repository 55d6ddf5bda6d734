"""The supervisor's one place of waiting."""

import selectors
from collections.abc import Callable


class Poller:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def watch(self, fd: int, on_ready: Callable[[], object], *, read: bool = True, write: bool = False) -> None:
        """Set what is wanted of `fd`. It must be forgotten before it is closed."""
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
