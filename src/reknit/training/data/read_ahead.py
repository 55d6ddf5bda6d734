"""Keeps track of which share the loader processes are reading ahead."""

from collections import deque


class ReadAhead:
    """A step with further passes reads its share once for each. They are read ahead too, if steps keep having them."""

    def __init__(self) -> None:
        self.next_up: object = None
        """Whatever identifies the share that comes next, or None if the reading must start anew."""
        self._step, self._passes = -1, 0
        """How many shares of that step have been read to their end."""
        self._earlier_passes = deque([1], maxlen=2)
        self._left = self._in_each_step = 1

    def enter(self, step: int) -> None:
        if step != self._step:
            self._earlier_passes.append(max(self._passes, 1))
            self._step, self._passes = step, 0

    def restart(self) -> tuple[int, int]:
        """Returns how often to read this step's share, and how often each later one."""
        self._in_each_step = min(self._earlier_passes)
        self._left = max(self._in_each_step - self._passes, 1)
        return self._left, self._in_each_step

    def complete(self, share: object, following: object) -> None:
        """`share` has been read to its end, and `following` would be the next step's."""
        self._passes, self._left = self._passes + 1, self._left - 1
        self.next_up = share if self._left else following
        self._left = self._left or self._in_each_step
