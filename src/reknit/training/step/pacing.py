"""Acts on the members' timings: sizes the shares by them, and tells the user what they show."""

from reknit.core.events import Event, Kind
from reknit.core.pace import describe_bad_division
from reknit.core.timings import Timing
from reknit.training.context import Context

_LEAST_BYTES = 4 << 20
"""With fewer weights than this, a step's communication is mostly latency, which an early start does not hide."""


class Pacing:
    def __init__(self, context: Context, *, is_batch_fixed: bool, may_be_uneven: bool) -> None:
        self._context, self._state = context, context.state
        self._is_batch_fixed, self._may_be_uneven = is_batch_fixed, is_batch_fixed and may_be_uneven
        weights = context.state.tracked.index().parameters
        self._is_large = sum(each.numel() * each.dtype.itemsize for each in weights) >= _LEAST_BYTES
        self._steps = 0
        """That this worker has completed."""
        self._division: tuple[int, int] | None = None

    @property
    def is_link_slow(self) -> bool:
        """The same on every member."""
        return self._is_large and self._state.timings.is_link_slow

    def paces(self, members: tuple[int, ...]) -> tuple[float, ...]:
        return self._state.timings.paces.of(members) if self._may_be_uneven else ()

    def take_timing(self) -> Timing:
        rounds = self._context.rounds
        return rounds.stopwatch.take(self._steps if rounds.auditor.standing.joined_after else None)

    def complete_pass(
        self, timings: dict[int, Timing], step: int, micro_batches: int, *, is_further: bool, is_usual: bool
    ) -> None:
        """`timings` has every member's. An epoch's short last step is not `is_usual`, nor is one that hides a join."""
        context, paces, members = self._context, self._state.timings.paces, list(timings)
        self._steps += not is_further
        events = self._state.timings.add(timings, step, is_further=is_further)
        if paces.add({member: (each.share_s, each.micro_batches) for member, each in timings.items()}):
            events += [self._name_slow(member, step) for member in paces.find_slow(members)]
            if self._may_be_uneven and is_usual:
                paces.rebalance(members, micro_batches, is_bounded=context.exact)
        for event in events:
            context.client.log_event(event)
        if is_usual and self._is_batch_fixed:
            self._review_division(micro_batches, len(members))

    def close(self) -> None:
        for event in self._state.timings.report(self._state.progress.step):
            self._context.client.log_event(event)

    def _name_slow(self, member: int, step: int) -> Event:
        factor = self._state.timings.paces.slow[member]
        consequence = "It gets a smaller share where that helps" if self._may_be_uneven else "The others wait for it"
        predicate = f"takes {factor:.1f} times as long for a micro-batch as the typical worker. {consequence}"
        return Event(kind=Kind.WORKER_SLOW, message=predicate, step=step, worker=member)

    def _review_division(self, micro_batches: int, members: int) -> None:
        """Only the first workers warn, since a later one cannot know whether the user has been told."""
        welcome = self._context.client.welcome
        if self._division != (micro_batches, members) and welcome.is_initial and members >= welcome.first_world_size:
            self._division = micro_batches, members
            if warning := describe_bad_division(micro_batches, members, welcome.min_workers):
                self._context.warn(warning, topic="division", is_common=True)
