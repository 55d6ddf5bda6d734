"""A step's samples as micro-batches: in their plain order, or as `core.rebatching` arranges them."""

import itertools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reknit.core.rebatching import rebatch
from reknit.core.sampling import Span, cut
from reknit.errors import UsageError
from reknit.training.data.fetching import FetchTask
from reknit.training.data.orders import EpochOrder


class Cut:
    """Each micro-batch has the next `size` of the step's positions."""

    costs: Sequence[float] = ()
    """Those of the micro-batches, if they are not all taken to be equal."""
    lengths_checksum = 0

    def __init__(self, order: EpochOrder, spans: list[Span], size: int, may_batch: bool) -> None:
        self._order = order
        self._spans = spans
        self._size = size
        self._may_batch = may_batch

    def __len__(self) -> int:
        return -(-count_in(self._spans) // self._size)

    def rows(self, position: int) -> list[Span]:
        """Where a micro-batch's samples stand in their epochs."""
        return self._order.samples(self._piece(position))

    def task(self, position: int) -> FetchTask:
        return self._order.task(self._piece(position), self._may_batch)

    def _piece(self, position: int) -> list[Span]:
        return cut(self._spans, position * self._size, (position + 1) * self._size)


class Rebatched(Cut):
    """Each sample keeps its place in the epoch, and so its seed."""

    def __init__(self, plain: Cut, lengths: NDArray[np.float64] | None, paces: tuple[float, ...]) -> None:
        tasks = list(map(plain.task, range(len(plain))))
        self._first = tasks[0]
        self._indices = [index for task in tasks for index in task.indices]
        self._places = [(epoch, at) for task in tasks for epoch, positions in task.spans for at in positions]
        own = np.ones(len(self._indices)) if lengths is None else _look_up(lengths, self._indices)
        self._pieces = rebatch(tuple(own.tolist()), tuple(len(task.indices) for task in tasks), paces)
        self.costs = [piece.cost for piece in self._pieces]
        self.lengths_checksum = zlib.crc32(own.data)

    def __len__(self) -> int:
        return len(self._pieces)

    def rows(self, position: int) -> list[Span]:
        places = (self._places[each] for each in self._pieces[position].samples)
        runs = itertools.groupby(enumerate(places), key=lambda each: (each[1][0], each[1][1] - each[0]))
        neighbours = ((epoch, [at for _, (_, at) in run]) for (epoch, _), run in runs)
        return [Span(epoch, range(run[0], run[-1] + 1)) for epoch, run in neighbours]

    def task(self, position: int) -> FetchTask:
        indices = [self._indices[each] for each in self._pieces[position].samples]
        return self._first._replace(indices=indices, spans=self.rows(position))


def count_in(spans: list[Span]) -> int:
    return sum(len(span.positions) for span in spans)


def read_lengths(lengths: Any, samples: int) -> NDArray[np.float64]:
    """A copy, in which a length of 0 has become a small positive one."""
    try:
        numbers = np.array(lengths.tolist() if hasattr(lengths, "tolist") else list(lengths), dtype=np.float64)
    except (TypeError, ValueError):
        numbers = np.empty(())
    if numbers.ndim != 1 or isinstance(lengths, str | dict | set):
        raise UsageError("lengths must have a number for each sample, as in lengths=[len(row) for row in dataset]")
    if len(numbers) != samples:
        raise UsageError(f"lengths has {len(numbers)} numbers, but the dataset has {samples} samples")
    if (wrong := np.flatnonzero(~np.isfinite(numbers) | (numbers < 0))).size:
        raise UsageError(f"lengths must be finite and not negative, but lengths[{wrong[0]}] is {numbers[wrong[0]]}")
    return numbers.clip(min=float(numbers[numbers > 0].min(initial=1.0)))


def _look_up(lengths: NDArray[np.float64], indices: list[Any]) -> NDArray[np.float64]:
    try:
        return np.array([float(lengths[index]) for index in indices])
    except (IndexError, TypeError):
        raise UsageError(
            f"lengths has the numbers of samples 0 to {len(lengths) - 1}, but a step has others. The dataset must not "
            "grow, and its sampler must give plain indices. Otherwise pass rebatch=True without lengths"
        ) from None
