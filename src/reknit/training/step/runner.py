"""Runs a pass over a training step as explicit calls. `loop.Step` wraps them as the script's inner loop:

while True:
    for batch in runner.begin():
        with runner.micro_batch(batch):
            runner.backward(loss_of(batch.data))
    if isinstance(outcome := runner.finish(), Committed):
        break

`enter_step` and `leave_step` enclose the passes of one step. Most steps have one.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from reknit.core.effects import GroupBroken, Maintenance
from reknit.core.timings import Timing
from reknit.errors import UsageError
from reknit.training import failpoints
from reknit.training.checks.agreement import Contribution, require_agreement
from reknit.training.checks.arithmetic import SpotChecks
from reknit.training.checks.forward_writes import ForwardWrites
from reknit.training.checks.usage import UsageChecks
from reknit.training.comm.group import Group
from reknit.training.context import Context
from reknit.training.data.loader import MicroBatch, Share
from reknit.training.data.map_style import MapStyleData
from reknit.training.data.plan import BatchPlan
from reknit.training.data.streaming import StreamingData
from reknit.training.failpoints import Failpoint
from reknit.training.process import determinism
from reknit.training.process.client import SupervisorClient
from reknit.training.reduce.buffers import Buffers
from reknit.training.reduce.gradients import Gradients
from reknit.training.rng import seed_all
from reknit.training.rounds.outputs import Unfetched
from reknit.training.sharding.gradients import ShardedGradients
from reknit.training.state.progress import LaneCursor
from reknit.training.step.calls import SharedCalls
from reknit.training.step.gather import Gathers
from reknit.training.step.metrics import MicroBatchResult, RoundMetrics, as_number, as_numbers, as_weight, fetch_results
from reknit.training.step.optimizer_hooks import OptimizerHooks
from reknit.training.step.passes import Passes
from reknit.training.step.step_log import StepLog


class Committed(NamedTuple):
    """The pass stands, and `.grad` holds the mean over its whole batch."""

    metrics: RoundMetrics
    world_size: int
    ends_epoch: bool


class Retry:
    """Nothing of the attempt is left. Call `begin` again, which may give another share."""


class _Sum(NamedTuple):
    metrics: RoundMetrics
    touched: int
    lanes: dict[int, LaneCursor]
    due: Maintenance
    timings: dict[int, Timing]


@dataclass
class _Attempt:
    group: Group
    share: Share
    buffers: Buffers
    expected_weight: float
    """A guess at the step's total weight. Each gradient is divided by it, and the sum is corrected afterwards."""
    results: list[MicroBatchResult] = field(default_factory=list)
    current: MicroBatchResult | None = None
    """Set inside a micro-batch."""
    has_backward: bool = False
    has_spliced: bool = False


class StepRunner:
    def __init__(self, context: Context, plan: BatchPlan, data: MapStyleData | StreamingData) -> None:
        self._context, self._plan, self._data = context, plan, data
        self._state, self._rounds, tracked = context.state, context.rounds, context.state.tracked
        self._models = context.rounds.sharded_models
        self._gradients = (
            ShardedGradients(self._models, exact=context.exact)
            if self._models
            else Gradients(tracked, exact=context.exact, max_partial_sums=_plan_reserve(context, data))
        )
        self._optimizers = OptimizerHooks(tracked, scales_rate=plan.lr_scaling is not None)
        for scaler in tracked.enabled_scalers():
            # A scaler sets itself up in its first `scale`, which a member with no micro-batch never reaches.
            scaler.scale(torch.zeros((), device=context.device))
        self._checks = UsageChecks(context.state, self._gradients, self._optimizers)
        self.passes = Passes(context, plan, data, self._optimizers)
        self.gathers = Gathers(context, self.passes)
        self.calls = SharedCalls(context, self.passes)
        self._optimizers.on_closure = self.passes.open_for_closure
        self._log = StepLog(context)
        self._writes = ForwardWrites(context.state)
        self._spot_checks = SpotChecks(context)
        self._gradients.inspect = self._spot_checks.note_gradient
        self._determinism = determinism.Watch(context.device, context.warn) if context.exact else None
        self.is_in_pass = False
        """From a pass's first `begin` until it is committed."""
        self._attempt: _Attempt | None = None
        self._hooks: ExitStack | None = None
        self._is_closed = False

    @property
    def world_size(self) -> int:
        return self.passes.working

    @property
    def device(self) -> torch.device:
        return self._context.device

    @property
    def is_attached(self) -> bool:
        return self._hooks is not None

    def attach(self) -> None:
        """Put in place the hooks that watch the script while it is in the loop."""
        if self._hooks is None:
            self._hooks = hooks = ExitStack()
            hooks.callback(self._rounds.signals.uninstall)
            self._rounds.signals.install()
            self._optimizers.install(hooks)
            self._data.changes.epochs.install(hooks)

    def detach(self) -> None:
        """Leave the script as it would be without reknit, until it goes on with the loop."""
        hooks, self._hooks, self._gradients.refusal = self._hooks, None, None
        if hooks is not None:
            hooks.close()

    def enter_step(self) -> None:
        self._state.enter_step()
        self._checks.enter_step()
        self.passes.enter_step()
        self.gathers.enter_step()

    def leave_step(self) -> None:
        self._log.flush()
        if self._rounds.sharding:
            self._rounds.sharding.leave_step()
        self._checks.leave_step(self.passes.step)

    def allow_round(self, call: str, step: int | None = None) -> None:
        """Raise unless the script is at a point where all members can make this call together."""
        if step is not None and (step != self.passes.step or self._is_closed):
            raise UsageError(f"{call} was used on step {step}, which has ended")
        if self.is_in_pass:
            raise UsageError(
                f"{call} was called inside the inner loop, or after that was left early. Call it after that loop has "
                "run to its end"
            )
        if self._rounds.runs_alone_in:
            raise UsageError(f"{call} was called inside {self._rounds.runs_alone_in}, which not all members run alike")

    def begin(self) -> Iterator[MicroBatch]:
        """Begin an attempt at the next pass. Returns this member's share, which ends early if the group breaks."""
        self.attach()
        self.is_in_pass = True
        buffers = self._attempt.buffers if self._attempt else self._enter_pass()
        passes, stopwatch = self.passes, self._rounds.stopwatch
        group = self._rounds.begin(passes.place, passes.label)
        is_last_step = bool(self._context.verify_every) and passes.is_last_step
        self._spot_checks.begin(group, passes.step, is_last_step=is_last_step)
        stopwatch.begin_share()
        with stopwatch.loading():
            share = passes.share(group, self._spot_checks.choose_extras)
        self._attempt = _Attempt(group, share, buffers, share.expected_samples * passes.weight_per_sample)
        buffers.begin()
        self._begin_gradients(group, share)
        self._rounds.copy_weights()
        return itertools.takewhile(lambda _: not group.is_broken, stopwatch.each_loaded(share.micro_batches))

    @contextmanager
    def micro_batch(self, batch: MicroBatch) -> Iterator[None]:
        """`backward` and `record` belong inside. The caller moves the batch's data to the device."""
        attempt, device = self._current_attempt(), self._context.device
        attempt.buffers.before_micro_batch()
        seed_all(batch.seed, device)
        self._spot_checks.note_inputs(batch)
        attempt.current = result = MicroBatchResult(batch.position, batch.samples)
        attempt.has_backward = attempt.has_spliced = False
        try:
            with self._models.micro_batch() if self._models else nullcontext():
                yield
        finally:
            attempt.current = None
        if not batch.is_extra:
            attempt.results.append(result)
            attempt.buffers.after_micro_batch()
            self._writes.after_micro_batch()
        self._rounds.publish_position()

    def backward(
        self,
        loss: Tensor,
        weight: float | Tensor | None = None,
        scaler: GradScaler | None = None,
        *,
        is_final: bool = False,
    ) -> None:
        """With `is_final`, the script does nothing more with this micro-batch."""
        attempt, result = self._require_micro_batch("backward")
        if attempt.has_backward:
            raise UsageError("step.backward was called twice for one micro-batch: add the losses and call it once")
        self._checks.check_scaler(scaler)
        attempt.has_backward = True
        result.weight = float(result.samples) if weight is None else as_weight(weight)
        if attempt.has_spliced and result.weight != result.samples:
            raise UsageError("after step.splice the loss is that of the whole step, so step.backward takes no weight")
        if not result.weight:
            return
        if not isinstance(loss, Tensor):
            raise UsageError(f"step.backward needs the loss as a tensor, not a {type(loss).__name__}")
        result.loss = as_number("the loss", loss)
        factor, position, own = result.weight / attempt.expected_weight, result.position, attempt.share.positions
        loss, is_last, is_extra = scaler.scale(loss) if scaler else loss, position in own[-1:], position not in own
        sample = self._gradients.backward(
            loss, factor, position, is_last=is_last, is_extra=is_extra, may_leave=is_final
        )
        result.gradient = as_number("the gradient", sample)

    def record(self, values: Mapping[str, Any]) -> None:
        self._require_micro_batch("record")[1].values.update(as_numbers(values))

    def share_output(self, output: Unfetched) -> None:
        """Every member finds it among the committed pass's `outputs`."""
        self._require_micro_batch("record")[1].output = output

    def splice(self, gathered: Tensor, own: Tensor) -> Tensor:
        attempt, result = self._require_micro_batch("splice")
        attempt.has_spliced = True
        return self.gathers.splice(gathered, own, result)

    def finish(self) -> Committed | Retry:
        """Sum what the members have computed, and commit it."""
        attempt, total = self._current_attempt(), None
        try:
            attempt.group.check()
            total = self._reduce(attempt)
        except GroupBroken as error:
            self._rounds.drop_group(error)
            if not attempt.group.is_quiet:
                self._gradients.abandon_buckets()
        # While it waits for the coordinator, a member may send or save its state, which must be the step's initial one.
        attempt.buffers.rewind()
        if total is not None and self._rounds.commit():
            return self._apply(attempt, total)
        self._rounds.publish_position(waiting=False)
        self._rounds.stopwatch.is_disturbed = True
        return Retry()

    def close(self) -> None:
        self._attempt, self.is_in_pass, self._is_closed = None, False, True
        self._log.flush()
        self.passes.pacing.close()
        self.detach()
        self._gradients.close()

    def _enter_pass(self) -> Buffers:
        self._state.enter_inner_loop()
        if self._determinism:
            self._determinism.review()
        self._checks.enter_inner_loop()
        self._writes.enter_inner_loop(self.passes.step)
        return Buffers(self._state.tracked.index())

    def _begin_gradients(self, group: Group, share: Share) -> None:
        gradients = self._gradients
        gradients.tapers = self.passes.pacing.is_link_slow
        gradients.begin(group, share.assignment, may_accumulate=share.may_accumulate)
        if self._context.exact and gradients.tapers and group.size > 1 and isinstance(gradients, Gradients):
            # The sizes of exact mode's collectives depend on these, and unequal sizes would abort the process.
            own = gradients.layout_checksum, sum(map(len, share.assignment))
            self._rounds.publish_position(waiting=True)
            try:
                if len(set(group.exchange("layout", own, tuple[int, int]))) == 1:
                    gradients.exchange_early(is_inspected=self._spot_checks.reads_gradients)
            except GroupBroken as error:
                group.fail(error.failure)
            self._rounds.publish_position(waiting=False)

    def _exchange(self, attempt: _Attempt, step: int) -> list[Contribution]:
        """Returns every member's contribution, in rank order."""
        group, share, gradients = attempt.group, attempt.share, self._gradients
        touched, dicts = gradients.flush(), self._checks.require_unchanged()
        fetch_results(attempt.results)
        own = Contribution(
            attempt.results,
            touched,
            gradients.has_late_gradient,
            share.lanes,
            self.passes.weight_per_sample,
            Maintenance.NOTHING if self.passes.count else self._maintenance_after(step),
            self._rounds.auditor.standing,
            self._spot_checks.results,
            self._writes.report(attempt.buffers),
            attempt.buffers.resized,
            self.passes.pacing.take_timing(),
            share.outline,
            dicts,
            gradients.layout_checksum,
            attempt.buffers.layout_checksum,
        )
        self._rounds.publish_position(waiting=True)
        failpoints.reach(Failpoint.REDUCE)
        if isinstance(gradients, Gradients):
            gradients.wait_for_buckets(group)
        parts = group.exchange("contributions", own, Contribution)
        failpoints.reach(Failpoint.EXCHANGED)
        require_agreement(self._context, self._plan, group, parts, step)
        micro_batches = sum(len(part.results) for part in parts)
        self._writes.judge([part.writes for part in parts if part.results], micro_batches, step)
        return parts

    def _reduce(self, attempt: _Attempt) -> _Sum | None:
        """Return the whole sum, or None if every member must do the step again in another way."""
        group, gradients, passes = attempt.group, self._gradients, self.passes
        parts = self._exchange(attempt, step := passes.step)
        has_late_gradient = any(part.has_late_gradient for part in parts)
        # These differ if the group broke after only some members had corrected theirs, as below.
        guesses = {part.weight_per_sample for part in parts}
        if has_late_gradient or len(guesses) > 1:
            group.wait()
            gradients.overlaps &= not has_late_gradient
            passes.weight_per_sample = max(guesses)
            return None
        checked = [result for part in parts for result in part.spot_checks]
        if not self._spot_checks.judge([part.standing for part in parts], checked):
            return None
        self._state.finite_weights.note(step, ((part.standing.worker, each) for part in parts for each in part.results))
        firsts = [(part.results[0].position, rank) for rank, part in enumerate(parts) if part.results]
        if not firsts:
            raise UsageError(f"step {step} has no samples: the shards are empty, or drop_last=True drops them all")
        metrics, touched = RoundMetrics(result for part in parts for result in part.results), 0
        for part in parts:
            touched |= int.from_bytes(part.touched, "little")
        # Equal but for rounding means equal, which spares a pass over every gradient.
        as_expected = not metrics.weight or math.isclose(attempt.expected_weight, metrics.weight, rel_tol=1e-12)
        gradients.reduce(group, touched, 1.0 if as_expected else attempt.expected_weight / metrics.weight)
        owner = min(firsts)[1]
        attempt.buffers.share(group, owner, parts[owner].resized_buffers)
        self._writes.share(group, [part.writes for part in parts], owner)
        group.wait()
        # The first step can only guess its weight. If a low guess made a sum in float16 overflow, do the step again.
        if passes.has_no_guess and metrics.weight > 2 * attempt.expected_weight:
            group.confirm()  # The new guess outlasts this attempt, so stale bytes must not decide it.
            if gradients.has_overflowed(touched):
                passes.weight_per_sample = metrics.weight / metrics.samples
                return None
        lanes = {lane: cursor for part in parts for lane, cursor in part.lanes.items()}
        timings = {part.standing.worker: part.timing for part in parts}
        return _Sum(metrics, touched, lanes, max(part.due for part in parts), timings)

    def _apply(self, attempt: _Attempt, total: _Sum) -> Committed:
        passes, metrics, world_size = self.passes, total.metrics, self._rounds.working
        attempt.buffers.publish()
        self._writes.publish()
        self._spot_checks.publish()
        has_gradient = self._gradients.publish(total.touched)
        passes.weight_per_sample = metrics.weight / metrics.samples or passes.weight_per_sample
        is_further = passes.count > 0
        passes.complete(world_size, total.lanes)
        self._checks.leave_inner_loop(has_gradient=has_gradient)
        standing = self._rounds.auditor.standing
        standing.complete_pass(passes.step, gave_gradient=bool(attempt.results), is_further=is_further)
        if not is_further:
            self._rounds.member.complete_step(total.due)
            if total.due is Maintenance.CHECKPOINT:
                self._context.checkpointer.restart_clock()
        self._log.note_pass(metrics, world_size, self._optimizers.learning_rate(), is_further=is_further)
        self._attempt, self.is_in_pass, ends_epoch = None, False, bool(passes.ends_epoch)
        is_usual = (self._plan.wraps or not ends_epoch) and world_size == attempt.group.size
        micro_batches = sum(map(len, attempt.share.assignment))
        passes.pacing.complete_pass(total.timings, passes.step, micro_batches, is_further=is_further, is_usual=is_usual)
        return Committed(metrics, world_size, ends_epoch)

    def _maintenance_after(self, step: int) -> Maintenance:
        member = self._rounds.member
        # An earlier checkpoint is still due if a failure got in its way.
        is_wanted = self._spot_checks.wants_checkpoint or member.due is Maintenance.CHECKPOINT
        if member.is_lead and (self._context.checkpointer.is_due(step) or is_wanted):
            return Maintenance.CHECKPOINT
        is_audit_due = member.world_size > 1 and self._rounds.auditor.is_due(step, is_lead=member.is_lead)
        return Maintenance.AUDIT if is_audit_due else Maintenance.NOTHING

    def _current_attempt(self) -> _Attempt:
        if self._attempt is None:
            raise UsageError("the loop has ended, so this step cannot go on")
        return self._attempt

    def _require_micro_batch(self, method: str) -> tuple[_Attempt, MicroBatchResult]:
        if self._attempt is None or self._attempt.current is None:
            raise UsageError(f"step.{method} belongs inside the inner loop, `for batch in step:`")
        return self._attempt, self._attempt.current


def _plan_reserve(context: Context, data: MapStyleData | StreamingData) -> int:
    """How many copies of the gradient exact mode sets aside on a GPU. Running out of memory will mention them."""
    client = context.client
    if not (context.exact and context.device.type == "cuda" and isinstance(client, SupervisorClient)):
        return 0
    if copies := data.max_partial_sums(client.welcome.min_workers) + bool(context.verify_every):
        client.crashes.hints["out of memory"] = (
            f"exact=True sets aside {copies} x the gradient's memory from the start, so that the job still fits "
            f"with --min-workers {client.welcome.min_workers}. A higher minimum, or fewer micro-batches, needs less"
        )
    return copies
