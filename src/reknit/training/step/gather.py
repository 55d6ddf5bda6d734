"""`step.gather` and `step.splice`, for losses in which every sample of the step meets every other."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from msgspec import msgpack
from torch import Tensor

from reknit.errors import UsageError
from reknit.training.comm.group import Group
from reknit.training.context import Context
from reknit.training.reduce.buffers import Buffers
from reknit.training.rng import fork_rng, seed_all
from reknit.training.rounds import outputs
from reknit.training.step.metrics import MicroBatchResult
from reknit.training.step.passes import Passes
from reknit.training.tensors import to_device

_CALLER = "step.gather"
_CHECKED_STEPS = 2
_UNLIKE = 0.1
"""Of the rows' norm. Rounding stays far below that, even in bfloat16."""


class _Part(NamedTuple):
    position: int
    samples: int
    result: bytes


class _Layout(NamedTuple):
    gathered: Callable[[], Tensor | None]
    """A weak reference, so that the script can free the tensor."""
    rows: dict[int, range]
    """Those that each micro-batch gave."""


class Gathers:
    def __init__(self, context: Context, passes: Passes) -> None:
        self._context, self._passes = context, passes
        self._samples = 0
        self._layouts: list[_Layout] = []
        """Of each tensor or list that this step has gathered."""

    def enter_step(self) -> None:
        self._layouts = []

    def gather(self, fn: Callable[[Any], Any], device: torch.device) -> Any:
        """`fn` gets the micro-batches on `device`."""
        context, passes = self._context, self._passes
        context.state.enter_inner_loop()
        passes.keeps_samples = True
        with fork_rng(context.device), context.rounds.without_calls(f"the fn of {_CALLER}"):
            shares = context.rounds.run(passes.place, f"called {_CALLER}", partial(self._compute, fn, device))
        passes.complete_gather(context.rounds.working)
        torch.clear_autocast_cache()  # Its casts of the weights were made without a gradient.
        parts = sorted(part for share in shares for part in msgpack.decode(share, type=list[_Part]))
        if not parts:
            raise UsageError(f"step {passes.step} has no samples to gather")
        values = outputs.unpack_all((part.result for part in parts), context.device)
        results = {part.position: value for part, value in zip(parts, values, strict=True)}
        gathered = outputs.concatenate(list(results.values()), _CALLER)
        self._samples = sum(part.samples for part in parts)
        self._layouts += _layouts_of(gathered, results)
        return gathered

    def splice(self, gathered: Tensor, own: Tensor, current: MicroBatchResult) -> Tensor:
        """The step averages its micro-batches, but only this one gives these rows a gradient, so that is scaled up."""
        if not (isinstance(gathered, Tensor) and isinstance(own, Tensor) and gathered.dim() and own.dim()):
            raise UsageError("step.splice takes a tensor from step.gather, and this micro-batch's rows of it")
        rows = self._rows_in(gathered, current.position, len(own))
        if own.shape != (shape := (len(rows), *gathered.shape[1:])):
            raise UsageError(
                f"step.splice got a tensor of shape {tuple(own.shape)} for this micro-batch, whose part of the "
                f"gathered tensor has the shape {shape}. Compute both in the same way"
            )
        if self._passes.step <= _CHECKED_STEPS and not self._passes.count:
            self._warn_if_unlike(gathered[rows.start : rows.stop], own.detach())
        if own.requires_grad:
            factor, own = self._samples / current.samples, own.view_as(own)
            own.register_hook(lambda gradient: gradient * factor)  # type: ignore[no-untyped-call]
        return torch.cat([gathered[: rows.start], own, gathered[rows.stop :]])

    def _warn_if_unlike(self, gathered: Tensor, own: Tensor) -> None:
        if own.is_floating_point() and (own - gathered).float().norm() > _UNLIKE * own.float().norm():
            self._context.warn(
                "step.splice got rows that are not what step.gather computed for this micro-batch, so the gradient is "
                "not that of the whole batch's loss. Compute both with the same calls, in the same order"
            )

    def _rows_in(self, gathered: Tensor, position: int, count: int) -> range:
        """A tensor that the script has made from a gathered one is known only by its number of rows."""
        layouts = [each.rows for each in self._layouts if each.gathered() is gathered] or [
            each.rows for each in self._layouts if sum(map(len, each.rows.values())) == len(gathered)
        ]
        if not layouts:
            raise UsageError(f"step.splice got {len(gathered)} rows, but no step.gather of this step gave that many")
        fitting = {rows[position] for rows in layouts if len(rows[position]) == count}
        if len(fitting) > 1:
            raise UsageError(
                f"this step has gathered several tensors of {len(gathered)} rows, in which this micro-batch has "
                "different places. Give step.splice the very tensor that step.gather returned, and change its result"
            )
        return fitting.pop() if fitting else layouts[-1][position]

    def _compute(self, fn: Callable[[Any], Any], device: torch.device, group: Group) -> list[bytes]:
        context, models = self._context, self._context.rounds.sharded_models
        with models.sharing(group) if models else nullcontext():
            computed = list(self._each_result(group, fn, device))
        fetched = outputs.fetch([result for _, _, result in computed])
        parts = [_Part(position, samples, each) for (position, samples, _), each in zip(computed, fetched, strict=True)]
        context.rounds.publish_position(waiting=True)
        return outputs.all_gather(group, msgpack.encode(parts), _CALLER)

    def _each_result(
        self, group: Group, fn: Callable[[Any], Any], device: torch.device
    ) -> Iterator[tuple[int, int, outputs.Unfetched]]:
        """Each comes after its micro-batch's position and number of samples."""
        context, models = self._context, self._context.rounds.sharded_models
        buffers = Buffers(context.state.tracked.index())
        for batch in self._passes.share(group).micro_batches:
            group.check()
            buffers.before_micro_batch()
            seed_all(batch.seed, context.device)
            try:
                with torch.no_grad(), models.micro_batch() if models else nullcontext():
                    data = to_device(batch.data, device)
                    result = outputs.capture(fn(data), _CALLER, data)
            finally:
                buffers.rewind()
            yield batch.position, batch.samples, result
            context.rounds.publish_position()


def _layouts_of(gathered: Any, results: dict[int, Any]) -> Iterator[_Layout]:
    if isinstance(gathered, dict | tuple):
        for key in gathered if isinstance(gathered, dict) else range(len(gathered)):
            yield from _layouts_of(gathered[key], {position: each[key] for position, each in results.items()})
    elif isinstance(gathered, Tensor | list):
        rows, start = {}, 0
        for position, each in results.items():
            has_rows = isinstance(each, list) or (isinstance(each, Tensor) and each.dim())
            rows[position] = range(start, start := start + (len(each) if has_rows else 1))
        yield _Layout(weakref.ref(gathered) if isinstance(gathered, Tensor) else lambda: None, rows)
