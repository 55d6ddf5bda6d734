"""`Steps` and `Step`: the script's outer loop and its inner loop."""

import gc
import itertools
import math
import operator
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from reknit.errors import UsageError
from reknit.recipe import UNTRACKED, unless_allowed
from reknit.training.api.loop import Loop
from reknit.training.api.worker import Worker
from reknit.training.data.plan import BatchPlan
from reknit.training.data.source import count_steps
from reknit.training.process import frames
from reknit.training.step.observer import Committed
from reknit.training.tensors import to_device

_CUT_SHORT = (
    "a wrapper such as islice or zip ends the loop. Its count is untracked, and would start over in a joiner or a "
    "resume. Give job.steps max_steps instead, or call job.end_loop()"
)


class Steps:
    """The steps of one loop. Its length, where that is known, counts over all resumes."""

    def __init__(self, worker: Worker, data: Any, plan: BatchPlan, on_loop: Callable[[Loop | None], None]) -> None:
        """`on_loop` is given the loop when that starts, and None when it has ended."""
        self._worker = worker
        self._data = data
        self._source = worker.make_source(data, plan)
        self._seed = worker.next_seed
        self._on_loop = on_loop
        self._loop: Loop | None = None
        self._is_begun = False

    def __len__(self) -> int:
        if (length := count_steps(self._source)) is None:
            raise TypeError(
                "the number of steps is not known ahead: give max_steps alone, "
                "or epochs with neither micro_batches_per_worker nor a stream"
            )
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator["Step"]:
        if self._is_begun:
            raise UsageError(
                "these steps have been iterated already. Give job.steps(..., epochs=N) in place of a loop over epochs, "
                "or call job.steps again for a further loop"
            )
        self._worker.require_no_loop()
        self._is_begun = True
        return _StepIterator(self._run(), self._require_uncounted, self._step_out)

    def _step_out(self, is_a_break: bool) -> None:
        if self._loop is not None:
            self._loop.step_out(is_a_break=is_a_break)

    def _run(self) -> Generator["Step", None, None]:
        worker = self._worker
        if worker.next_seed != self._seed:  # Another loop has run in between.
            self._source = worker.make_source(self._data, self._source.plan)
        self._loop = loop = Loop(worker, self._source)
        self._on_loop(loop)
        is_cut_short = False
        is_finalizing = sys.is_finalizing  # Python may close a generator after it has emptied the modules.
        try:
            while loop.next_step():
                loop.statement = frames.find_for_statement()
                yield Step(loop, worker.device)
        except GeneratorExit:
            if is_finalizing():
                return
            if frames.is_closed_by_break():
                self._finish(loop)
            else:
                is_cut_short = loop.statement is not None and frames.find_for_statement() == loop.statement
            if is_cut_short and UNTRACKED not in worker.allowed:
                self._finish(loop, UsageError(unless_allowed(UNTRACKED, _CUT_SHORT)))
        finally:
            if not is_finalizing():
                self._loop = None
                self._on_loop(None)
                loop.abandon(is_a_break=is_cut_short)

    def _finish(self, loop: Loop, error: BaseException | None = None) -> None:
        """Python discards the errors of a generator that it closes."""
        try:
            loop.finish()
        except BaseException as failure:
            error = failure
        if error is not None:
            self._worker.client.fail_at_break(error)

    def _require_uncounted(self, iterator: object) -> None:
        """The garbage collector knows who holds `iterator`. Asking it is slow, so the script's code must give cause."""
        names = {name for each in frames.scripts_for_statements() for name in each.code.co_names}
        if UNTRACKED in self._worker.allowed or names.isdisjoint(("islice", "zip")):
            return
        for holder in gc.get_referrers(iterator):
            others = holder if type(holder) is tuple else ()  # `zip` keeps its iterators in one.
            lengths = [operator.length_hint(each) for each in others if type(each) is type(iter(range(0)))]
            if type(holder) is itertools.islice or any(
                each + 1 < (count_steps(self._source) or math.inf) for each in lengths
            ):
                raise UsageError(unless_allowed(UNTRACKED, _CUT_SHORT))


class _StepIterator:
    """If the script has given this a name, a `break` does not close it, and the script may or may not come back.

    So each `for` statement gets a generator of its own, whose end shows that the script is outside the loop.
    """

    def __init__(
        self, steps: Generator["Step", None, None], on_start: Callable[[object], None], on_leave: Callable[[bool], None]
    ) -> None:
        self._steps = steps
        self._on_start: Callable[[object], None] | None = on_start
        self._on_leave = on_leave
        self.close = steps.close

    def __next__(self) -> "Step":
        if on_start := self._on_start:
            self._on_start = None
            on_start(self)
        return next(self._steps)

    def __iter__(self) -> Iterator["Step"]:
        is_finalizing = sys.is_finalizing  # As in `Steps._run`.
        try:
            for step in self._steps:  # noqa: UP028 (`yield from` would close the steps too)
                yield step
        except GeneratorExit:
            if not is_finalizing():
                self._on_leave(frames.is_closed_by_break())


class Step:
    """Iterate it for this worker's micro-batches. Afterwards `.grad` holds the mean over the whole step.

    Each further iteration is another pass over the same samples, with a gradient of its own.
    """

    def __init__(self, loop: Loop, device: torch.device) -> None:
        self._loop = loop
        self._device = device
        self._number = loop.passes.step
        self._epoch = loop.epoch
        self._result: Committed | None = None
        """The outcome of the latest pass."""

    def __iter__(self) -> Iterator[Any]:
        """When a peer is lost, this drops the partial work and yields a new share."""
        self._loop.require_between_passes("`for batch in step`", self._number)
        for batch in self._loop.micro_batches():
            yield to_device(batch.data, self._device)
        self._result = self._loop.committed

    def backward(self, loss: Tensor, *, weight: float | Tensor | None = None, scaler: GradScaler | None = None) -> None:
        """Add this micro-batch to the step, whose gradient is Σ weight·grad / Σ weight.

        `loss` is the micro-batch's mean, and `weight` is what it is a mean over: by default, its samples. A weight
        of 0 skips the micro-batch, even if its loss is NaN.
        """
        self._loop.backward(loss, weight, scaler)

    def record(self, **values: float | Tensor) -> None:
        """Record this micro-batch's means. `metrics` has the whole step's, weighted as the backward was."""
        self._loop.record(values)

    def gather(self, fn: Callable[[Any], Any]) -> Any:
        """What `fn(batch)` returns for every micro-batch of the step, concatenated in their order.

        Every member calls it, outside the inner loop. `fn` runs under `no_grad`, with the random numbers that the next
        pass will have, and its writes to buffers are dropped.
        """
        self._loop.require_between_passes("step.gather", self._number)
        self._loop.passes.has_used_the_model = True
        return self._loop.gather(fn, self._device, "step.gather")

    def splice(self, gathered: Tensor, own: Tensor) -> Tensor:
        """A gathered tensor with `own` as this micro-batch's rows.

        A loss over the result is the whole step's, and `backward` then gives the step its true gradient.
        """
        return self._loop.splice(gathered, own)

    @property
    def number(self) -> int:
        """From 1 in each loop, counting over all resumes."""
        return self._number

    @property
    def epoch(self) -> int:
        """From 0: the epoch of the step's first sample."""
        return self._epoch

    @property
    def world_size(self) -> int:
        passes = self._loop.passes
        is_current = self._loop.is_in_pass and passes.step == self._number
        return self._result.world_size if self._result and not is_current else passes.working

    @property
    def ends_epoch(self) -> bool:
        """For a stream this is known only after the inner loop."""
        if self._result is None and (foreseen := self._loop.passes.ends_epoch) is not None:
            return foreseen
        return self._after_inner_loop("ends_epoch").ends_epoch

    @property
    def loss(self) -> float:
        """The latest pass's weighted mean over the whole step, unscaled. NaN if every weight was 0."""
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
