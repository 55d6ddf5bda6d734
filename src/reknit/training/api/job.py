"""`reknit.init` and the `Job` that it returns."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import partial
from types import EllipsisType
from typing import Any, TypeVar, cast

import torch
from torch.utils.data import DataLoader

from reknit.core.scaling import Scaling
from reknit.errors import UsageError
from reknit.training.api.loop import Loop, evaluation
from reknit.training.api.steps import Steps
from reknit.training.api.worker import Settings, Worker
from reknit.training.checkpoints.folder import require_name
from reknit.training.data.from_loader import refuse_beside_a_loader
from reknit.training.data.plan import BatchPlan, BatchSize
from reknit.training.rounds.resume import Hook
from reknit.training.step.evaluation import Evaluation
from reknit.training.step.metric_states import MetricStates

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[[], object])


def init(
    *,
    seed: int = 0,
    exact: bool = False,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | timedelta = timedelta(minutes=10),
    keep_checkpoints: int = 3,
    verify_every: int | None = None,
    save_frozen: bool = True,
    allow: Collection[str] = (),
) -> "Job":
    """Join the job that launched this process, or make a world of one, and seed torch, NumPy and `random`.

    With `exact`, the result is the same bit for bit whoever takes part. `checkpoint_dir` defaults to `checkpoints/`
    in the run folder; under plain `python` there are then no checkpoints. A folder that holds one is resumed from.
    It may be a URL such as `s3://bucket/run`. `checkpoint_every` is a number of steps or a time. With `verify_every`,
    members check each other's arithmetic in every such step, which needs `exact`. Without `save_frozen`, checkpoints
    leave out the parameters that are still as they were at `job.track`, and a resume takes those from the script.
    `allow` has the words that turn refusals off, as for `reknit run --allow`. Each refusal names its word.
    """
    settings = Settings(
        seed=seed,
        exact=exact,
        checkpoint_dir=checkpoint_dir,
        checkpoint_every=checkpoint_every,
        keep_checkpoints=keep_checkpoints,
        verify_every=verify_every,
        save_frozen=save_frozen,
        allow=allow,
    )
    return Job(Worker(settings))


class Job:
    """This worker's part in a job. `reknit.init` makes it."""

    def __init__(self, worker: Worker) -> None:
        self._own_worker = worker
        self._loop: Loop | None = None

    @property
    def _worker(self) -> Worker:
        self._own_worker.client.raise_late_error()
        return self._own_worker

    @property
    def device(self) -> torch.device:
        return self._worker.device

    @property
    def rank(self) -> int:
        """Like `world_size` and `is_lead`, this can change in any inner loop."""
        return self._worker.member.rank

    @property
    def world_size(self) -> int:
        return self._worker.member.world_size

    @property
    def is_lead(self) -> bool:
        """True on exactly one member. Before the loop, a replacement leads only if the last lead's work is lost."""
        return self._worker.member.is_lead

    def track(self, **objects: Any) -> None:
        """Name the state that joiners receive and checkpoints hold. It is restored when the loop starts, not here.

        Each object has `state_dict` and `load_state_dict`, or is a plain dict, which is restored in place. The
        gradients of every tracked module are averaged. Between two loops, a name may be given to another object.
        """
        if self._worker.is_in_loop:
            raise UsageError("call job.track before the loop: a joiner must have the object to load its state into")
        self._worker.track(objects)

    def shard(
        self,
        item: torch.optim.Optimizer | torch.nn.Module,
        /,
        *,
        blocks: Iterable[torch.nn.Module] | None = None,
        dtype: torch.dtype | None = None,
        copies: int = 2,
        param_init_fn: Callable[[torch.nn.Module], object] | None = None,
        weights: str | os.PathLike[str] | None = None,
    ) -> None:
        """Keep each parameter's share of a tracked optimizer or model on only `copies` workers, during the loop.

        For an optimizer that is its state. For a model it is the weights, the gradients and its optimizers' state.
        Its `blocks` are gathered one at a time, and the passes run in `dtype`. A model on the meta device gets its
        values from the safetensors file or folder `weights`, and from `param_init_fn(module)`.
        """
        if self._worker.is_in_loop:
            raise UsageError("call job.shard before the loop, since that is when the state is divided")
        self._worker.to_shard.add(item, copies, blocks, dtype, param_init_fn, weights)

    def on_resume(self, fn: Function) -> Function:
        """Have `fn()` called after every load of a checkpoint, to set a new rate or schedule. Also a decorator.

        It runs on one worker, and the others get its changes to tracked state. A job also resumes by itself, so `fn`
        must give the same result when it is called twice.
        """
        _require_function(fn, "job.on_resume")
        if self._worker.is_in_loop:
            raise UsageError("call job.on_resume before the loop, since that is when a checkpoint is loaded")
        self._worker.on_resume.append(Hook(fn, self._worker.loops_begun + 1))
        return fn

    def steps(
        self,
        dataset: Any,
        *,
        micro_batch_size: int | None = None,
        global_batch_size: BatchSize | None = None,
        micro_batches_per_step: BatchSize | None = None,
        micro_batches_per_worker: int | None = None,
        epochs: int | None = None,
        max_steps: int | None = None,
        shuffle: bool | EllipsisType = ...,
        order: Callable[[int], Iterable[int]] | None = None,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        lr_scaling: Scaling | None = None,
        rebatch: bool = False,
        lengths: Iterable[float] | None = None,
    ) -> Steps:
        """The training loop, over a map-style dataset, `Shards`, or a `DataLoader` whose batches are the micro-batches.

        Give `global_batch_size` or `micro_batches_per_step` for a batch that is the same in any world: a number, or a
        function of the step's number. Or give `micro_batches_per_worker`, for one that grows with the world.
        `epochs` and `max_steps` are totals over all resumes. With `epochs` an epoch's last step may be short; without,
        steps run across the ends of epochs. `order(epoch)` returns that epoch's indices, in place of a shuffle,
        which is the default.

        `rebatch` says that the loss is a weighted mean over independent samples, so that reknit may cut a step into
        micro-batches as it likes. `lengths` has a number for each sample, by which those get less padding.
        """
        self._worker.require_no_loop()
        if has_loader := isinstance(dataset, DataLoader):
            refuse_beside_a_loader(
                "job.steps",
                micro_batch_size=micro_batch_size is not None,
                shuffle=shuffle is not ...,
                order=order is not None,
                collate_fn=collate_fn is not None,
                num_workers=bool(num_workers),
            )
        plan = BatchPlan(
            has_loader=has_loader,
            micro_batch_size=micro_batch_size,
            global_batch_size=global_batch_size,
            micro_batches_per_step=micro_batches_per_step,
            micro_batches_per_worker=micro_batches_per_worker,
            epochs=epochs,
            max_steps=max_steps,
            shuffle=shuffle is ... or bool(shuffle),
            order=order,
            drop_last=bool(drop_last),
            collate_fn=collate_fn,
            num_workers=num_workers,
            lr_scaling=lr_scaling,
            rebatch=rebatch,
            lengths=lengths,
        )
        return Steps(self._worker, dataset, plan, partial(setattr, self, "_loop"))

    def evaluate(
        self,
        dataset: Any,
        fn: Callable[[Any], Mapping[str, Any] | None],
        *,
        micro_batch_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        metrics: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The weighted means of what `fn(batch)` returns: a dict of means, with an optional `"weight"`.

        It runs under `no_grad` and `eval()`. In the loop every member must call it, and they share the work. Outside
        the loop it runs on this worker alone. `metrics` names torchmetrics objects that `fn` updates, and the result
        has their values over the whole dataset too.
        """
        states = MetricStates(metrics) if metrics else None
        with self._evaluation(
            "job.evaluate",
            dataset,
            fn,
            micro_batch_size=micro_batch_size,
            collate_fn=collate_fn,
            num_workers=num_workers,
        ) as made:
            return made.evaluate(states)

    def predict(
        self,
        dataset: Any,
        fn: Callable[[Any], Any],
        *,
        micro_batch_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
    ) -> Any:
        """As `evaluate`, but returns all that `fn(batch)` returns, on the CPU and concatenated in the dataset's order.

        `fn` returns a tensor or a list with an item for each sample, or a tuple or a dict of those.
        """
        with self._evaluation(
            "job.predict",
            dataset,
            fn,
            micro_batch_size=micro_batch_size,
            collate_fn=collate_fn,
            num_workers=num_workers,
        ) as made:
            return made.predict()

    def checkpoint(self, name: str | None = None) -> None:
        """Save the state as it is at the end of this step. Every member calls it, below the inner loop.

        The next step waits until it is published. A named one replaces only its namesake, and a resume ignores it.
        """
        if name is not None:
            require_name(name)
        self._running_loop("job.checkpoint").calls.request_checkpoint(name)
        if self._worker.folder is None:
            self._worker.warn("job.checkpoint saves nothing, since plain `python` needs a checkpoint_dir for that")

    def run_on_lead(self, fn: Callable[[], T]) -> T:
        """Have the lead call `fn()`, and its successor if it is lost. Every member calls this, and gets the outcome.

        After a loop only the lead gets the result, and the others get None.
        """
        _require_function(fn, "job.run_on_lead")
        if self._loop is not None and self._loop.is_attached:
            return self._running_loop("job.run_on_lead").run_on_lead(fn, "job.run_on_lead")
        if not self._worker.loops_begun:
            raise UsageError(
                "job.run_on_lead was called before the loop, where workers are not yet connected. Do that work on "
                "every worker, or before the launch"
            )
        return fn() if self.is_lead else cast(T, None)

    def end_loop(self) -> None:
        """End the loop after this step, as `break` does. Every member calls it, below the inner loop."""
        self._running_loop("job.end_loop").calls.request_end()

    def slow_section(self, timeout: float | timedelta) -> AbstractContextManager[None]:
        """For long work on one member: in this block, its peers wait `timeout` (seconds) beyond the step timeout."""
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not isinstance(seconds, int | float) or not (math.isfinite(seconds) and seconds > 0):
            raise UsageError(f"slow_section needs a positive number of seconds or a timedelta, got {timeout!r}")
        return self._worker.status.slow_section(seconds)

    def _running_loop(self, call: str) -> Loop:
        if not self._worker.is_in_loop or self._loop is None:
            raise UsageError(f"{call} was called outside the loop: call it in a step, below the inner loop")
        self._loop.require_between_passes(call)
        return self._loop

    def _evaluation(
        self, call: str, dataset: Any, fn: Callable[[Any], Any], **loading: Any
    ) -> AbstractContextManager[Evaluation]:
        worker = self._worker
        _require_function(fn, call)
        if self._loop is not None:
            return self._running_loop(call).evaluation(dataset, fn, call, **loading)
        return evaluation(worker, dataset, fn, call, **loading)


def _require_function(fn: object, call: str) -> None:
    if not callable(fn):
        raise UsageError(f"{call} needs a function, not a {type(fn).__name__}")
