"""`step.gather` and `step.splice`, for losses in which every sample of the step meets every other."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from msgspec import msgpack
from torch import Tensor

from reknit.errors import UsageError
from reknit.training.comm.group import Group
from reknit.training.rng import fork_rng, seed_all
from reknit.training.rounds import outputs
from reknit.training.rounds.placement import Placement
from reknit.training.rounds.rounds import Rounds
from reknit.training.step.metrics import MicroBatchResult
from reknit.training.step.passes import Passes
from reknit.training.tensors import to_device
from reknit.training.warn import WarnOnce

_CHECKED_STEPS = 2
_UNLIKE = 0.1
"""A share of the rows' norm. Rounding stays far below it, even in bfloat16."""


class _Part(NamedTuple):
    position: int
    samples: int
    result: bytes


class _Layout(NamedTuple):
    gathered: Callable[[], Tensor | None]
    """A weak reference, so that the script can free the tensor."""
    rows: dict[int, range]
    """The rows that each micro-batch gave."""


class Gathers:
    def __init__(
        self, rounds: Rounds, passes: Passes, placement: Placement, device: torch.device, warn: WarnOnce
    ) -> None:
        """Make one for each step."""
        self._rounds = rounds
        self._passes = passes
        self._placement = placement
        self._device = device
        self._warn = warn
        self._samples = 0
        self._layouts: list[_Layout] = []
        """One for each tensor or list that this step has gathered."""
        self._spliced: MicroBatchResult | None = None

    def gather(self, fn: Callable[[Any], Any], device: torch.device, call: str) -> Any:
        """`fn` gets the micro-batches on `device`."""
        passes = self._passes
        buffers = passes.enter_inner_loop()
        passes.keeps_samples = True

        def compute(group: Group) -> bytes:
            batches = []
            results = []
            with self._placement.sharing(group):
                for batch in passes.share(group).micro_batches:
                    group.check()
                    buffers.before_micro_batch()
                    seed_all(batch.seed, self._device)
                    try:
                        with torch.no_grad(), self._placement.micro_batch():
                            data = to_device(batch.data, device)
                            results.append(outputs.capture(fn(data), call, data))
                    finally:
                        buffers.rewind()
                    batches.append((batch.position, batch.samples))
                    group.note_progress()
            return msgpack.encode(
                [_Part(*batch, each) for batch, each in zip(batches, outputs.fetch(results), strict=True)]
            )

        with fork_rng(self._device):
            shares = self._rounds.map(call, compute, passes.place)
        passes.complete_gather(self._rounds.working)
        torch.clear_autocast_cache()  # Its casts of the weights were made without a gradient.
        parts = sorted(part for share in shares for part in msgpack.decode(share, type=list[_Part]))
        if not parts:
            raise UsageError(f"step {passes.step} has no samples to gather")
        values = outputs.unpack_all((part.result for part in parts), self._device)
        results = {part.position: value for part, value in zip(parts, values, strict=True)}
        gathered = outputs.concatenate(list(results.values()), call)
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
        self._spliced = current
        if own.requires_grad:
            factor = self._samples / current.samples
            own = own.view_as(own)
            own.register_hook(lambda gradient: gradient * factor)  # type: ignore[no-untyped-call]
        return torch.cat([gathered[: rows.start], own, gathered[rows.stop :]])

    def require_no_weight(self, current: MicroBatchResult, weight: float) -> None:
        if current is self._spliced and weight != current.samples:
            raise UsageError("after step.splice the loss is that of the whole step, so step.backward takes no weight")

    def _warn_if_unlike(self, gathered: Tensor, own: Tensor) -> None:
        if own.is_floating_point() and (own - gathered).float().norm() > _UNLIKE * own.float().norm():
            self._warn(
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


def _layouts_of(gathered: Any, results: dict[int, Any]) -> Iterator[_Layout]:
    if isinstance(gathered, dict | tuple):
        for key in gathered if isinstance(gathered, dict) else range(len(gathered)):
            yield from _layouts_of(gathered[key], {position: each[key] for position, each in results.items()})
    elif isinstance(gathered, Tensor | list):
        rows = {}
        start = 0
        for position, each in results.items():
            has_rows = isinstance(each, list) or (isinstance(each, Tensor) and each.dim())
            rows[position] = range(start, start := start + (len(each) if has_rows else 1))
        yield _Layout(weakref.ref(gathered) if isinstance(gathered, Tensor) else lambda: None, rows)
