"""The outer loop: what `job.steps` returns."""

from collections.abc import Callable, Iterator
from typing import Any

from reknit.core.order import Purpose, derive_seed
from reknit.errors import UsageError
from reknit.training.context import Context
from reknit.training.indexed import IndexedFeed
from reknit.training.plan import Plan
from reknit.training.seeds import seed_all
from reknit.training.step import Step
from reknit.training.streams import Shards, StreamFeed
from reknit.training.trainer import Trainer
from reknit.training.unwinding import find_break, find_loop, raise_in

_CUT_SHORT = (
    "a wrapper such as islice or zip ended the loop, so there is no final checkpoint, and a joiner would count its "
    "steps differently. Give job.steps max_steps instead"
)


class Steps:
    """The steps of a job. Its length, where that is known, counts over all resumes."""

    def __init__(self, context: Context, dataset: Any, plan: Plan, on_exit: Callable[[], None]) -> None:
        self._context, self._plan, self._on_exit = context, plan, on_exit
        self._feed: IndexedFeed | StreamFeed
        if isinstance(dataset, Shards):
            self._feed = StreamFeed(dataset, plan, context.seed, context.device, exact=context.exact)
        else:
            self._feed = IndexedFeed(dataset, plan, context.seed, context.device)
        self._is_begun = False
        self._trainer: Trainer | None = None
        """Set while the loop runs."""

    def __len__(self) -> int:
        if (length := self._length()) is None:
            raise TypeError(
                "the number of steps is not known ahead: give max_steps alone, "
                "or epochs with a global_batch_size and a map-style dataset"
            )
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Step]:
        if self._is_begun:
            raise UsageError("a job has one loop: give job.steps(..., epochs=N) in place of a loop over epochs")
        self._is_begun = True
        return self._run()

    def _length(self) -> int | None:
        epochs, max_steps = self._plan.limits
        if epochs is None:
            return max_steps
        steps = self._feed.steps_in(epochs)
        return steps if steps is None or max_steps is None else min(steps, max_steps)

    def _run(self) -> Iterator[Step]:
        context, keeper, rounds = self._context, self._context.keeper, self._context.rounds
        keeper.seal(
            {"seed": context.seed} | self._feed.describe(),
            {"exact": context.exact, "device_type": context.device.type} | self._plan.describe(),
        )
        context.link.total_steps = None if self._plan.order else self._length()
        self._trainer = trainer = Trainer(context, self._plan, self._feed)
        rounds.signals.install()
        try:
            while self._reach_next_step():
                number = keeper.progress.step + 1
                rounds.show(step=number)
                seed_all(derive_seed(context.seed, Purpose.BEFORE_STEP, number), context.device)
                trainer.open_step()
                loop = find_loop()
                try:
                    yield Step(trainer, number, keeper.progress.cursor.epoch)
                except GeneratorExit:
                    if frame := find_break():
                        try:
                            self._break_out(trainer)
                        except BaseException as error:
                            raise_in(frame, error)
                    elif loop is not None and find_loop() == loop:
                        trainer.warn(_CUT_SHORT)
                    return
                if keeper.progress.step != number:
                    raise _incomplete(trainer, number)
                trainer.close_step()
            self._finish()
        finally:
            self._trainer = None
            rounds.signals.uninstall()
            rounds.close_group()
            trainer.close()
            self._on_exit()

    def _reach_next_step(self) -> bool:
        """Return whether there is one. A joiner learns that only with the state."""
        if not self._is_complete():
            self._context.rounds.between_steps()
        return not self._is_complete()

    def _is_complete(self) -> bool:
        progress = self._context.keeper.progress
        return progress.broke_out == self._plan.limits or self._plan.is_complete(progress.step, progress.cursor.epoch)

    def _break_out(self, trainer: Trainer) -> None:
        keeper = self._context.keeper
        if trainer.is_inside:
            raise _incomplete(trainer, keeper.progress.step + 1)
        if keeper.is_catching_up:
            raise UsageError(
                f"the script left the loop above the inner loop of step {keeper.progress.step + 1}, which the job had "
                "already begun: that code has changed tracked state twice. Move it below the inner loop"
            )
        keeper.progress.broke_out = self._plan.limits
        self._finish()

    def _finish(self) -> None:
        context = self._context
        context.rounds.finish()
        seed_all(derive_seed(context.seed, Purpose.AFTER_LOOP), context.device)


def _incomplete(trainer: Trainer, number: int) -> UsageError:
    if trainer.is_inside:
        return UsageError(
            f"the inner loop of step {number} was left early, by a `break` or a caught exception. Let it run to its "
            "end: step.backward(loss, weight=0) skips a micro-batch, and a `break` after it ends the job"
        )
    return UsageError(f"step {number} was not iterated: every step needs its inner loop, `for batch in step:`")
