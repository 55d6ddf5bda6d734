"""The inner loop: one step's round, from this member's share to the commit."""

import math
import time
from collections.abc import Generator, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from msgspec import Struct
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim.lr_scheduler import LRScheduler

from reknit.core.events import Event, Kind, StepRow
from reknit.core.messages import Place
from reknit.core.sampling import Purpose, derive_seed
from reknit.errors import UsageError
from reknit.training import determinism
from reknit.training.client import SupervisorClient
from reknit.training.comm.group import Group, GroupBroken
from reknit.training.context import Context
from reknit.training.data.loader import Share, seed_all, to_device
from reknit.training.data.map_style import MapStyleData, require_same_orders
from reknit.training.data.plan import BatchPlan, LaneCursor
from reknit.training.data.streaming import StreamingData
from reknit.training.metrics import MicroBatchResult, RoundMetrics, as_number, as_numbers, as_weight, fetch_numbers
from reknit.training.optimizer_hooks import OptimizerHooks
from reknit.training.reduce.buffers import Buffers
from reknit.training.reduce.gradients import Gradients
from reknit.training.state.audit import dict_checksums, require_same_dicts
from reknit.training.state.manager import Maintenance
from reknit.training.usage_checks import UsageChecks

_TOO_EARLY = (
    "optimizer.step() was called before the step's gradient was complete. Call it once after the inner loop, "
    "and do not `break` out of that loop: to skip a micro-batch, use step.backward(loss, weight=0)"
)
_BACKWARD_ABOVE = (
    "backward() was called above the inner loop, which clears the gradients. Add that term to the loss in "
    "step.backward, or call its backward() after the inner loop"
)
_BACKWARD_BELOW = (
    "backward() was called after an inner loop with no step.backward, so it would train on one micro-batch of each "
    "member. Write step.backward(loss) inside the inner loop"
)


class _Contribution(Struct, array_like=True):
    """All that a member adds to the sum, other than tensors."""

    results: list[MicroBatchResult]
    touched: bytes
    has_late_gradient: bool
    lanes: dict[int, LaneCursor]
    orders: dict[int, int]
    dicts: dict[str, int]
    weight_per_sample: float
    due: Maintenance


class _Sum(NamedTuple):
    metrics: RoundMetrics
    touched: int
    lanes: dict[int, LaneCursor]
    due: Maintenance


class StepRunner:
    def __init__(self, context: Context, plan: BatchPlan, data: MapStyleData | StreamingData) -> None:
        self.rounds = context.rounds
        self.is_inside = False
        """From the start of an inner loop until it has run to its end."""
        self._context, self._manager, self._plan, self._data = context, context.manager, plan, data
        tracked = context.manager.tracked
        self._gradients = Gradients(tracked, exact=context.exact, max_partial_sums=_plan_reserve(context, plan))
        self._optimizers = OptimizerHooks(tracked)
        self._scalers = [scaler for scaler in tracked.of_type(GradScaler).values() if scaler.is_enabled()]
        for scaler in self._scalers:
            # A scaler sets itself up in its first `scale`, which a member with no micro-batch never reaches.
            scaler.scale(torch.zeros((), device=context.device))
        self._checks = UsageChecks(tracked, self.warn, has_scaler=bool(self._scalers))
        self._current: MicroBatchResult | None = None
        """The micro-batch that the script is working on."""
        self._has_backward = self._is_last = self._has_gradient = self._has_had_gradient = False
        self._expected_weight = 1.0
        self._last_commit = 0.0
        self._settings = determinism.Watch(context.device, self.warn) if context.exact else None

    def open_step(self) -> None:
        self._optimizers.refuse(_TOO_EARLY)
        self._gradients.refusal = _BACKWARD_ABOVE

    def close_step(self) -> None:
        self._checks.after_step(wasted=self._has_gradient and not self._optimizers.has_used_gradients)
        if self._manager.progress.step == 1:  # Most state first appears now, and a mistake has yet to cost anything.
            self._manager.tracked.require_loadable()

    def warn(self, message: str) -> None:
        if self.rounds.is_lead:
            self._context.client.log_event(Event(kind=Kind.WARNING, message=message, step=self._manager.progress.step))

    def will_end_epoch(self) -> bool | None:
        return self._data.ends_epoch(self._manager.progress, self.rounds.world_size)

    def run_step(self) -> Generator[Any, None, tuple[RoundMetrics, int, bool]]:
        """Yield shares until one is committed. Return the totals, the world size and whether it ends an epoch."""
        self.is_inside = True
        self._manager.catch_up()
        if self._settings:
            self._settings.review()
        buffers, before = Buffers(self._manager.tracked), self._untouchable_state()
        while True:
            buffers.rewind()  # Before `begin`, which may send the state to a joiner or save it.
            group = self.rounds.begin(Place.STEP)
            share = self._data.share(self._manager.progress, group.members, group.rank)
            try:
                results = yield from self._work(group, share, buffers)
                total = self._reduce(group, share, results, buffers, before)
            except GroupBroken as error:
                self.rounds.drop(error)
                if not group.is_quiet:
                    self._gradients.abandon_buckets()
                continue
            if total is None:
                self.rounds.publish_position(waiting=False)
                continue
            buffers.rewind()  # Likewise.
            if self.rounds.commit(group):
                buffers.publish()
                return total.metrics, group.size, self._complete(total, group.size)

    def backward(self, loss: Tensor, weight: float | Tensor | None, scaler: GradScaler | None) -> None:
        result = self._require_current("backward")
        if self._has_backward:
            raise UsageError("step.backward was called twice for one micro-batch: add the losses and call it once")
        self._check_scaler(scaler)
        self._has_backward = True
        result.weight = float(result.samples) if weight is None else as_weight(weight)
        if not result.weight:
            return
        if not isinstance(loss, Tensor):
            raise UsageError(f"step.backward needs the loss as a tensor, not a {type(loss).__name__}")
        result.loss = as_number("the loss", loss)
        loss = loss * (result.weight / self._expected_weight)
        self._gradients.backward(scaler.scale(loss) if scaler else loss, result.position, is_last=self._is_last)

    def record(self, values: Mapping[str, Any]) -> None:
        self._require_current("record").values.update(as_numbers(values))

    def close(self) -> None:
        self._current, self.is_inside = None, False
        self._optimizers.close()
        self._gradients.close()
        self._data.close()

    def _work(self, group: Group, share: Share, buffers: Buffers) -> Generator[Any, None, list[MicroBatchResult]]:
        device, results = self._context.device, []
        buffers.begin()
        self._expected_weight = share.expected_samples * self._manager.progress.weight_per_sample
        most = share.count if self._plan.global_batch_size else self._plan.micro_batches_per_worker
        self._gradients.begin(group, share.count, may_accumulate=most != 1)
        for batch in share.micro_batches:
            group.check()
            buffers.before_micro_batch()
            seed_all(batch.seed, device)
            self._current = MicroBatchResult(batch.position, batch.samples)
            self._has_backward, self._is_last = False, batch.position == share.positions[-1]
            results.append(self._current)
            try:
                yield to_device(batch.data, device)
            finally:
                self._current = None
            buffers.after_micro_batch()
            self.rounds.publish_position()
        return results

    def _reduce(
        self, group: Group, share: Share, results: list[MicroBatchResult], buffers: Buffers, before: dict[str, int]
    ) -> _Sum | None:
        """Return the whole sum, or None if every member must do the step again in another way."""
        gradients, progress = self._gradients, self._manager.progress
        touched, step, guess = gradients.flush(), progress.step + 1, progress.weight_per_sample
        self._require_unchanged(before)
        fetch_numbers(results)
        due = self._due_after(step)
        own = _Contribution(
            results, touched, gradients.has_late_gradient, share.lanes, share.orders, before, guess, due
        )
        self.rounds.publish_position(waiting=True)
        parts = group.exchange("step", own, _Contribution)
        require_same_dicts(group.members, [part.dicts for part in parts], step)
        for orders in (progress.orders, *(part.orders for part in parts)):
            require_same_orders(share.orders, orders)
        has_late_gradient = group.size > 1 and any(part.has_late_gradient for part in parts)
        guesses = {part.weight_per_sample for part in parts}  # They differ if a fault cut short a correction.
        if has_late_gradient or len(guesses) > 1:
            group.wait()
            gradients.overlaps &= not has_late_gradient
            progress.weight_per_sample = max(guesses)
            return None
        firsts = [(part.results[0].position, rank) for rank, part in enumerate(parts) if part.results]
        if not firsts:
            raise UsageError(f"step {step} has no samples: the shards are empty, or drop_last=True drops them all")
        total = _Sum(
            RoundMetrics(result for part in parts for result in part.results),
            _union(part.touched for part in parts),
            {lane: cursor for part in parts for lane, cursor in part.lanes.items()},
            max(part.due for part in parts),
        )
        gradients.reduce(group, total.touched)
        buffers.share(group, min(firsts)[1])
        group.wait()
        # The first step can only guess its weight. If tokens made it overflow, the scaler must not be blamed.
        is_underweighed = step == 1 and total.metrics.weight > 2 * self._expected_weight
        if self._scalers and is_underweighed and not gradients.is_sum_finite(total.touched):
            progress.weight_per_sample = total.metrics.weight / total.metrics.samples
            return None
        return total

    def _complete(self, total: _Sum, world_size: int) -> bool:
        """Apply a round that stands. Return whether it ends an epoch."""
        context, manager, progress, metrics = self._context, self._manager, self._manager.progress, total.metrics
        # Equal but for rounding means equal, which spares a pass over every gradient.
        as_expected = not metrics.weight or math.isclose(self._expected_weight, metrics.weight, rel_tol=1e-12)
        self._gradients.publish(total.touched, 1.0 if as_expected else self._expected_weight / metrics.weight)
        self._has_gradient = bool(total.touched)
        self._has_had_gradient |= self._has_gradient
        self._gradients.refusal = None if self._has_had_gradient else _BACKWARD_BELOW
        epoch = progress.cursor.epoch
        self._data.advance(progress, world_size, total.lanes)
        progress.step += 1
        progress.weight_per_sample = metrics.weight / metrics.samples or progress.weight_per_sample
        progress.ramp = self._plan.lr_scaling.advance(progress.ramp, world_size) if self._plan.lr_scaling else None
        self._optimizers.allow(progress.ramp.factor if progress.ramp else 1.0)
        manager.due = total.due
        if total.due is Maintenance.CHECKPOINT:
            manager.writer.restart_clock()
        self._log(metrics, world_size)
        seed_all(derive_seed(context.seed, Purpose.AFTER_STEP, progress.step), context.device)
        self.is_inside = False
        return progress.cursor.epoch > epoch

    def _due_after(self, step: int) -> Maintenance:
        manager = self._manager
        if not self.rounds.is_lead:
            return Maintenance.NOTHING
        if manager.writer.is_due(step) or manager.due is Maintenance.CHECKPOINT:  # Still due if a fault got in its way.
            return Maintenance.CHECKPOINT
        return Maintenance.AUDIT if self.rounds.world_size > 1 and manager.auditor.is_due() else Maintenance.NOTHING

    def _log(self, metrics: RoundMetrics, world_size: int) -> None:
        now = time.monotonic()
        seconds, self._last_commit = now - max(self._last_commit, self.rounds.working_since), now
        loss = metrics.loss if math.isfinite(metrics.loss) else None
        number, rate = self._manager.progress.step, self._optimizers.learning_rate()
        self._context.client.log_step(
            StepRow(number, round(time.time(), 4), round(seconds, 6), loss, metrics.samples, world_size, rate)
        )

    def _require_current(self, method: str) -> MicroBatchResult:
        if self._current is None:
            raise UsageError(f"step.{method} belongs inside the inner loop, `for batch in step:`")
        return self._current

    def _check_scaler(self, scaler: GradScaler | None) -> None:
        if scaler is None and self._scalers:
            raise UsageError(
                "a GradScaler is tracked: write step.backward(loss, scaler=scaler), with the loss unscaled"
            )
        if scaler is not None and scaler not in self._manager.tracked.of_type(GradScaler).values():
            raise UsageError("this scaler is not tracked: pass it to job.track(scaler=scaler) before the loop")

    def _untouchable_state(self) -> dict[str, int]:
        """A fingerprint of the tracked state that habit might change once for each micro-batch."""
        tracked = self._manager.tracked
        schedules = {name: int(getattr(each, "last_epoch", 0)) for name, each in tracked.of_type(LRScheduler).items()}
        return dict_checksums(tracked) | schedules

    def _require_unchanged(self, before: dict[str, int]) -> None:
        after = self._untouchable_state()
        if changed := next((name for name in before | after if before.get(name) != after.get(name)), None):
            raise UsageError(
                f"the tracked {changed} changed inside the inner loop, which members run different numbers of times. "
                "Change it after the inner loop; step.record(...) collects numbers from micro-batches"
            )


def _plan_reserve(context: Context, plan: BatchPlan) -> int:
    """How many copies of the gradient exact mode sets aside on a GPU. Running out of memory will mention them."""
    client = context.client
    if not (context.exact and context.device.type == "cuda" and isinstance(client, SupervisorClient)):
        return 0
    if copies := plan.max_partial_sums(client.welcome.min_workers):
        client.hints[torch.OutOfMemoryError] = (
            f"exact=True sets aside {copies} x the gradient's memory from the start, so that the job still fits "
            f"with --min-workers {client.welcome.min_workers}. A higher minimum, or fewer micro-batches, needs less"
        )
    return copies


def _union(bit_sets: Iterable[bytes]) -> int:
    union = 0
    for bits in bit_sets:
        union |= int.from_bytes(bits, "little")
    return union
