"""Works out where the members' time goes, from the timings that they exchange in each pass.

All members leave a collective at about the same moment. So the one that was blocked for the shortest time has waited
for nobody: its time is that of the communication, and whatever the others were blocked for longer is waiting.

As with `pace.Paces`, every member keeps the same `Timings`. So each node can log the same events.
"""

import statistics
from collections.abc import Mapping

from msgspec import Struct, field

from reknit.core.events import Event, Kind, PaceRow
from reknit.core.pace import Paces

_REPORT_S, _REPORT_S_PER_MEMBER = 5.0, 1.0
_USUAL_PASSES = 5
_JOIN_STEPS = 2
"""A joiner may get the weights in its first step, and compute for the first time in its second."""
_LONG_DELAY_S = 2.0
_EXPOSED_S, _EXPOSED_SHARE, _EXPOSED_PASSES = 0.01, 0.05, 3


class Timing(Struct, array_like=True):
    """One member's times. The first two fields cover this pass, and the next three the time since its last timing."""

    micro_batches: int
    share_s: float
    """The time to load and compute the micro-batches, without any waiting."""
    elapsed_s: float
    """0 if a fault came in between."""
    data_s: float
    blocked_s: float
    steps_since_join: int | None = None
    """None for a worker that has been there from the start."""


class _Totals(Struct, array_like=True):
    share: int = 0
    micro_batches: int = 0
    share_s: float = 0.0
    elapsed_s: float = 0.0
    data_s: float = 0.0
    blocked_s: float = 0.0


class Timings(Struct):
    paces: Paces = field(default_factory=Paces)
    is_link_slow: bool = False
    """Communication has held up several steps in a row, so that it is worth starting it earlier."""
    totals: dict[int, _Totals] = {}
    """These three cover the steps since the last report."""
    communication_s: float = 0.0
    steps: int = 0
    usual_s: list[float] = []
    """The communication in the latest passes that had no newcomer."""
    join_delay_s: float = 0.0

    def add(self, timings: Mapping[int, Timing], step: int, *, is_further: bool) -> list[Event]:
        """Call this when a pass has committed."""
        newcomers = {
            member: each.steps_since_join
            for member, each in timings.items()
            if each.steps_since_join is not None and each.steps_since_join <= _JOIN_STEPS
        }
        if 0 < len(newcomers) < len(timings):
            return self._add_to_join(timings, newcomers, step)
        if not all(each.elapsed_s for each in timings.values()):
            return []
        events = self.report(step - 1) if not is_further and self._is_report_due(timings) else []
        communication_s = min(each.blocked_s for each in timings.values())
        self.usual_s = [*self.usual_s[1 - _USUAL_PASSES :], communication_s]
        if not self.is_link_slow and len(self.usual_s) >= _EXPOSED_PASSES:
            elapsed_s = min(each.elapsed_s for each in timings.values())
            self.is_link_slow = min(self.usual_s[-_EXPOSED_PASSES:]) > max(_EXPOSED_S, _EXPOSED_SHARE * elapsed_s)
        if self.totals.keys() != timings.keys():
            self.totals, self.communication_s, self.steps = {member: _Totals() for member in timings}, 0.0, 0
        self.communication_s, self.steps = self.communication_s + communication_s, self.steps + (not is_further)
        for member, timing in timings.items():
            totals = self.totals[member]
            totals.share, totals.micro_batches = timing.micro_batches, totals.micro_batches + timing.micro_batches
            totals.share_s += timing.share_s
            totals.elapsed_s += timing.elapsed_s
            totals.data_s += timing.data_s
            totals.blocked_s += timing.blocked_s
        return events

    def report(self, step: int) -> list[Event]:
        """The means over the steps since the last report, if there were any."""
        rows = [self._row(member, totals) for member, totals in self.totals.items()] if self.steps else []
        self.totals, self.steps = {}, 0
        return [Event(kind=Kind.PACE, step=step, paces=rows)] if rows else []

    def _is_report_due(self, timings: Mapping[int, Timing]) -> bool:
        """The more members, the longer the event, and the more nodes log it."""
        elapsed_s = next((totals.elapsed_s for totals in self.totals.values()), 0.0)
        return elapsed_s >= max(_REPORT_S, _REPORT_S_PER_MEMBER * len(timings))

    def _row(self, member: int, totals: _Totals) -> PaceRow:
        compute_s = totals.elapsed_s - totals.data_s - totals.blocked_s
        parts = totals.data_s, compute_s, totals.blocked_s - self.communication_s, self.communication_s
        pace = round(totals.share_s / totals.micro_batches, 6) if totals.micro_batches else None
        data, compute, waiting, communication = (round(max(each, 0.0) / self.steps, 6) for each in parts)
        return PaceRow(member, totals.share, pace, member in self.paces.slow, data, compute, waiting, communication)

    def _add_to_join(self, timings: Mapping[int, Timing], newcomers: dict[int, int], step: int) -> list[Event]:
        """A timing covers the end of the pass before it, so these are about the newcomers' first two steps."""
        others = [each for member, each in timings.items() if member not in newcomers]
        if max(newcomers.values()) and all(each.elapsed_s for each in others):
            usual_s = statistics.median(self.usual_s or [0.0])
            self.join_delay_s += max(min(each.blocked_s for each in others) - usual_s, 0.0)
        if not (done := [member for member, steps in newcomers.items() if steps == _JOIN_STEPS]):
            return []
        seconds, self.join_delay_s = round(self.join_delay_s, 6), 0.0
        message = (
            f"the others waited {seconds:.1f} s for worker {done[0]} in its first steps. If it had to compile the "
            "model, run one forward and backward pass before the loop, where nobody waits for it"
        )
        message = message if seconds >= _LONG_DELAY_S else ""
        return [Event(kind=Kind.JOIN_DELAY, message=message, step=step, worker=done[0], seconds=seconds)]
