"""When the next periodic checkpoint is due."""

import time
from datetime import timedelta

from reknit.training.checkpoints.writer import Writer


class Schedule:
    def __init__(self, every: int | timedelta, writer: Writer) -> None:
        """`every` is a number of steps, or a time."""
        self._every = every
        self._writer = writer
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.monotonic()

    def is_due(self, step: int) -> bool:
        """The lead asks this in every step. Training does not wait for a bucket, so there a checkpoint is put off."""
        writer = self._writer
        if writer.has_lost_newest(step):
            return True
        if isinstance(self._every, timedelta):
            is_due = time.monotonic() - self._since >= self._every.total_seconds()
        else:
            is_due = step % self._every == 0
        if writer.is_uploading:
            writer.is_overdue |= is_due
            return False
        return is_due or writer.is_overdue
