"""Shows the supervisor where this worker is, which is how it tells a slow worker from a hung one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from reknit.core.member import Member
from reknit.core.messages import Position
from reknit.training.process.client import Client
from reknit.training.process.stopwatch import Stopwatch

_FOR_EVER_S = 1e9


class Status:
    def __init__(self, member: Member, client: Client) -> None:
        self._member = member
        self._client = client
        self.stopwatch = Stopwatch()
        self._longest_step_s = 0.0

    def note_step(self, seconds: float) -> None:
        if seconds > self._longest_step_s:
            self._longest_step_s = seconds
            self.update(longest_step_s=seconds)

    def note_in_loop(self, is_in_loop: bool) -> None:
        """What the script does outside its loop may take any time."""
        self.update(longest_step_s=self._longest_step_s if is_in_loop else _FOR_EVER_S)

    def update(self, **changes: Any) -> None:
        """`changes` are fields of a `Position`. Every call is a sign of progress, even with none."""
        self.publish(self._member.update_position(**changes).position)

    def publish(self, position: Position) -> None:
        self.stopwatch.follow(position)
        self._client.publish_position(position)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """In this block the worker waits for its peers, so a hang is not its fault."""
        if self._member.position.waiting:
            yield
            return
        self.update(waiting=True)
        try:
            yield
        finally:
            self.update(waiting=False)

    @contextmanager
    def slow_section(self, extra_s: float) -> Iterator[None]:
        before = self._member.position.allowance_s
        self.update(allowance_s=before + extra_s)
        try:
            yield
        finally:
            self.update(allowance_s=before)
