"""Acts on the members' timings: sizes the shares by them, and tells the user what they show."""

from statistics import fmean

from reknit.core.events import Event, Kind
from reknit.core.pace import describe_bad_division
from reknit.core.timings import Timing
from reknit.training.comm.group import Group
from reknit.training.data.plan import BatchPlan
from reknit.training.data.source import Share
from reknit.training.process.client import Client
from reknit.training.process.stopwatch import Stopwatch
from reknit.training.reduce.gradients import GradientSum
from reknit.training.state.training_state import TrainingState
from reknit.training.step.observer import Attempt, Committed, Observer
from reknit.training.warn import WarnOnce

_LEAST_BYTES = 4 << 20
"""With fewer weights than this, a step's communication is mostly latency, which an early start does not hide."""


class Pacing(Observer):
    report_type = Timing

    def __init__(
        self,
        client: Client,
        stopwatch: Stopwatch,
        state: TrainingState,
        gradients: GradientSum,
        plan: BatchPlan,
        warn: WarnOnce,
        *,
        may_be_uneven: bool,
        may_rebatch: bool,
        exact: bool,
    ) -> None:
        """With `may_rebatch`, `rebatch=True` would have the steps cut for the members."""
        self._client = client
        self._stopwatch = stopwatch
        self._timings = state.timings
        self._progress = state.progress
        self._gradients = gradients
        self._plan = plan
        self._warn = warn
        self._may_be_uneven = may_be_uneven
        self._may_rebatch = may_rebatch
        self._exact = exact
        self._is_large = (
            sum(each.numel() * each.dtype.itemsize for each in state.tracked.index().parameters) >= _LEAST_BYTES
        )
        self._steps = 0
        """How many steps this worker has completed."""
        self._is_retry = False
        self._reports: dict[int, Timing] = {}
        self._division: tuple[int, int] | None = None

    def before_attempt(self, group: Group, step: int) -> None:
        self._gradients.is_link_slow = self._is_large and self._timings.is_link_slow
        self._stopwatch.is_disturbed |= self._is_retry
        self._is_retry = True
        self._stopwatch.begin_share()

    def report(self, attempt: Attempt) -> Timing:
        has_joined = not self._client.welcome.is_initial and self._steps < self._progress.step
        return self._stopwatch.take(self._steps if has_joined else None)

    def judge(self, attempt: Attempt, reports: dict[int, Timing]) -> bool:
        self._reports = reports
        return True

    def after_commit(self, attempt: Attempt, committed: Committed) -> None:
        self._is_retry = False
        self._steps += not attempt.is_further
        members = list(self._reports)
        micro_batches = sum(map(len, attempt.share.assignment))
        # An epoch's short last step is not usual, nor is a step that hides a join.
        is_usual = (self._plan.wraps or not committed.ends_epoch) and committed.world_size == len(members)
        paces = self._timings.paces
        events = self._timings.add(self._reports, attempt.step, is_further=attempt.is_further)
        divides_freely = self._may_rebatch and self._plan.rebatch
        if paces.add(self._work(attempt.share)):
            events += [self._name_slow(member, attempt.step) for member in paces.find_slow(members)]
            if self._may_be_uneven and is_usual:
                units = attempt.share.expected_samples if divides_freely else micro_batches
                paces.rebalance(members, units, is_bounded=self._exact)
        for event in events:
            self._client.log_event(event)
        if is_usual and not (self._plan.micro_batches_per_worker or divides_freely):
            self._review_division(micro_batches, len(members))

    def close(self) -> None:
        for event in self._timings.report(self._progress.step):
            self._client.log_event(event)

    def _work(self, share: Share) -> dict[int, tuple[float, int]]:
        """Each member's seconds and micro-batches, as if all of those had cost the same."""
        work = {member: (each.share_s, each.micro_batches) for member, each in self._reports.items()}
        for member, positions in zip(self._reports, share.assignment, strict=True) if share.costs else ():
            if positions:
                dearness = fmean(share.costs[at] for at in positions) / fmean(share.costs)
                work[member] = work[member][0] / dearness, work[member][1]
        return work

    def _name_slow(self, member: int, step: int) -> Event:
        factor = self._timings.paces.slow[member]
        consequence = "It gets a smaller share where that helps" if self._may_be_uneven else "The others wait for it"
        predicate = f"takes {factor:.1f} times as long for a micro-batch as the typical worker. {consequence}"
        return Event(kind=Kind.WORKER_SLOW, message=predicate, step=step, worker=member)

    def _review_division(self, micro_batches: int, members: int) -> None:
        """Only the first workers warn, since a later one cannot know whether the user has been told."""
        welcome = self._client.welcome
        if self._division != (micro_batches, members) and welcome.is_initial and members >= welcome.first_world_size:
            self._division = micro_batches, members
            if warning := describe_bad_division(micro_batches, members, welcome.min_workers, self._may_rebatch):
                self._warn(warning, topic="division", is_common=True)
