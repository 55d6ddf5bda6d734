"""A job's loops, one after another, as this worker goes through them. `core.coordinator.loops` is the other side."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from reknit.core.sampling import Purpose, derive_seed
from reknit.errors import CheckpointError, UsageError
from reknit.training.context import Context
from reknit.training.process.client import SupervisorClient
from reknit.training.rng import seed_all
from reknit.training.sharding.holdings import Holdings
from reknit.training.sharding.placement import Sharding
from reknit.training.sharding.request import Request
from reknit.training.step.runner import StepRunner


class Stages:
    def __init__(self, context: Context, after_first: Callable[[], None]) -> None:
        """`after_first` is called when the first loop has ended."""
        self._context, self._after_first = context, after_first
        self.on_resume: list[tuple[int, Callable[[], object]]] = []
        """Each with the number of loops that had begun when it was registered."""
        self.to_shard = Request()
        self._last_holdings: Holdings | None = None
        self.runner: StepRunner | None = None
        """Set while a loop trains."""
        self.begun = 0
        """The number of the latest loop, from 1."""
        self._completed = 0
        self.is_running = False
        self._earlier_objects: list[Any] = []
        """What the latest loop tracked."""

    def next_context(self) -> Context:
        """With the next loop's seed."""
        seed, loop = self._context.seed, self._completed + 1
        return dataclasses.replace(self._context, seed=derive_seed(seed, Purpose.LOOP, loop) if loop > 1 else seed)

    def require_ended(self) -> None:
        """In a notebook, which has no supervisor, a loop that was interrupted may be begun again."""
        if self.is_running:
            raise UsageError(
                "job.steps was used again before the last loop had ended. A `break` does not end a loop whose iterator "
                "has a name of its own: call job.end_loop() in its place"
            )
        if self.begun > self._completed and isinstance(self._context.client, SupervisorClient):
            raise UsageError(
                "job.steps was used again, but the last loop was left by an exception, or by a wrapper such as islice. "
                "End it with max_steps, `break` or job.end_loop()"
            )

    def begin(self, undo: ExitStack) -> Context:
        self.require_ended()
        context, tracked = self.next_context(), self._context.state.tracked
        is_first, self.begun, self.is_running = not self.begun, self._completed + 1, True
        undo.callback(setattr, self, "is_running", False)
        undo.callback(self._after_first)
        context.checkpointer.open(self.begun)
        undo.callback(context.checkpointer.close)
        if not is_first:
            tracked.drop_outdated(self._earlier_objects)
            context.rounds.begin_loop(self.begun)
        if self._last_holdings and self._last_holdings.fetch_rest:
            self._last_holdings.fetch_rest()
        present = set(map(id, tracked.objects.values()))
        self.to_shard.forget(each for each in self._earlier_objects if id(each) not in present)
        self._earlier_objects = list(tracked.objects.values())
        if self.to_shard.optimizers or self.to_shard.models:
            self._last_holdings = Sharding(context, self.to_shard, undo).holdings
        return context

    def pass_if_finished(self) -> bool:
        """For a worker that has started late: if the job has left this loop behind, take on its final state."""
        context, loop = self._context, self.begun
        if loop > len(final_steps := context.client.welcome.final_steps):
            return False
        step = final_steps[loop - 1]
        if not context.checkpointer.find_final(loop, step):
            context.rounds.fetch_finals()
            if not context.checkpointer.find_final(loop, step):
                raise CheckpointError(
                    f"this worker needs the final checkpoint of loop {loop}, of step {step}, to run the code between "
                    "the loops. Neither it nor any other worker can read that. Put it back into the checkpoint folder"
                )
        context.checkpointer.load()
        self.complete()
        return True

    def complete(self) -> None:
        if sharding := self._context.rounds.sharding:
            sharding.complete()
        seed_all(derive_seed(self.next_context().seed, Purpose.AFTER_LOOP), self._context.device)
        self._completed += 1
