"""What Lightning takes for the training loader, and the batches that each rank would get from it under DDP."""

import itertools
import math
import os
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from reknit.frameworks import data
from reknit.lightning import internals
from reknit.training.api import Dealing


class Placeholders:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset = loader.dataset
        self.batch_size = loader.batch_size
        self.collate_fn = loader.collate_fn
        self.sampler = loader.sampler
        self.batch_sampler = loader.batch_sampler
        self.drop_last = loader.drop_last
        self.num_workers = loader.num_workers

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(internals.PLACEHOLDER)


class _CountedPlaceholders(Placeholders):
    def __init__(self, loader: DataLoader[Any], batches: int) -> None:
        super().__init__(loader)
        self._loader = loader
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        """For a hook that reads `trainer.train_dataloader`. Lightning makes this iterator, but never advances it."""
        yield from self._loader

    def __len__(self) -> int:
        return self._batches


class TrainingLoader:
    def __init__(self, loader: DataLoader[Any], trainer: Any, ranks: int) -> None:
        self.loader = loader
        self._trainer = trainer
        self._ranks = ranks
        self._dealing = None
        if type(loader.batch_sampler) is BatchSampler and not data.is_stream(loader):
            is_distributed = isinstance(loader.batch_sampler.sampler, DistributedSampler)
            is_shuffled = not (is_distributed or trainer.overfit_batches)
            if is_distributed or internals.adds_distributed_sampler(trainer):
                self._dealing = Dealing(ranks, int(os.environ.get("PL_GLOBAL_SEED", "0")) if is_shuffled else None, 0)

    def placeholders(self) -> Placeholders:
        if not data.has_length(self.loader):
            return Placeholders(self.loader)
        if self._dealing is None:
            return _CountedPlaceholders(self.loader, self._count_in_turn())
        batching: Any = self.loader.batch_sampler
        own = range(math.ceil(self._dealing.count_samples(batching.sampler) / self._ranks))
        return _CountedPlaceholders(self.loader, len(BatchSampler(own, batching.batch_size, batching.drop_last)))

    def dealing(self) -> Dealing | None:
        """Call this once Lightning has applied `limit_train_batches`."""
        return self._dealing and self._dealing._replace(max_batches=self._trainer.num_training_batches * self._ranks)

    def batches_in_turn(self) -> int | None:
        """How many a rank has in an epoch if the loader's own batches are handed out in turn."""
        if not data.has_length(self.loader):
            return None
        batches, limit = self._count_in_turn(), self._trainer.limit_train_batches
        return min(batches, limit) if isinstance(limit, int) else int(batches * limit)

    def _count_in_turn(self) -> int:
        length = len(self.loader)
        batching: Any = self.loader.batch_sampler
        sampler: Any = getattr(batching, "sampler", None)
        if isinstance(sampler, DistributedSampler) and type(batching) is BatchSampler:
            whole: Any = sampler.dataset
            length = len(BatchSampler(range(len(whole)), batching.batch_size, batching.drop_last))
        elif isinstance(sampler, DistributedSampler):
            length *= sampler.num_replicas
        return data.batches_of_a_rank(self.loader, length, self._ranks)
