"""A pass over a training step: each member computes its share, they sum the gradients, and they commit the sum.

All that only watches or checks a pass is an `Observer`.
"""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from msgspec import Struct
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from reknit.core.effects import GroupBroken, Maintenance
from reknit.errors import UsageError
from reknit.training import failpoints
from reknit.training.comm.group import Group
from reknit.training.data.source import MicroBatch, Share
from reknit.training.failpoints import Failpoint
from reknit.training.reduce.buffers import Buffers, Shapes
from reknit.training.reduce.gradients import GradientSum
from reknit.training.rng import seed_all
from reknit.training.rounds.placement import Placement
from reknit.training.rounds.rounds import Rounds
from reknit.training.state.checksums import checksum
from reknit.training.state.progress import LaneCursor
from reknit.training.step.metrics import MicroBatchResult, RoundMetrics, as_number, as_weight, fetch_results
from reknit.training.step.observer import Attempt, Committed, Observer
from reknit.training.step.passes import Passes
from reknit.training.step.trial import GradientSketch, Trial
from reknit.wording import Message

Reports = TypeVar("Reports")


class Contribution(Struct, Generic[Reports], array_like=True):
    """All that a member adds to the sum, other than tensors."""

    results: list[MicroBatchResult]
    touched: bytes
    """A bit for each parameter that it gave a gradient."""
    resized_buffers: Shapes
    lanes: dict[int, LaneCursor]
    due: Maintenance
    reports: Reports
    """A tuple, with an item for each observer."""


@dataclass
class Computing:
    """The micro-batch that the script is working on."""

    attempt: Attempt
    result: MicroBatchResult
    has_backward: bool = False


class StepRunner:
    def __init__(
        self,
        rounds: Rounds,
        passes: Passes,
        gradients: GradientSum,
        placement: Placement,
        observers: Sequence[Observer],
        device: torch.device,
    ) -> None:
        self.is_in_pass = False
        """From the start of a pass until it is committed. It stays set if the script leaves the pass early."""
        self._rounds = rounds
        self._passes = passes
        self._gradients = gradients
        self._placement = placement
        self._observers = observers
        self._device = device
        self._computing: Computing | None = None
        reports: Any = tuple.__class_getitem__(tuple(each.report_type for each in observers))
        self._contribution_type = Contribution[reports]

    def run_pass(self) -> Generator[MicroBatch, None, Committed]:
        """Yields this member's micro-batches. When a peer is lost, it drops the partial work and yields a new share."""
        self.is_in_pass = True
        buffers = self._passes.enter_inner_loop()
        for observer in self._observers:
            observer.before_pass(self._passes.step)
        while True:
            group = self._rounds.begin(self._passes.place, self._passes.label)
            try:
                for observer in self._observers:
                    while observer.wants_trial(group, self._passes.step):
                        observer.judge_trial(group, (yield from self._trial(group, buffers)))
            except GroupBroken as error:
                self._rounds.drop_group(error)
                continue
            attempt = self._begin(group, buffers)
            for batch in attempt.share.micro_batches:
                if attempt.group.is_broken:
                    break
                yield from self._compute(attempt, batch)
            try:
                parts = self._exchange(attempt)
                metrics = self._sum(attempt, parts)
            except GroupBroken as error:
                metrics = None
                self._rounds.drop_group(error)
                if not attempt.group.is_quiet:
                    self._gradients.abandon_buckets()
            # While it waits in the commit, a member may send or save its state, which must be the step's initial one.
            buffers.rewind()
            if metrics is not None and self._rounds.commit():
                return self._apply(attempt, parts, metrics)

    def computing(self, call: str) -> Computing:
        if self._computing is None:
            raise UsageError(f"{call} belongs inside the inner loop, `for batch in step:`")
        return self._computing

    def backward(self, loss: Tensor, weight: float | Tensor | None, scaler: GradScaler | None) -> None:
        current = self.computing("step.backward")
        if current.has_backward:
            problem = "{backward} was called twice for one micro-batch"
            raise UsageError(Message("backward-twice", problem, "add the losses and call it once"))
        for observer in self._observers:
            observer.before_backward(scaler)
        current.has_backward = True
        result = current.result
        result.weight = float(result.samples) if weight is None else as_weight(weight)
        if not result.weight:
            return
        if not isinstance(loss, Tensor):
            raise UsageError(f"step.backward needs the loss as a tensor, not a {type(loss).__name__}")
        result.loss = as_number("the loss", loss)
        own = current.attempt.share.positions
        sample = self._gradients.backward(
            scaler.scale(loss) if scaler else loss,
            factor=result.weight / current.attempt.expected_weight,
            position=result.position,
            is_last=result.position in own[-1:],
            is_extra=result.position not in own,
        )
        result.gradient = as_number("the gradient", sample)

    def _begin(self, group: Group, buffers: Buffers) -> Attempt:
        passes, observers = self._passes, self._observers
        for observer in observers:
            observer.before_attempt(group, passes.step)
        share = passes.share(
            group, lambda blocks: [at for each in observers for at in each.extra_micro_batches(blocks)]
        )
        buffers.begin()
        self._gradients.begin(group, share.assignment, may_accumulate=share.may_accumulate)
        self._rounds.copy_weights()
        expected_weight = share.expected_samples * passes.weight_per_sample
        return Attempt(passes.step, passes.count > 0, group, share, buffers, expected_weight)

    def _compute(self, attempt: Attempt, batch: MicroBatch) -> Generator[MicroBatch, None, MicroBatchResult]:
        attempt.buffers.before_micro_batch()
        seed_all(batch.seed, self._device)
        for observer in self._observers:
            observer.before_micro_batch(batch)
        result = MicroBatchResult(batch.position, batch.samples)
        self._computing = Computing(attempt, result)
        try:
            with self._placement.micro_batch():
                yield batch
        finally:
            self._computing = None
        if not batch.is_extra:
            attempt.results.append(result)
            attempt.buffers.after_micro_batch()
        for observer in self._observers:
            observer.after_micro_batch(batch)
        attempt.group.note_progress()
        return result

    def _trial(self, group: Group, buffers: Buffers) -> Generator[MicroBatch, None, Trial | None]:
        if (batch := self._passes.trial_micro_batch(group)) is None:
            return None
        inputs = checksum(batch.data)
        sketch = GradientSketch()
        attempt = Attempt(self._passes.step, False, group, Share.empty(), buffers, batch.samples)
        with self._gradients.in_trial(group, sketch.add):
            result = yield from self._compute(attempt, batch)
        buffers.rewind()
        return Trial(inputs, [float(result.loss), result.weight], sketch.numbers())

    def _exchange(self, attempt: Attempt) -> list[Contribution[Any]]:
        """Returns every member's contribution, in rank order. The sums that have begun go on meanwhile."""
        attempt.group.check()
        touched = self._gradients.flush()
        fetch_results(attempt.results)
        due = (each.maintenance_after(attempt.step) for each in self._observers if not attempt.is_further)
        own = Contribution(
            results=attempt.results,
            touched=touched,
            resized_buffers=attempt.buffers.resized,
            lanes=attempt.share.lanes,
            due=max(due, default=Maintenance.NOTHING),
            reports=tuple(each.report(attempt) for each in self._observers),
        )
        failpoints.reach(Failpoint.REDUCE)
        last_bucket = self._gradients.wait_for_buckets(attempt.group)
        parts = attempt.group.exchange("contributions", own, self._contribution_type, last_bucket)
        failpoints.reach(Failpoint.EXCHANGED)
        attempt.results_by_rank = [part.results for part in parts]
        return parts

    def _sum(self, attempt: Attempt, parts: list[Contribution[Any]]) -> RoundMetrics | None:
        """Returns once this member holds the whole sum. None means that every member must do the pass again."""
        group = attempt.group
        if not any(attempt.results_by_rank):
            raise UsageError(
                f"step {attempt.step} has no samples: the shards are empty, or drop_last=True drops them all"
            )
        for observer, *reports in zip(self._observers, *(part.reports for part in parts), strict=True):
            if observer.report_type and not observer.judge(attempt, dict(zip(group.members, reports, strict=True))):
                group.wait()
                return None
        metrics = RoundMetrics(result for part in parts for result in part.results)
        # Equal but for rounding means equal, which spares a pass over every gradient.
        is_as_expected = not metrics.weight or math.isclose(attempt.expected_weight, metrics.weight, rel_tol=1e-12)
        correction = 1.0 if is_as_expected else attempt.expected_weight / metrics.weight
        self._gradients.reduce(group, [part.touched for part in parts], correction)
        attempt.buffers.share(group, attempt.first_rank, parts[attempt.first_rank].resized_buffers)
        group.wait()
        return metrics if all(each.judge_sum(attempt, metrics) for each in self._observers) else None

    def _apply(self, attempt: Attempt, parts: list[Contribution[Any]], metrics: RoundMetrics) -> Committed:
        attempt.buffers.publish()
        has_gradient = self._gradients.publish()
        world_size = self._rounds.working
        lanes = {lane: cursor for part in parts for lane, cursor in part.lanes.items()}
        self._passes.complete(world_size, metrics, lanes, due=max(part.due for part in parts))
        committed = Committed(metrics, world_size, bool(self._passes.ends_epoch), has_gradient)
        for observer in self._observers:
            observer.after_commit(attempt, committed)
        self.is_in_pass = False
        return committed
