"""Loads each step's micro-batches from a map-style dataset: shuffled, in sequence, or in the script's own order."""

import itertools
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from reknit.core.partition import Assignment, WorkSplit
from reknit.core.sampling import Cursor, Purpose, Span, cut, derive_seed, shuffled, take
from reknit.errors import UsageError
from reknit.training.data.loader import Loader, MicroBatch, Share, fork_rng, seed_all
from reknit.training.data.plan import BatchPlan, LaneCursor, Progress
from reknit.training.data.token_windows import TokenWindows

_WITHOUT_RANDOMNESS = (TensorDataset, TokenWindows, torch.Tensor, np.ndarray, list, tuple, range)
"""Indexing exactly these draws no random numbers, so the seeding for each sample can be saved."""
_PROBES = 4096
"""How many of an epoch's indices go into its fingerprint. An order may be lazy, and have billions."""


class FetchTask(NamedTuple):
    indices: list[int]
    spans: list[Span]
    """Where those indices stand in their epochs."""
    seed: int


@dataclass
class Fetcher:
    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None

    def __call__(self, task: FetchTask | None) -> Any:
        if task is None:
            return None
        dataset = self.dataset
        if self.collate_fn is None and type(dataset) is TensorDataset:
            rows = torch.tensor(task.indices)
            return [tensor[rows] for tensor in dataset.tensors]
        if type(dataset) in _WITHOUT_RANDOMNESS:
            samples = [dataset[index] for index in task.indices]
        else:
            samples = []
            places = ((epoch, position) for epoch, positions in task.spans for position in positions)
            for index, place in zip(task.indices, places, strict=True):
                seed_all(derive_seed(task.seed, Purpose.SAMPLE, *place))
                samples.append(dataset[index])
        if self.collate_fn is None:
            return default_collate(samples)
        seed_all(_seed_at(task.seed, Purpose.COLLATE, task.spans))
        return self.collate_fn(samples)


def length_of_dataset(dataset: Any, caller: str) -> int:
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        advice = "Stream with reknit.Shards(items, read)" if caller == "job.steps" else "Put its samples in a list"
        raise UsageError(
            f"{caller} needs a dataset with __len__ and __getitem__, not this {type(dataset).__name__}: "
            f"it could not be shared out or resumed. {advice}; in place of a DataLoader, pass its dataset"
        )
    if not (length := len(dataset)):
        raise UsageError(f"the dataset given to {caller} is empty")
    return length


class _EpochOrder(NamedTuple):
    indices: Any
    fingerprint: int


class MapStyleData:
    def __init__(self, dataset: Any, plan: BatchPlan, seed: int, device: torch.device) -> None:
        self._length = length_of_dataset(dataset, "job.steps")
        self._plan, self._seed = plan, seed
        self._loader = Loader(Fetcher(dataset, plan.collate_fn), plan.num_workers, device)
        self._custom_order = _cache_orders(plan.order, seed, device) if plan.order else None
        self._results: Iterator[Any] = iter(())
        self._next_up: object = None
        """The step, cursor and group for which `_results` has prefetched the next share."""

    def describe(self) -> dict[str, object]:
        order = "custom" if self._plan.order else "shuffled" if self._plan.shuffle else "sequential"
        return {"dataset_length": self._length, "data_order": order}

    def steps_in(self, epochs: int) -> int | None:
        if (batch := self._plan.global_batch_size) is None:
            return None
        spare = 0 if self._plan.drop_last else batch - 1
        if self._plan.order is None:
            return epochs * ((self._length + spare) // batch)
        return sum((self._length_of(epoch) + spare) // batch for epoch in range(epochs))

    def ends_epoch(self, progress: Progress, world_size: int) -> bool | None:
        return self._take(progress.cursor, world_size)[1].epoch > progress.cursor.epoch

    def share(self, progress: Progress, split: WorkSplit, rank: int) -> Share:
        size, step = len(split.members), progress.step
        if self._next_up != (step, progress.cursor, split):
            self._results = self._loader.start(self._tasks(step, progress.cursor, split, rank))
        self._next_up = None
        spans, after = self._take(progress.cursor, size)
        assignment, own = self._cut(spans, split, rank)

        def micro_batches() -> Iterator[MicroBatch]:
            for position, piece in own.items():
                seed = _seed_at(self._seed, Purpose.MICRO_BATCH, piece)
                yield MicroBatch(position, _count(piece), seed, next(self._results))
            if not own:
                next(self._results)
            self._next_up = (step + 1, after, split)

        return Share(assignment, _count(spans), list(own), micro_batches(), {}, self._fingerprints(spans))

    def advance(self, progress: Progress, world_size: int, lanes: dict[int, LaneCursor]) -> None:
        spans, progress.cursor = self._take(progress.cursor, world_size)
        progress.orders = self._fingerprints(spans)

    def close(self) -> None:
        self._results = iter(())
        self._loader.close()

    def _tasks(self, step: int, cursor: Cursor, split: WorkSplit, rank: int) -> Iterator[FetchTask | None]:
        """This member's micro-batches from here on, if the world stays as it is. None stands for an empty share."""
        for done in itertools.count(step):
            if self._plan.is_complete(done, cursor.epoch):
                return
            spans, cursor = self._take(cursor, len(split.members))
            own = self._cut(spans, split, rank)[1]
            yield from (FetchTask(self._indices(piece), piece, self._seed) for piece in own.values())
            if not own:
                yield None

    def _take(self, cursor: Cursor, world_size: int) -> tuple[list[Span], Cursor]:
        plan, batch = self._plan, self._plan.batch_size(world_size)
        if plan.drop_last and not plan.wraps and (length := self._length_of(cursor.epoch)) < batch:
            raise UsageError(f"drop_last=True leaves no step: an epoch has {length} samples and a step takes {batch}")
        return take(cursor, batch, self._length_of, wrap=plan.wraps, drop_last=plan.drop_last)

    def _cut(self, spans: list[Span], split: WorkSplit, rank: int) -> tuple[Assignment, dict[int, list[Span]]]:
        """A step's assignment, and this member's micro-batches by their position."""
        micro = self._plan.micro_batch_size
        assignment = split.assign(-(-_count(spans) // micro))
        return assignment, {at: cut(spans, at * micro, (at + 1) * micro) for at in assignment[rank]}

    def _indices(self, spans: list[Span]) -> list[int]:
        indices: list[int] = []
        for epoch, positions in spans:
            if self._custom_order:
                indices += map(operator.index, self._custom_order(epoch).indices[positions.start : positions.stop])
            else:
                indices += shuffled(self._seed, epoch, self._length, positions) if self._plan.shuffle else positions
        return indices

    def _length_of(self, epoch: int) -> int:
        return len(self._custom_order(epoch).indices) if self._custom_order else self._length

    def _fingerprints(self, spans: list[Span]) -> dict[int, int]:
        return {epoch: self._custom_order(epoch).fingerprint for epoch, _ in spans} if self._custom_order else {}


def _count(spans: list[Span]) -> int:
    return sum(len(span.positions) for span in spans)


def _seed_at(seed: int, purpose: Purpose, spans: list[Span]) -> int:
    return derive_seed(seed, purpose, spans[0].epoch, spans[0].positions.start)


def _cache_orders(
    order: Callable[[int], Iterable[int]], seed: int, device: torch.device
) -> Callable[[int], _EpochOrder]:
    @lru_cache(maxsize=3)
    def order_of(epoch: int) -> _EpochOrder:
        with fork_rng(device):
            seed_all(derive_seed(seed, Purpose.ORDER, epoch), device)
            indices = _own_copy(order(epoch))
        if not (length := len(indices)):
            raise UsageError(f"order({epoch}) returned no indices")
        probes = (indices[position] for position in range(0, length, -(-length // _PROBES)))
        try:
            return _EpochOrder(indices, zlib.crc32(str([length, *map(operator.index, probes)]).encode()))
        except TypeError:
            raise UsageError(
                f"order({epoch}) must return integers, but the first is a {type(indices[0]).__name__}. "
                "Flatten a batch sampler with itertools.chain.from_iterable"
            ) from None

    return order_of


def require_same_orders(first: dict[int, int], second: dict[int, int]) -> None:
    for epoch in first.keys() & second.keys():
        if first[epoch] != second[epoch]:
            raise UsageError(
                f"order({epoch}) has given two different orders, so samples would be repeated and skipped. It must "
                "depend on the epoch alone: shuffle a fresh list, with the global generators or one seeded by the epoch"
            )


def _own_copy(indices: Any) -> Any:
    """A script may shuffle the same list again for the next epoch, while this one is still in use."""
    if isinstance(indices, torch.Tensor):
        return indices.cpu().numpy().copy()
    if isinstance(indices, np.ndarray):
        return indices.copy() if indices.flags.writeable else indices
    is_lazy = isinstance(indices, Sequence) and not isinstance(indices, list)
    return indices if is_lazy else list(indices)  # A sampler draws its random numbers only now.
