"""Measures where one member's time goes. `core.timings` puts all members' figures together."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from reknit.core.messages import Position
from reknit.core.timings import Timing

T = TypeVar("T")


class Stopwatch:
    """It tells waiting from work by the positions that the member publishes. Time between two groups is left out."""

    def __init__(self) -> None:
        self._position = Position(forming=True)
        self._since = time.monotonic()
        self._working_s = self._blocked_s = self._data_s = 0.0
        self._share_began_s = 0.0
        self._micro_batches = 0
        self.is_disturbed = True
        """Since the last timing, time has gone to a fault or to the start."""

    def follow(self, position: Position) -> None:
        now = time.monotonic()
        if self._position.waiting and not self._position.forming:
            self._blocked_s += now - self._since
        elif not self._position.forming:
            self._working_s += now - self._since
        self._position = position
        self._since = now

    def begin_share(self) -> None:
        self.follow(self._position)
        self._share_began_s = self._working_s
        self._micro_batches = 0

    @contextmanager
    def loading(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._data_s += time.monotonic() - began

    def each_loaded(self, micro_batches: Iterator[T]) -> Iterator[T]:
        began = time.monotonic()
        for batch in micro_batches:
            self._data_s = self._data_s + time.monotonic() - began
            self._micro_batches = self._micro_batches + 1
            yield batch
            began = time.monotonic()

    def take(self, steps_since_join: int | None) -> Timing:
        """Call this once the device has finished the share."""
        self.follow(self._position)
        elapsed_s = 0.0 if self.is_disturbed else self._working_s + self._blocked_s
        share_s = self._working_s - self._share_began_s
        timing = Timing(self._micro_batches, share_s, elapsed_s, self._data_s, self._blocked_s, steps_since_join)
        self._working_s = self._blocked_s = self._data_s = 0.0
        self.is_disturbed = False
        return timing
