"""Reads and collates one micro-batch of a map-style dataset as a `DataLoader` would, with reknit's seeds."""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, StackDataset, Subset, TensorDataset, default_collate

from reknit.core.sampling import Purpose, Span, derive_seed
from reknit.errors import UsageError
from reknit.training.data.epochs import Epochs
from reknit.training.data.generators import OwnGenerators
from reknit.training.data.parts import inner_datasets
from reknit.training.data.same_data import Readings, read_twice
from reknit.training.data.token_windows import TokenWindows
from reknit.wording import Message

STEPS = Message("steps", "{steps}")
"""The call that starts training, in the script's words."""
_WITHOUT_RANDOMNESS = (TensorDataset, TokenWindows, torch.Tensor, np.ndarray, list, tuple, range)
"""Indexing exactly these draws no random numbers, so the seeding for each sample can be saved."""


class FetchTask(NamedTuple):
    indices: list[int]
    spans: list[Span]
    """Where those indices stand in their epochs."""
    seed: int
    may_batch: bool = True


class ProbeTask(NamedTuple):
    """Asks one process to read these samples twice. Two would each start from a copy of the dataset's generator."""

    indices: range


@dataclass
class Fetcher:
    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None
    epochs: Epochs | None = None

    def __post_init__(self) -> None:
        self._of_dataset = OwnGenerators(self.dataset)
        self._of_collate_fn = OwnGenerators(self.collate_fn)

    def note_change(self) -> None:
        """The script has changed the dataset or the collate function."""
        self._of_dataset.forget()
        self._of_collate_fn.forget()

    def __call__(self, task: FetchTask | ProbeTask | None) -> Any:
        if task is None:  # A member with no micro-batch in a step.
            return None
        if isinstance(task, ProbeTask):
            return self._probe(task.indices)
        if self.collate_fn is None and type(self.dataset) is TensorDataset:
            rows = torch.tensor(task.indices)
            return [tensor[rows] for tensor in self.dataset.tensors]
        samples = self._read(task)
        if self.collate_fn is None:
            return default_collate(samples)
        with self._of_collate_fn.seeding(task.spans[0].epoch) as seed:
            seed(seed_at(task.seed, Purpose.COLLATE, task.spans))
            return self.collate_fn(samples)

    def _read(self, task: FetchTask) -> Any:
        dataset = self.dataset
        if self.epochs is not None and self.epochs.is_automatic:
            if task.spans[0].epoch != task.spans[-1].epoch:
                return self._read_by_epoch(task)
            self.epochs.set(task.spans[0].epoch)
        if type(dataset) in _WITHOUT_RANDOMNESS:
            return [dataset[index] for index in task.indices]
        with self._of_dataset.seeding(task.spans[0].epoch) as seed:
            if _reads_batches(dataset) and (task.may_batch or not hasattr(dataset, "__getitem__")):
                seed(seed_at(task.seed, Purpose.SAMPLE, task.spans))
                return dataset.__getitems__(task.indices)
            samples = []
            places = ((epoch, position) for epoch, positions in task.spans for position in positions)
            for index, place in zip(task.indices, places, strict=True):
                seed(derive_seed(task.seed, Purpose.SAMPLE, *place))
                samples.append(dataset[index])
            return samples

    def _read_by_epoch(self, task: FetchTask) -> list[Any]:
        samples = []
        indices = iter(task.indices)
        for _, of_epoch in itertools.groupby(task.spans, key=lambda span: span.epoch):
            spans = list(of_epoch)
            own = [next(indices) for span in spans for _ in span.positions]
            part = self._read(task._replace(indices=own, spans=spans))
            if not isinstance(part, list):
                raise UsageError(
                    f"a micro-batch has samples of two epochs, and the {type(part).__name__}s that __getitems__ "
                    "returns for each cannot be joined. Return a list, or give job.steps epochs=N"
                )
            samples += part
        return samples

    def _probe(self, indices: range) -> Readings:
        def read() -> list[Any]:
            tasks = (FetchTask([index], [Span(0, range(index, index + 1))], 0) for index in indices)
            return [part[0] if isinstance(part, list) else part for part in map(self._read, tasks)]

        return read_twice(read, self.dataset)


def seed_at(seed: int, purpose: Purpose, spans: list[Span]) -> int:
    return derive_seed(seed, purpose, spans[0].epoch, spans[0].positions.start)


def _reads_batches(dataset: Any) -> bool:
    """torch's wrappers always have `__getitems__`, though it may only loop. Then each sample keeps its own seed."""
    # A wrapper's `__getattr__` would give that of the dataset inside, which skips the wrapper's `__getitem__`.
    method = inspect.getattr_static(dataset, "__getitems__", None)
    if method in (Subset.__getitems__, StackDataset.__getitems__):
        return any(map(_reads_batches, inner_datasets(dataset)))
    return bool(method)


def length_of_dataset(dataset: Any, caller: str | Message = STEPS) -> int:
    is_indexed = hasattr(dataset, "__getitem__") or _reads_batches(dataset)
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and is_indexed):
        is_training = caller == STEPS
        raise UsageError(
            Message(
                "unindexed-training-data" if is_training else "unindexed-data",
                "{caller} needs a dataset with __len__ and __getitem__, or a DataLoader over one, not this "
                "{kind}: it could not be shared out or resumed",
                "Stream with reknit.Shards(items, read)" if is_training else "Put its samples in a list",
                caller=caller,
                kind=type(dataset).__name__,
            )
        )
    if not (length := len(dataset)):
        raise UsageError(Message("empty-data", "the dataset given to {caller} is empty", caller=caller))
    return length
