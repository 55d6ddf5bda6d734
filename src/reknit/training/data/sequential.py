"""Reads a whole dataset or `DataLoader` once and in order, for a round that does not train."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from msgspec import Struct
from torch.utils.data import DataLoader

from reknit.core.sampling import Purpose, derive_seed
from reknit.core.scaling import require_count
from reknit.errors import UsageError
from reknit.training.data.fetching import Fetcher, length_of_dataset
from reknit.training.data.from_loader import refuse_beside_a_loader, take_apart
from reknit.training.data.loader import Loader
from reknit.training.data.plan import Processes
from reknit.training.data.same_data import Listings, listings_of, warn_if_listings_differ
from reknit.training.data.sampler_order import Batches, SamplerOrder
from reknit.training.data.source import MicroBatch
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
        seed: int,
        device: torch.device,
        caller: str,
        micro_batch_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
    ) -> None:
        """`seed` is the job's, and `caller` is for messages, as in "job.evaluate"."""
        self.caller = caller
        self._seed = derive_seed(seed, Purpose.EVALUATION)
        if isinstance(dataset, DataLoader):
            has_size = micro_batch_size is not None
            has_collate_fn = collate_fn is not None
            refuse_beside_a_loader(
                caller, micro_batch_size=has_size, collate_fn=has_collate_fn, num_workers=bool(num_workers)
            )
            fetcher, processes = take_apart(dataset, caller)
            self._batches = SamplerOrder(dataset, self._seed, device).as_it_stands()
        else:
            length = length_of_dataset(dataset, caller)
            if micro_batch_size is None:
                raise UsageError(f"{caller} needs micro_batch_size, the samples in one forward pass, or a DataLoader")
            require_count("micro_batch_size", micro_batch_size)
            require_count("num_workers", num_workers, least=0)
            fetcher = Fetcher(dataset, collate_fn)
            processes = Processes(num_workers)
            self._batches = Batches.in_order(length, micro_batch_size)
        self._dataset = fetcher.dataset
        self._loader = Loader(fetcher, fetcher.dataset, processes, device)

    def __len__(self) -> int:
        return len(self._batches)

    def micro_batches(self, positions: Iterable[int]) -> Iterator[MicroBatch]:
        """Their data is not yet on the device. A new call ends the last one's iterator."""
        positions = list(positions)
        edges = self._batches.edges
        tasks = (self._batches.task(0, at, self._seed) for at in positions)
        for at, data in zip(positions, self._loader.start(tasks, self._seed), strict=True):
            yield MicroBatch(at, edges[at + 1] - edges[at], derive_seed(self._seed, Purpose.MICRO_BATCH, at), data)

    def describe(self) -> Description:
        return Description(self._batches.describe(), listings_of(self._dataset))

    def require_same(self, descriptions: list[Description], warn: WarnOnce) -> None:
        """`descriptions` are those of the members, which are not all equal."""
        if any(each.layout != descriptions[0].layout for each in descriptions):
            raise UsageError(
                f"members gave {self.caller} different datasets: give each the whole, in the same order and the same "
                "batches, and reknit shares it"
            )
        warn_if_listings_differ([each.listings for each in descriptions], "members", warn)

    def close(self) -> None:
        self._loader.close()
