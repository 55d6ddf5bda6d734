"""One loop of a job, as calls that a framework's own loop makes."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.utils.data import DataLoader

from reknit.frameworks.connection import Connection
from reknit.frameworks.data import plan_for
from reknit.training.api.loop import Steps
from reknit.training.api.steps import Step
from reknit.training.data.sequential import SequentialData
from reknit.training.rng import fork_rng
from reknit.training.rounds import outputs
from reknit.training.sharding.request import Request
from reknit.training.step.evaluation import Evaluation
from reknit.training.step.runner import Committed, StepRunner

T = TypeVar("T")
_TRAINING_STEP = "the training step"


class Pass(NamedTuple):
    outputs: list[Any]
    """One for each micro-batch of the step, in their order."""
    loss: float
    ends_epoch: bool


class Driver:
    """Each step is `next_step`, then `run_pass`, then any shared calls. `finish` may follow any step."""

    def __init__(self, connection: Connection, on_lead_change: Callable[[bool], None]) -> None:
        """`on_lead_change(is_lead)` is called once this worker has joined, and whenever that changes."""
        self._connection, self._context, self._on_lead_change = connection, connection.context, on_lead_change
        self._steps: Steps | None = None
        self._iterator: Generator[Step, None, None] | None = None
        self._was_lead: bool | None = None
        self.has_trained = False
        """False in a worker that has found the loop finished."""

    @property
    def has_begun(self) -> bool:
        return self._steps is not None

    @property
    def can_share(self) -> bool:
        """Whether all members come to this point of the script, and can make a call together."""
        runner = self._connection.stages.runner
        return runner is not None and not runner.is_in_pass and not self._context.rounds.runs_alone_in

    def begin(self, tracked: dict[str, Any], loader: DataLoader[Any], **settings: Any) -> None:
        """`settings` are a `BatchPlan`'s."""
        connection = self._connection
        self._context.state.tracked.objects.clear()  # Those of an earlier loop.
        connection.stages.to_shard = Request()
        connection.job.track(**tracked)
        if connection.shard:
            connection.job.shard(tracked[connection.shard])
        data, plan = plan_for(loader, reference_world_size=connection.reference_world_size, **settings)
        self._steps = Steps(connection.stages, data, plan)
        self._iterator = cast(Generator[Step, None, None], iter(self._steps))

    def next_step(self) -> Step | None:
        """Here members come and go, and checkpoints are taken. The first call joins. None means that all is done."""
        step = next(self._iterator, None) if self._iterator else None
        self.has_trained |= step is not None
        return self._noting_lead(step)

    def finish(self) -> None:
        """End the loop after this step. It returns when the final checkpoint is written."""
        if self._connection.stages.runner is not None:
            self._runner.calls.request_end()
            self.next_step()

    def close(self) -> None:
        if self._iterator is not None:
            self._iterator.close()

    def first_micro_batch(self) -> Any:
        """Of the step that is to come. Every member reads it for itself."""
        with fork_rng():
            return cast(Steps, self._steps).data.first_micro_batch(self._context.state.progress)

    def skip_to(self, epoch: int) -> None:
        """Leave out the rest of the epoch before it."""
        with fork_rng():
            cast(Steps, self._steps).data.seek(self._context.state.progress, epoch, 0)

    def gather(self, fn: Callable[[Any], T], device: torch.device) -> list[T]:
        """What `fn(batch)` returns for each micro-batch of the step, which it gets on `device`."""
        return self._noting_lead(list(self._runner.gathers.gather(lambda batch: [fn(batch)], device)))

    def run_pass(self, fn: Callable[[Any, int], Any]) -> Pass:
        """Calls `fn(batch, position)` for this member's micro-batches, and again after a fault.

        The batch is as the loader gave it, since each framework has its own way to move it to the device.
        """
        runner = self._runner
        while True:
            for batch in runner.begin():
                with runner.micro_batch(batch):
                    runner.share_output(outputs.capture(fn(batch.data, batch.position), _TRAINING_STEP))
            if isinstance(done := runner.finish(), Committed):
                results = outputs.unpack_all(done.metrics.outputs, self._context.device)
                return self._noting_lead(Pass(results, done.metrics.loss, done.ends_epoch))

    def backward(self, loss: Tensor, scaler: GradScaler | None) -> None:
        """Inside `run_pass`. The step's gradient is the mean over the micro-batches that call this."""
        self._runner.backward(loss, 1.0, scaler)

    def exchange(self, value: T, call: str) -> list[T]:
        return self._noting_lead(self._runner.calls.exchange(value, call)) if self.can_share else [value]

    def run_on_lead(self, fn: Callable[[], T], call: str, *, is_a_save: bool = False) -> T:
        """Where members cannot call together, each runs `fn`, which must then check whether it is the lead."""
        if not self.can_share:
            return fn()
        result = self._runner.calls.run_on_lead(lambda: self._noting_lead(fn)(), call, is_a_save=is_a_save)
        return self._noting_lead(cast(T, result))

    @contextmanager
    def evaluating(
        self, loader: DataLoader[Any], fn: Callable[[Any], T], call: str
    ) -> Iterator[tuple[int, Iterator[T]]]:
        """Gives the number of batches, and `fn(batch)` for each in their order. The members share the work."""
        context = self._context
        data = SequentialData(loader, None, None, 0, context.seed, context.device, call)
        with context.state.dataset.reading(), closing(data):
            evaluation = Evaluation(context, data, fn, self._runner.calls)
            yield len(data), map(self._noting_lead, evaluation.each_output(self._connection.reference_world_size))

    @contextmanager
    def on_every_member(self) -> Iterator[None]:
        """For one batch of an evaluation that is not shared out. It is progress, and may need a sharded model."""
        rounds = self._context.rounds
        if self._connection.stages.runner is not None:
            rounds.publish_position()
        with models.in_lockstep() if self.can_share and (models := rounds.sharded_models) else nullcontext():
            yield

    @property
    def _runner(self) -> StepRunner:
        return cast(StepRunner, self._connection.stages.runner)

    def _noting_lead(self, result: T) -> T:
        """Any round may have made this member the lead."""
        if (is_lead := self._connection.job.is_lead) != self._was_lead:
            self._was_lead = is_lead
            with fork_rng(self._context.device):
                self._on_lead_change(is_lead)
        return result
