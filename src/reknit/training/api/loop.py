"""`Steps`: the script's outer loop."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from reknit.core.effects import StateInfo
from reknit.core.sampling import Purpose, derive_seed
from reknit.errors import UsageError
from reknit.training.api.steps import Step
from reknit.training.api.worker import Stages
from reknit.training.checkpoints.resume import Resume
from reknit.training.checks import process_groups
from reknit.training.comm import nccl
from reknit.training.context import Context
from reknit.training.data.loader_batches import LoaderData
from reknit.training.data.map_style import MapStyleData
from reknit.training.data.plan import BatchPlan
from reknit.training.data.streaming import Shards, StreamingData
from reknit.training.process.client import SupervisorClient
from reknit.training.process.frames import find_break, find_loop, raise_in
from reknit.training.process.same_code import require_same_code
from reknit.training.rng import fork_rng, seed_all
from reknit.training.rounds import transfer
from reknit.training.step.runner import StepRunner

_CUT_SHORT = (
    "a wrapper such as islice or zip ended the loop, so there is no final checkpoint, and a joiner would count its "
    "steps differently. Give job.steps max_steps instead, or call job.end_loop()"
)


class Steps:
    """The steps of one loop. Its length, where that is known, counts over all resumes."""

    def __init__(self, stages: Stages, dataset: Any, plan: BatchPlan) -> None:
        self._stages, self._dataset, self._plan = stages, dataset, plan
        self._context = stages.next_context()
        self.data = _data_for(dataset, plan, self._context)
        self._is_begun = False

    def __len__(self) -> int:
        if (length := self._length()) is None:
            raise TypeError(
                "the number of steps is not known ahead: give max_steps alone, "
                "or epochs with neither micro_batches_per_worker nor a stream"
            )
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Step]:
        if self._is_begun:
            raise UsageError(
                "these steps have been iterated already. Give job.steps(..., epochs=N) in place of a loop over epochs, "
                "or call job.steps again for a further loop"
            )
        self._stages.require_ended()
        self._is_begun = True
        return _StepIterator(self._run(), self._step_out)

    def _length(self) -> int | None:
        epochs, max_steps = self._plan.limits
        if epochs is None:
            return max_steps
        steps = self.data.steps_in(epochs)
        return steps if steps is None or max_steps is None else min(steps, max_steps)

    def _run(self) -> Generator[Step, None, None]:
        with ExitStack() as undo:
            self._start(undo)
            if self._stages.pass_if_finished():
                return
            runner, context, state = self._start_training(undo), self._context, self._context.state
            while self._reach_next_step():
                number = state.progress.step + 1
                context.rounds.publish_position(step=number)
                seed_all(derive_seed(context.seed, Purpose.BEFORE_STEP, number), context.device)
                runner.enter_step()
                loop = find_loop()
                try:
                    yield Step(runner, number, state.progress.cursor.epoch)
                except GeneratorExit:
                    if frame := find_break():
                        try:
                            self._break_out(runner)
                        except BaseException as error:
                            raise_in(frame, error)
                    elif loop is not None and find_loop() == loop:
                        context.warn(_CUT_SHORT)
                    return
                self._leave_step(runner)
            self._finish()

    def _start(self, undo: ExitStack) -> None:
        if (context := self._stages.begin(undo)).seed != self._context.seed:  # Another loop has run in between.
            self._context, self.data = context, _data_for(self._dataset, self._plan, context)
        # With no supervisor there will be no second worker with which to compare samples.
        fingerprint = self.data.open(may_read=isinstance(context.client, SupervisorClient))
        undo.callback(self.data.close)
        reference = {"reference_world_size": size} if (size := self._plan.reference_world_size) else {}
        context.state.begin(
            {"seed": context.seed} | reference | self.data.describe(),
            {"exact": context.exact, "verify_every": context.verify_every, "device_type": context.device.type}
            | self._plan.describe()
            | (context.rounds.sharding.describe() if context.rounds.sharding else {}),
            self.data.changes,
            fingerprint,
        )

    def _start_training(self, undo: ExitStack) -> StepRunner:
        context, state = self._context, self._context.state
        context.rounds.after_load = partial(self._after_load, Resume(state, self._stages.on_resume, self._stages.begun))
        process_groups.warn_of_group(context.warn)
        # NCCL reads its variables only once, and the script may have set some since `reknit.init`.
        world_size = max(context.rounds.member.world_size, context.client.welcome.first_world_size)
        if nccl.is_wanted(context.client.welcome.backend, context.device, world_size):
            nccl.check(context.device)
        if context.client.welcome.is_initial:
            context.client.share_sources()
        else:
            require_same_code(context.client.welcome.sources)
            transfer.warm_up(state)
            context.rounds.auditor.checksums()
        if any(start := self._plan.start):
            with fork_rng():
                self.data.seek(state.progress, start.epoch, start.steps_into_epoch)
            state.progress.step = context.rounds.member.step = start.step
        context.client.total_steps = self._length() if self.data.counts_steps_cheaply else None
        self._stages.runner = runner = StepRunner(context, self._plan, self.data)
        undo.callback(setattr, self._stages, "runner", None)
        undo.callback(runner.close)
        undo.callback(context.rounds.close_group)
        runner.attach()
        return runner

    def _after_load(self, resume: Resume, info: StateInfo) -> None:
        if not self._context.checkpointer.has_later_loop():
            resume.after_load(info)
        elif not self._is_complete():
            loop = self._context.rounds.member.loop
            raise UsageError(
                f"loop {loop} ended after step {info.step}, and a later loop has trained on from there, so it cannot "
                "be extended. Give it the epochs and max_steps that it had, or first set the later loops aside with "
                f"`reknit checkpoint rollback DIR {info.step} --loop {loop}`"
            )

    def _step_out(self) -> None:
        if self._stages.runner is not None:
            self._stages.runner.detach()

    def _leave_step(self, runner: StepRunner) -> None:
        runner.attach()
        if runner.is_in_pass or not runner.passes.count:
            raise _incomplete(runner)
        runner.leave_step()
        if runner.calls.ends_loop:
            self._context.state.progress.broke_out = self._plan.limits
        runner.calls.save_requested()

    def _reach_next_step(self) -> bool:
        """Return whether there is one. A joiner learns that only with the state."""
        if not self._is_complete():
            self._context.rounds.between_steps()
        return not self._is_complete()

    def _is_complete(self) -> bool:
        progress = self._context.state.progress
        return progress.broke_out == self._plan.limits or self._plan.is_complete(progress.step, progress.cursor.epoch)

    def _break_out(self, runner: StepRunner) -> None:
        state = self._context.state
        runner.attach()
        if runner.is_in_pass:
            raise _incomplete(runner)
        if self._context.rounds.member.mid_step:
            raise UsageError(
                f"the script left the loop above the inner loop of step {state.progress.step + 1}, which the job had "
                "already begun: that code has changed tracked state twice. Move it below the inner loop"
            )
        if runner.passes.count:
            runner.leave_step()
        state.structure.review()
        state.progress.broke_out = self._plan.limits
        runner.calls.save_requested()
        self._finish()

    def _finish(self) -> None:
        self._context.rounds.end_loop()
        self._stages.complete()


class _StepIterator:
    """If the script has given this a name, a `break` does not close it, and the script may or may not come back.

    So each `for` statement gets a generator of its own, whose end shows that the script is outside the loop.
    """

    def __init__(self, steps: Generator[Step, None, None], on_leave: Callable[[], None]) -> None:
        self._steps, self._on_leave, self.close = steps, on_leave, steps.close

    def __next__(self) -> Step:
        return next(self._steps)

    def __iter__(self) -> Iterator[Step]:
        try:
            for step in self._steps:  # noqa: UP028 (`yield from` would close the steps too)
                yield step
        finally:
            self._on_leave()


def _data_for(dataset: Any, plan: BatchPlan, context: Context) -> MapStyleData | StreamingData:
    if not isinstance(dataset, Shards):
        kind = LoaderData if plan.has_loader else MapStyleData
        return kind(dataset, plan, context.seed, context.device, context.warn)
    if context.verify_every:
        raise UsageError("verify_every cannot go with a stream, since only one worker can read each lane")
    return StreamingData(dataset, plan, context.seed, context.device, context.warn)


def _incomplete(runner: StepRunner) -> UsageError:
    number = runner.passes.step
    if runner.is_in_pass:
        return UsageError(
            f"the inner loop of step {number} was left early, by a `break` or a caught exception. Let it run to its "
            "end: step.backward(loss, weight=0) skips a micro-batch, and a `break` after it ends the job"
        )
    return UsageError(f"step {number} was not iterated: every step needs its inner loop, `for batch in step:`")
