"""One training loop, as explicit calls. `job.steps` and the adapters of frameworks all stand on it:

    while loop.next_step():
        for batch in loop.micro_batches():
            loop.backward(loss_of(batch.data))
        optimizer.step()

Between two passes, every member may make a shared call: `gather`, `evaluation`, `exchange` or `run_on_lead`.
"""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from reknit.core.effects import StateInfo
from reknit.core.messages import Action
from reknit.core.sampling import Purpose, derive_seed
from reknit.errors import CheckpointError, UsageError
from reknit.recipe import LOCAL_COLLECTIVES
from reknit.training.api.last_step import noting_a_clean_exit
from reknit.training.api.parts import Parts
from reknit.training.api.worker import Worker
from reknit.training.checkpoints.staging import StagingMemory
from reknit.training.checkpoints.writer import Unwritten
from reknit.training.checks import process_groups
from reknit.training.comm import nccl
from reknit.training.data.sequential import SequentialData
from reknit.training.data.source import BatchSource, MicroBatch, count_steps
from reknit.training.process.frames import ForStatement
from reknit.training.process.same_code import require_same_code
from reknit.training.rng import fork_rng, seed_all
from reknit.training.rounds import outputs, transfer
from reknit.training.rounds.audit import Suspicion
from reknit.training.rounds.last_group import LastGroup
from reknit.training.step.evaluation import Evaluation, Peers
from reknit.training.step.gather import Gathers
from reknit.training.step.metrics import as_numbers, as_weight
from reknit.training.step.observer import Committed
from reknit.training.step.replayed import Replayed

T = TypeVar("T")


class Start(NamedTuple):
    """Where a loop begins that has no checkpoint."""

    step: int = 0
    epoch: int = 0
    steps_into_epoch: int = 0


class Loop:
    def __init__(
        self,
        worker: Worker,
        source: BatchSource,
        *,
        start: Start = Start(),  # noqa: B008 (it is a tuple)
        fixed: Mapping[str, object] | None = None,
        trainer: Mapping[str, str] | None = None,
        built_with: Mapping[str, str] | None = None,
        total_steps: int | None = None,
        on_lead_change: Callable[[bool], None] | None = None,
        keeps_group: bool = False,
    ) -> None:
        """The loop trains what `worker` tracks. `fixed` has further settings that a resume must keep.

        `trainer` has a framework's settings that bear on the result, which may change only with `--allow changes`.
        `built_with` is from `settings_as_built`, and `total_steps` is the length that a framework has worked out.
        `on_lead_change(is_lead)` is called once this worker has joined, and whenever that changes.
        With `keeps_group`, the worker has a `last_group` afterwards.
        """
        self.is_closed = False
        self.is_gathering = False
        self.has_trained = False
        """This stays False in a worker that has found the loop finished."""
        self.committed: Committed | None = None
        """The present step's latest pass."""
        self.statement: ForStatement | None = None
        """The script's own statement that drives this loop, if it has one."""
        self._worker = worker
        self._source = source
        self._start = start
        self._total_steps = total_steps
        self._on_lead_change = on_lead_change
        self._keeps_group = keeps_group
        self._was_lead: bool | None = None
        self._hooks: ExitStack | None = None
        with ExitStack() as undo:
            worker.begin_loop(undo)
            self._parts = parts = Parts(worker, source, fixed or {}, trainer or {}, undo)
            undo.callback(self.detach)
            parts.optimizers.on_closure = parts.calls.open_for_closure
            self._undo = undo.pop_all()
        parts.state.built_with |= built_with or {}
        self.passes = parts.passes
        self.calls = parts.calls
        self.epoch = 0
        """The epoch of the present step's first sample."""
        self._gathers = self._new_gathers()
        self._is_left_on_purpose = False
        if worker.last_step:
            worker.last_step.watch(self._leave_at_exit)

    # From step to step.

    def next_step(self) -> bool:
        """End the present step, if there is one, and return whether another follows.

        Here members come and go, and checkpoints are taken. The first call joins the job. Once this has returned
        False, the final checkpoint is written and the loop is closed.
        """
        if self.is_closed:
            return False
        with self._closing_on_error():
            if self.has_trained:
                self._leave_step()
            elif self._pass_if_finished():
                return self._noting_lead(False)
            else:
                self._prepare()
            if not self._is_finished():
                self._parts.rounds.follow(self._worker.member.between_steps())
            if self._is_finished():  # A joiner learns this only with the state.
                self._end()
            else:
                self._enter_step()
        return self._noting_lead(not self.is_closed)

    def finish(self) -> None:
        """End the loop here, as a `break` does: after the present step if that has had a pass, and else before it."""
        if self.is_closed:
            return
        with self._closing_on_error():
            self.attach()
            if self.passes.count or self.is_in_pass:
                self.calls.ends_loop = True
                self._leave_step()
            elif self._worker.member.mid_step:
                raise UsageError(
                    f"the script left the loop above the inner loop of step {self.passes.step}, which the job had "
                    "already begun: that code has changed tracked state twice. Move it below the inner loop"
                )
            else:
                self._parts.state.structure.review()
                self._worker.progress.broke_out = self._source.plan.limits
            self._end()
        self._noting_lead(None)

    def step_out(self, *, is_a_break: bool) -> None:
        """The script is outside the loop, and may or may not come back to it."""
        if self.is_attached and not self.is_closed:
            self._is_left_on_purpose |= is_a_break
            self._worker.status.note_in_loop(False)
            self._take_last_step(is_a_break=is_a_break)
            self.detach()

    def abandon(self, *, is_a_break: bool = False) -> None:
        """The script has left for good, without `finish`. If it goes on to exit with 0, its last step is saved."""
        if self.is_closed:
            return
        self._parts.rounds.close()  # The other members need not wait while this one copies its state.
        self.step_out(is_a_break=is_a_break)
        self.is_closed = True
        self._undo.close()
        if last_step := self._worker.last_step:
            last_step.at_exit = None
            if not self._worker.is_launched:
                last_step.save()

    @property
    def position_in_epoch(self) -> int | None:
        """How many of the epoch's positions the job has trained on. A stream does not know."""
        return self._source.position_in_epoch(self._worker.progress)

    def peek(self, stride: int) -> list[Any]:
        """Every member reads every `stride`th of the present step's micro-batches for itself, before its first pass."""
        with fork_rng():
            return self._source.peek(self._worker.progress, stride)

    def skip_to(self, epoch: int, steps: int = 0) -> None:
        """Go on `steps` steps after the start of `epoch`. Every member calls this, before `next_step`."""
        with fork_rng():
            self._source.seek(self._worker.progress, epoch, steps)

    # A pass.

    @property
    def is_in_pass(self) -> bool:
        return self._parts.runner.is_in_pass and not self.is_closed

    def micro_batches(self) -> Iterator[MicroBatch]:
        """A pass over the step. A fault makes it yield a new share. Afterwards, `committed` has the outcome."""
        self.attach()
        for batch in self._noting_outcome(self._parts.runner.run_pass()):
            yield batch
            if self.is_closed:
                raise UsageError("the loop has ended, so this step cannot go on")

    def backward(self, loss: Tensor, weight: float | Tensor | None = None, scaler: GradScaler | None = None) -> None:
        runner = self._parts.runner
        if weight is not None:
            self._gathers.require_no_weight(runner.computing("step.backward").result, weight := as_weight(weight))
        runner.backward(loss, weight, scaler)

    def record(self, values: Mapping[str, Any]) -> None:
        self._parts.runner.computing("step.record").result.values.update(as_numbers(values))

    def splice(self, gathered: Tensor, own: Tensor) -> Tensor:
        return self._gathers.splice(gathered, own, self._parts.runner.computing("step.splice").result)

    def map_micro_batches(
        self, fn: Callable[[MicroBatch], T], replayed: Sequence[Replayed]
    ) -> tuple[list[T], Committed]:
        """A pass in which `fn(micro_batch)` calls `backward`. Returns what it gave for every micro-batch.

        Its data is as the loader gave it, since each framework has its own way to move it to the device.
        """
        for batch in self.micro_batches():
            with ExitStack() as stack:
                done = [stack.enter_context(each.set_aside()) for each in replayed]
                output = fn(batch)
            self._parts.runner.computing("map_micro_batches").result.output = outputs.capture(
                [output, *done], "the training step"
            )
        committed = cast(Committed, self.committed)
        results, *effects = zip(*outputs.unpack_all(committed.metrics.outputs, self._worker.device), strict=True)
        for each, of_each in zip(replayed, effects, strict=True):
            each.add(list(of_each))
        return self._noting_lead((list(results), committed))

    @property
    def written_in_passes(self) -> set[str]:
        """The names of the modules' attributes that micro-batches have set. Each member has its own values."""
        return {name for _, name in self._parts.state.attributes.written_by_inner_loop}

    def suspect(self, name: str) -> None:
        """A micro-batch has changed this. The members will find out whether that changes the next one's result."""
        self._parts.auditor.suspect(Suspicion(name, is_uneven=False))

    # Shared calls.

    @property
    def can_share(self) -> bool:
        """Whether all members come to this point of the script, and can make a call together."""
        return self.is_attached and not self.is_in_pass and not self._parts.rounds.runs_alone_in

    def require_between_passes(self, call: str, step: int | None = None) -> None:
        if step is not None and (step != self.passes.step or self.is_closed):
            raise UsageError(f"{call} was used on step {step}, which has ended")
        if self.is_in_pass:
            raise UsageError(
                f"{call} was called inside the inner loop, or after that was left early. Call it after that loop has "
                "run to its end"
            )
        if where := self._parts.rounds.runs_alone_in:
            raise UsageError(f"{call} was called inside {where}, which not all members run alike")

    def gather(self, fn: Callable[[Any], Any], device: torch.device, call: str) -> Any:
        """What `fn(batch)` returns for every micro-batch of the step, concatenated. It gets the batch on `device`."""
        self.is_gathering = True
        try:
            gathered = self._gathers.gather(fn, device, call)
        finally:
            self.is_gathering = False
        return self._noting_lead(gathered)

    @contextmanager
    def evaluation(self, data: Any, fn: Callable[[Any], Any], call: str, **options: Any) -> Iterator[Evaluation]:
        """The members share the work wherever they can. `options` are as for the function of this name."""
        parts = self._parts
        peers = Peers(self._worker.member, parts.rounds, parts.calls, parts.placement, lambda: self._noting_lead(None))
        with (
            self._source.changes.reading(),
            evaluation(self._worker, data, fn, call, peers if self.can_share else None, **options) as made,
        ):
            yield made

    def exchange(self, value: T, call: str) -> list[T]:
        """Every member's `value`, in rank order."""
        return self._noting_lead(self.calls.exchange(value, call))

    def run_on_lead(self, fn: Callable[[], T], call: str, *, is_a_save: bool = False) -> T:
        """For a save, the lead is lent all of a sharded state."""
        result = self.calls.run_on_lead(lambda: self._noting_lead(fn)(), call, is_a_save=is_a_save)
        return self._noting_lead(cast(T, result))

    def on_every_member(self) -> AbstractContextManager[None]:
        """Encloses one batch of an evaluation that is not shared out. It is progress, and may need a sharded model."""
        self._worker.status.update()
        return self._parts.placement.in_lockstep(self._parts.rounds.run) if self.can_share else nullcontext()

    # The hooks that watch the script.

    @property
    def is_attached(self) -> bool:
        return self._hooks is not None

    def attach(self) -> None:
        if self._hooks is None:
            self._is_left_on_purpose = False
            if self._worker.last_step:
                self._worker.last_step.forget()
            self._hooks = hooks = ExitStack()
            hooks.callback(self._worker.signals.uninstall)
            self._worker.signals.install()
            self._worker.status.note_in_loop(True)
            self._parts.optimizers.install(hooks)
            self._source.changes.epochs.install(hooks)
            if self._worker.last_step and not self._worker.is_launched:
                hooks.enter_context(noting_a_clean_exit(partial(setattr, self, "_is_left_on_purpose", True)))

    def detach(self) -> None:
        """Leave the script as it would be without reknit, until it goes on with the loop."""
        self._parts.gradients.refusal = None
        hooks = self._hooks
        self._hooks = None
        if hooks is not None:
            hooks.close()

    def _pass_if_finished(self) -> bool:
        """For a worker that has started late: if the job has left this loop behind, take on its final state."""
        worker, parts = self._worker, self._parts
        loop = worker.loops_begun
        if loop > len(final_steps := worker.client.welcome.final_steps) or parts.checkpoints is None:
            return False
        step = final_steps[loop - 1]
        load_final = partial(parts.checkpoints.resume.load_final, step, worker.client.welcome.run)
        if not load_final():
            parts.rounds.follow(worker.member.fetch_finals())
            if not load_final():
                raise CheckpointError(
                    f"this worker needs the final checkpoint of loop {loop}, of step {step}, to run the code between "
                    "the loops. Neither it nor any other worker can read that. Put it back into the checkpoint folder"
                )
        self._complete()
        worker.member.is_lead = worker.client.welcome.prepares == loop + 1
        return True

    def _prepare(self) -> None:
        worker, client = self._worker, self._worker.client
        if LOCAL_COLLECTIVES not in worker.allowed:
            process_groups.require_no_group()
        # NCCL reads its variables only once, and the script may have set some since `reknit.init`.
        world_size = max(worker.member.world_size, client.welcome.first_world_size)
        if nccl.is_wanted(client.welcome.backend, worker.device, world_size):
            nccl.check(worker.device)
        if client.welcome.is_initial:
            client.share_sources()
        else:
            require_same_code(client.welcome.sources)
            transfer.warm_up(self._parts.state, worker.device)
            self._parts.auditor.checksums()
            checkpoints = None if self._source.has_random_access else self._parts.checkpoints
            if saved := checkpoints and checkpoints.resume.peek_at_progress():
                self._source.warm_up(saved)
        if any(self._start):
            self.skip_to(self._start.epoch, self._start.steps_into_epoch)
            worker.progress.step = worker.member.step = self._start.step
        if self._total_steps is None and self._source.counts_steps_cheaply:
            self._total_steps = count_steps(self._source)
        client.total_steps = self._total_steps
        self.attach()

    def _enter_step(self) -> None:
        progress = self._worker.progress
        self._worker.status.update(step=progress.step + 1)
        if not self._worker.settings.verify_every:
            progress.verified = None  # An earlier run of the job may have verified its steps.
        self._worker.client.total_steps = self._total_steps and self._total_steps + progress.extra_steps
        self.has_trained = True
        self.epoch = progress.cursor.epoch
        self.committed = None
        self._gathers = self._new_gathers()
        self.passes.enter_step()
        for observer in self._parts.observers:
            observer.enter_step(self.passes.step)

    def _noting_outcome(self, batches: Generator[MicroBatch, None, Committed]) -> Iterator[MicroBatch]:
        self.committed = yield from batches

    def _leave_step(self) -> None:
        step = self.passes.step
        self.attach()
        if self.is_in_pass:
            raise UsageError(
                f"the inner loop of step {step} was left early, by a `break` or a caught exception. Let it run to its "
                "end: step.backward(loss, weight=0) skips a micro-batch, and a `break` after it ends the job"
            )
        if not self.passes.count:
            raise UsageError(f"step {step} was not iterated: every step needs its inner loop, `for batch in step:`")
        for observer in self._parts.observers:
            observer.leave_step(step)
        if self.calls.ends_loop:
            self._worker.progress.broke_out = self._source.plan.limits
        self.calls.save_requested()

    def _is_finished(self) -> bool:
        return self._source.plan.is_finished(self._worker.progress)

    def _end(self) -> None:
        worker, rounds = self._worker, self._parts.rounds
        rounds.follow(worker.member.end_loop())
        if self._keeps_group and (group := rounds.hand_over_group()):
            worker.last_group = LastGroup(group, is_lead=worker.is_lead)
        self._complete()

    def _complete(self) -> None:
        worker = self._worker
        self._parts.placement.complete(worker.progress.step)
        seed_all(derive_seed(worker.next_seed, Purpose.AFTER_LOOP), worker.device)
        worker.loops_completed += 1
        self._close()

    def _close(self) -> None:
        self.is_closed = True
        self._undo.close()
        if self._worker.last_step:
            self._worker.last_step.close()

    def _leave_at_exit(self) -> None:
        self.abandon(is_a_break=not (self.statement and self.statement.has_ended_the_script))

    def _take_last_step(self, *, is_a_break: bool) -> None:
        worker, passes, checkpoints = self._worker, self.passes, self._parts.checkpoints
        may_count = worker.is_launched or self._is_left_on_purpose
        is_member = worker.member.holds_state and worker.client.directive.action is not Action.DISMISS
        if not (worker.last_step and worker.last_step.at_exit and checkpoints and may_count and is_member):
            return
        mid_step = not passes.count and (self.is_in_pass or passes.is_open or worker.member.mid_step)
        info = StateInfo(worker.member.round, worker.progress.step, mid_step)

        def copy(staging: StagingMemory) -> list[Unwritten]:
            if not worker.member.writes_checkpoints:
                return []
            self._parts.before_save(True)
            if self.is_in_pass and passes.buffers:
                passes.buffers.rewind()
            broke_out = worker.progress.broke_out
            worker.progress.broke_out = self._source.plan.limits if is_a_break and not mid_step else broke_out
            try:
                return checkpoints.saver.take_alone(info, list(self.calls.requested), staging)
            finally:
                worker.progress.broke_out = broke_out

        worker.last_step.take(copy)

    def _new_gathers(self) -> Gathers:
        return Gathers(self._parts.rounds, self.passes, self._parts.placement, self._worker.device, self._worker.warn)

    def _noting_lead(self, result: T) -> T:
        """Any round may have made this member the lead."""
        if self._on_lead_change and self._worker.is_lead != self._was_lead:
            self._was_lead = self._worker.is_lead
            with fork_rng(self._worker.device), self._parts.state.attributes.ignoring_hooks():
                self._on_lead_change(self._was_lead)
        return result

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._close()
            raise


@contextmanager
def evaluation(
    worker: Worker,
    data: Any,
    fn: Callable[[Any], Any],
    call: str,
    peers: Peers | LastGroup | None = None,
    *,
    is_bare: bool = False,
    **loading: Any,
) -> Iterator[Evaluation]:
    """Without `peers`, this worker does all of it. `loading` has further arguments of `SequentialData`."""
    with closing(SequentialData(data, worker.settings.seed, worker.device, call, **loading)) as batches:
        yield Evaluation(batches, fn, peers, worker.tracked, worker.status, worker.device, worker.warn, is_bare=is_bare)
