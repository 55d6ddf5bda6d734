"""Reads a whole dataset once and in order, for a round that does not train."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from msgspec import Struct

from reknit.core.sampling import Purpose, Span, derive_seed
from reknit.core.scaling import require_count
from reknit.errors import UsageError
from reknit.training.checks.same_data import Listings, listings_of, warn_if_listings_differ
from reknit.training.data.fetching import Fetcher, FetchTask, length_of_dataset
from reknit.training.data.loader import Loader, MicroBatch
from reknit.training.warn import WarnOnce


class Description(Struct, array_like=True):
    """What members compare, to find out whether they read the same micro-batches."""

    layout: list[int]
    listings: Listings


class SequentialData:
    """Its length is the number of micro-batches. Reading reseeds the global generators, so use it in `fork_rng`."""

    def __init__(
        self,
        dataset: Any,
        micro_batch_size: int | None,
        collate_fn: Callable[[list[Any]], Any] | None,
        num_workers: int,
        seed: int,
        device: torch.device,
        caller: str,
    ) -> None:
        """`seed` is the job's, and `caller` is for messages, as in "job.evaluate"."""
        require_count("micro_batch_size", micro_batch_size)
        require_count("num_workers", num_workers, least=0)
        self._dataset, self._caller, self._seed = dataset, caller, derive_seed(seed, Purpose.EVALUATION)
        self._length, self._size = length_of_dataset(dataset, caller), int(micro_batch_size or 0)
        self._loader = Loader(Fetcher(dataset, collate_fn), dataset, num_workers, device)

    def __len__(self) -> int:
        return -(-self._length // self._size)

    def micro_batches(self, positions: Iterable[int]) -> Iterator[MicroBatch]:
        """Their data is not yet on the device. A new call ends the last one's iterator."""
        rows = {at: range(self._length)[at * self._size : (at + 1) * self._size] for at in positions}
        tasks = (FetchTask(list(samples), [Span(0, samples)], self._seed) for samples in rows.values())
        for (at, samples), data in zip(rows.items(), self._loader.start(tasks, self._seed), strict=True):
            yield MicroBatch(at, len(samples), derive_seed(self._seed, Purpose.MICRO_BATCH, at), data)

    def describe(self) -> Description:
        return Description([self._length, self._size], listings_of(self._dataset))

    def require_same(self, descriptions: list[Description], warn: WarnOnce) -> None:
        """Given every member's."""
        if any(each.layout != descriptions[0].layout for each in descriptions):
            raise UsageError(f"members gave {self._caller} different datasets: give each the whole, reknit shares it")
        warn_if_listings_differ([each.listings for each in descriptions], "members", warn)

    def close(self) -> None:
        self._loader.close()
