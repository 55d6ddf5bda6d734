"""The batches that the ranks of DDP get from a `DistributedSampler`, in the order in which a step takes them.

A *round* has one batch of each rank. Each rank takes every n-th sample of the order, so a round covers one stretch of
that order, whatever the batch size. The sampler's padding is left out.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler


class Dealing(NamedTuple):
    ranks: int
    seed: int | None
    """That of the `DistributedSampler` which shuffles the sampler's order. None leaves the order as it is."""
    max_batches: int
    """An epoch ends after this many."""

    def count_samples(self, sampler: Any) -> int:
        if isinstance(sampler, DistributedSampler):
            length = len(sampler.dataset)  # type: ignore[arg-type]
            return length - length % self.ranks * sampler.drop_last
        is_replaced = self.seed is not None and isinstance(sampler, RandomSampler | SequentialSampler)
        return len(sampler.data_source if is_replaced else sampler)

    def order(self, sampler: Any, epoch: int) -> list[Any]:
        count = self.count_samples(sampler)
        if self.seed is None:
            return list(sampler)[:count]
        keys: Any = range(count) if isinstance(sampler, RandomSampler | SequentialSampler) else list(sampler)
        shuffle = DistributedSampler[int](keys, num_replicas=1, rank=0, seed=self.seed)
        shuffle.set_epoch(epoch)
        return [keys[at] for at in shuffle]


class DealtEdges(Sequence[int]):
    """How many samples come before each batch, and lastly how many there are."""

    def __init__(self, samples: int, batch_size: int, ranks: int) -> None:
        self._samples = samples
        self._ranks = ranks
        self._round = batch_size * ranks
        self._first = 0

    def begin_at(self, sample: int) -> int:
        """The round that has this sample loses those before it. Returns the position of its first batch."""
        if sample % self._round:
            self._first = sample
        return sample // self._round * self._ranks

    def places(self, position: int) -> range:
        """Where a batch's samples stand in the order."""
        number, rank = divmod(position, self._ranks)
        return self._stretch(number)[rank :: self._ranks]

    def __len__(self) -> int:
        last = (self._samples - 1) // self._round
        return last * self._ranks + min(len(self._stretch(last)), self._ranks) + 1

    def __getitem__(self, position: Any) -> Any:
        number, rank = divmod(range(len(self))[position], self._ranks)
        stretch = self._stretch(number)
        each, rest = divmod(len(stretch), self._ranks)
        return min(stretch.start + rank * each + min(rank, rest), self._samples)

    def _stretch(self, number: int) -> range:
        start = self._first if self._first // self._round == number else number * self._round
        return range(start, min((number + 1) * self._round, self._samples))
