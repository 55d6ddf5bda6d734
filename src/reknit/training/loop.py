"""The two loops that a script writes: `Steps` is the outer one, and `Step` is the inner one."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from reknit.core.sampling import Purpose, derive_seed
from reknit.errors import UsageError
from reknit.training.break_detection import find_break, find_loop, raise_in
from reknit.training.checks import process_groups
from reknit.training.checks.same_code import require_same_code
from reknit.training.client import SupervisorClient
from reknit.training.context import Context
from reknit.training.data.loader import seed_all
from reknit.training.data.loader_batches import LoaderData
from reknit.training.data.map_style import MapStyleData
from reknit.training.data.plan import BatchPlan
from reknit.training.data.streaming import Shards, StreamingData
from reknit.training.runner import Committed, StepRunner
from reknit.training.state import transfer

_CUT_SHORT = (
    "a wrapper such as islice or zip ended the loop, so there is no final checkpoint, and a joiner would count its "
    "steps differently. Give job.steps max_steps instead"
)


class Step:
    """Iterate it once, for this worker's micro-batches. Afterwards `.grad` holds the mean over the whole step."""

    def __init__(self, runner: StepRunner, number: int, epoch: int) -> None:
        self._runner, self._number, self._epoch = runner, number, epoch
        self._is_begun = False
        self._result: Committed | None = None

    def __iter__(self) -> Iterator[Any]:
        """When a peer is lost, this drops the partial work and yields a new share."""
        if self._is_begun:
            raise UsageError(
                f"step {self._number} was iterated a second time: do all the work for a micro-batch in one inner loop"
            )
        self._is_begun = True
        while self._result is None:
            for batch in self._runner.begin():
                with self._runner.micro_batch(batch) as data:
                    yield data
            if isinstance(outcome := self._runner.finish(), Committed):
                self._result = outcome

    def backward(self, loss: Tensor, *, weight: float | Tensor | None = None, scaler: GradScaler | None = None) -> None:
        """Add this micro-batch to the step, whose gradient is Σ weight·grad / Σ weight.

        `loss` is the micro-batch's mean, and `weight` is what it is a mean over: by default, its samples. A weight
        of 0 skips the micro-batch, even if its loss is NaN.
        """
        self._runner.backward(loss, weight, scaler)

    def record(self, **values: float | Tensor) -> None:
        """Record this micro-batch's means. `metrics` has the whole step's, weighted as the backward was."""
        self._runner.record(values)

    @property
    def number(self) -> int:
        """From 1, counting over all resumes."""
        return self._number

    @property
    def epoch(self) -> int:
        """From 0: the epoch of the step's first sample."""
        return self._epoch

    @property
    def world_size(self) -> int:
        return (self._result or self._runner).world_size

    @property
    def ends_epoch(self) -> bool:
        """For a stream this is known only after the inner loop."""
        if self._result is None and (foreseen := self._runner.will_end_epoch()) is not None:
            return foreseen
        return self._after_inner_loop("ends_epoch").ends_epoch

    @property
    def loss(self) -> float:
        """The weighted mean over the whole step, unscaled. NaN if every weight was 0."""
        return self._after_inner_loop("loss").metrics.loss

    @property
    def metrics(self) -> dict[str, float]:
        return self._after_inner_loop("metrics").metrics.means

    @property
    def samples(self) -> int:
        return self._after_inner_loop("samples").metrics.samples

    @property
    def weight(self) -> float:
        return self._after_inner_loop("weight").metrics.weight

    def _after_inner_loop(self, name: str) -> Committed:
        if self._result is None:
            raise UsageError(f"step.{name} covers the whole step: read it after the inner loop")
        return self._result

    def __repr__(self) -> str:
        return f"Step(number={self._number}, epoch={self._epoch})"


class Steps:
    """The steps of a job. Its length, where that is known, counts over all resumes."""

    def __init__(self, context: Context, dataset: Any, plan: BatchPlan, on_exit: Callable[[], None]) -> None:
        self._context, self._plan, self._on_exit = context, plan, on_exit
        self._data: MapStyleData | StreamingData
        if isinstance(dataset, Shards):
            if context.verify_every:
                raise UsageError("verify_every cannot go with a stream, since only one worker can read each lane")
            self._data = StreamingData(dataset, plan, context.seed, context.device, context.warn)
        else:
            kind = LoaderData if plan.has_loader else MapStyleData
            self._data = kind(dataset, plan, context.seed, context.device, context.warn)
        self._is_begun = False
        self._runner: StepRunner | None = None
        """Set while the loop runs."""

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
            raise UsageError("a job has one loop: give job.steps(..., epochs=N) in place of a loop over epochs")
        self._is_begun = True
        return _StepIterator(self._run(), self._step_out)

    def _length(self) -> int | None:
        epochs, max_steps = self._plan.limits
        if epochs is None:
            return max_steps
        steps = self._data.steps_in(epochs)
        return steps if steps is None or max_steps is None else min(steps, max_steps)

    def _run(self) -> Generator[Step, None, None]:
        context, state, rounds = self._context, self._context.state, self._context.rounds
        with ExitStack() as undo:
            runner = self._start(undo)
            while self._reach_next_step():
                number = state.progress.step + 1
                rounds.publish_position(step=number)
                seed_all(derive_seed(context.seed, Purpose.BEFORE_STEP, number), context.device)
                state.enter_step()
                runner.checks.enter_step()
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
                runner.attach()
                if state.progress.step != number:
                    raise _incomplete(runner, number)
                runner.checks.leave_step(number)
            self._finish()

    def _start(self, undo: ExitStack) -> StepRunner:
        context, state = self._context, self._context.state
        undo.callback(self._on_exit)
        # With no supervisor there will be no second worker with which to compare samples.
        fingerprint = self._data.open(may_read=isinstance(context.client, SupervisorClient))
        undo.callback(self._data.close)
        state.begin(
            {"seed": context.seed} | self._data.describe(),
            {"exact": context.exact, "verify_every": context.verify_every, "device_type": context.device.type}
            | self._plan.describe(),
            self._data.changes,
            fingerprint,
        )
        process_groups.warn_of_group(context.warn)
        if context.client.welcome.is_initial:
            context.client.share_sources()
        else:
            require_same_code(context.client.welcome.sources)
            transfer.warm_up(state)
            context.rounds.auditor.checksums()
        context.client.total_steps = self._length() if self._data.counts_steps_cheaply else None
        self._runner = runner = StepRunner(context, self._plan, self._data)
        undo.callback(setattr, self, "_runner", None)
        undo.callback(runner.close)
        undo.callback(context.rounds.close_group)
        runner.attach()
        return runner

    def _step_out(self) -> None:
        if self._runner is not None:
            self._runner.detach()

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
        if runner.is_in_step:
            raise _incomplete(runner, state.progress.step + 1)
        if self._context.rounds.member.mid_step:
            raise UsageError(
                f"the script left the loop above the inner loop of step {state.progress.step + 1}, which the job had "
                "already begun: that code has changed tracked state twice. Move it below the inner loop"
            )
        state.structure.review()
        state.progress.broke_out = self._plan.limits
        self._finish()

    def _finish(self) -> None:
        context = self._context
        context.rounds.end_loop()
        seed_all(derive_seed(context.seed, Purpose.AFTER_LOOP), context.device)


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


def _incomplete(runner: StepRunner, number: int) -> UsageError:
    if runner.is_in_step:
        return UsageError(
            f"the inner loop of step {number} was left early, by a `break` or a caught exception. Let it run to its "
            "end: step.backward(loss, weight=0) skips a micro-batch, and a `break` after it ends the job"
        )
    return UsageError(f"step {number} was not iterated: every step needs its inner loop, `for batch in step:`")
