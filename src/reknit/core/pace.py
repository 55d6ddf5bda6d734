"""Follows how fast each member computes, so that a slow one can be given less to do.

Every member feeds a `Paces` of its own with the same committed timings, and a joiner is sent a copy. So all work out
the same shares, with no message of their own.

Noise must not move the shares. So timings are added up into periods, a member counts as slow or fast only if it was so
in each of the last few, and new shares are taken only if they would have been quicker in each of those too.
"""

import operator
import statistics
from collections.abc import Mapping, Sequence

from msgspec import Struct

from reknit.core.partition import share_sizes

_PERIOD_S = 0.25
_PERIODS = 8
_UNUSUAL = 1.2
"""A pace within this factor of the typical one counts as equal to it."""
_SLOW = 1.5
_LEAST_GAIN = 0.05
_LONGEST_HOLD = 512
_RETRY_EVERY = 1000
"""In periods. A member that is too slow to get any share must get one again now and then, or its recovery is missed."""
_WASTEFUL = 1.3


class Paces(Struct):
    """A pace is the time for a micro-batch over that of the typical member. Members are known by their worker ids."""

    followed: dict[int, float] = {}
    """The paces that the shares follow, other than those of 1."""
    slow: dict[int, float] = {}
    """The members that have stayed slow, with their paces."""
    periods: list[dict[int, float]] = []
    """The latest periods, each with the pace of every member that had a share."""
    totals: dict[int, tuple[float, int]] = {}
    """Each member's seconds and micro-batches in the period that has begun."""
    count: int = 0
    """How many periods have ended so far."""
    changed_at: int | None = None
    hold: int = _PERIODS
    """For how many periods the shares stay after a change. It doubles while changes follow each other closely."""

    def of(self, members: Sequence[int]) -> tuple[float, ...]:
        """The members' paces, as `WorkSplit.paces` takes them. Empty if all are equal."""
        paces = tuple(self.followed.get(member, 1.0) for member in members) if self.followed else ()
        return paces if len(set(paces)) > 1 else ()

    def add(self, work: Mapping[int, tuple[float, int]]) -> bool:
        """Note every member's seconds and micro-batches in a pass. Returns whether that has ended a period."""
        earlier, self.totals = self.totals, {}
        for member, (seconds, micro_batches) in work.items():
            before = earlier.get(member, (0.0, 0))
            self.totals[member] = (before[0] + seconds, before[1] + micro_batches) if micro_batches else before
        if max(seconds for seconds, _ in self.totals.values()) < _PERIOD_S:
            return False
        paces = {member: max(seconds / count, 1e-9) for member, (seconds, count) in self.totals.items() if count}
        typical = statistics.median_low(paces.values())
        self.periods = [*self.periods[1 - _PERIODS :], {member: pace / typical for member, pace in paces.items()}]
        self.totals, self.count = {}, self.count + 1
        return True

    def find_slow(self, members: Sequence[int]) -> list[int]:
        """After a period: those that have newly been found slow."""
        before, self.slow = self.slow, {}
        for member in members:
            if not (paces := self._recent(member)):
                self.slow |= {member: before[member]} if member in before else {}
            elif min(paces) >= _SLOW or (member in before and statistics.median(paces) > _UNUSUAL):
                self.slow[member] = statistics.median(paces)
        return [member for member in self.slow if member not in before]

    def rebalance(self, members: Sequence[int], micro_batches: int, *, is_bounded: bool) -> None:
        """After a period: follow new paces, if that clearly shortens a step."""
        if self.count % _RETRY_EVERY == 0:
            self.followed = {member: pace for member, pace in self.followed.items() if member in self.periods[-1]}
        present = [self.followed.get(member, 1.0) for member in members]
        wanted = list(map(self._estimate, members, present))
        since = None if self.changed_at is None else self.count - self.changed_at
        if wanted == present or (since is not None and since < self.hold):
            return
        old, new = (share_sizes(paces, micro_batches, is_bounded=is_bounded) for paces in (present, wanted))
        for period in self.periods:
            paces = list(map(period.get, members, wanted))
            if max(map(operator.mul, new, paces)) > (1 - _LEAST_GAIN) * max(map(operator.mul, old, paces)):
                return
        self.followed = {member: pace for member, pace in zip(members, wanted, strict=True) if pace != 1.0}
        self.hold = min(2 * self.hold, _LONGEST_HOLD) if since is not None and since < 4 * self.hold else _PERIODS
        self.changed_at = self.count

    def _recent(self, member: int) -> list[float]:
        """The member's pace in each of the latest periods. Empty unless it had a share in all of them."""
        paces = [period[member] for period in self.periods if member in period]
        return paces if len(paces) == _PERIODS else []

    def _estimate(self, member: int, present: float) -> float:
        if not (paces := self._recent(member)):
            return present
        return statistics.median(paces) if min(paces) > _UNUSUAL or max(paces) < 1 / _UNUSUAL else 1.0


def describe_bad_division(micro_batches: int, members: int, min_members: int, may_rebatch: bool = False) -> str | None:
    """A warning, if many members would stand idle in each step: now, or once one is lost."""

    def share(size: int) -> int:
        return -(-micro_batches // size)

    def is_wasteful(size: int) -> bool:
        return max(min_members, 1) <= size < micro_batches and share(size) * size >= _WASTEFUL * micro_batches

    facts, remedy = f"a step has {micro_batches} micro-batches for {members} workers", "Use smaller micro-batches"
    if may_rebatch:
        remedy = f"If the loss is a mean over independent samples, pass rebatch=True. Otherwise {remedy.lower()}"
    if is_wasteful(members):
        return (
            f"{facts}, so some compute {share(members)} while the others compute {share(members) - 1} and wait. "
            f"{remedy}, or a number of them that the workers divide"
        )
    if is_wasteful(members - 1) and share(members - 1) > share(members):
        return (
            f"{facts}, so losing one worker makes every step up to {share(members - 1) / share(members):.2g} times as "
            f"long until it is replaced. {remedy}, or start one more worker, which serves as a hot spare"
        )
    return None
