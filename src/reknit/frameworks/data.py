"""Turns a framework's training `DataLoader` into what reknit's loop reads."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from reknit.training.api import BatchPlan, Processes, Shards


def is_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), IterableDataset)


def find_obstacles(loader: Any) -> dict[str, bool]:
    """For `Framework.refuse`."""
    if not isinstance(loader, DataLoader):
        return {f"a {type(loader).__name__} in place of a DataLoader": True}
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", ())
    return {
        "an iterable dataset other than a datasets.IterableDataset": is_stream(loader)
        and not isinstance(loader.dataset, kind),
        "a stream whose DataLoader has batch_size=None": is_stream(loader) and loader.batch_size is None,
    }


def plan_for(loader: DataLoader[Any], **settings: Any) -> tuple[Any, BatchPlan]:
    if not is_stream(loader):
        return loader, BatchPlan(has_loader=True, **settings)
    dataset: Any = loader.dataset
    count = 1 if _is_cut(dataset) else dataset.num_shards
    processes = Processes.of(loader)._replace(worker_init_fn=partial(_set_up_process, loader.worker_init_fn))
    return Shards(range(count), _Reader(dataset, count), with_epoch=True), BatchPlan(
        has_loader=False,
        micro_batch_size=loader.batch_size,
        collate_fn=loader.collate_fn,
        processes=processes,
        drop_last=loader.drop_last,
        shuffle=False,
        **settings,
    )


@dataclass
class _Reader:
    dataset: Any
    shard_count: int

    def __call__(self, shard: int, epoch: int) -> Any:
        # `skip` makes a copy, so that lanes in different epochs do not set each other's.
        part = self.dataset.shard(self.shard_count, shard) if self.shard_count > 1 else self.dataset.skip(0)
        part.set_epoch(epoch)
        return part


def _set_up_process(scripts_own: Callable[[int], None] | None, number: int) -> None:
    """The script's function looks for its own dataset in the worker's info, and not for reknit's shards."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.read.dataset)
    if scripts_own is not None:
        scripts_own(number)


def _is_cut(dataset: Any) -> bool:
    """Whether `skip` or `take` has cut it. If each shard did a part of that, held-out rows would be trained on."""
    pending = [dataset._ex_iterable]
    for part in pending:
        pending += [*getattr(part, "ex_iterables", ()), *filter(None, [getattr(part, "ex_iterable", None)])]
    return any(type(part).__name__ in ("SkipExamplesIterable", "TakeExamplesIterable") for part in pending)
