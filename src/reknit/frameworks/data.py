"""Turns a framework's training `DataLoader` into what reknit's loop reads."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Sized
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from reknit.errors import UsageError
from reknit.training.api import NO_SPLIT, BatchPlan, Processes, RankStreams, Shards


class Reading(NamedTuple):
    """How the framework reads a stream under DDP. The names are Accelerate's."""

    sets_epoch: bool
    dispatch_batches: bool = True
    """One rank reads it, and hands its batches out in turn."""
    split_batches: bool = False
    """The loader's batch is that of all ranks together."""


def is_stream(loader: Any) -> bool:
    return isinstance(getattr(loader, "dataset", None), IterableDataset)


def has_length(loader: DataLoader[Any]) -> bool:
    return not is_stream(loader) or isinstance(loader.dataset, Sized)


def batch_size_of(loader: DataLoader[Any]) -> int | None:
    return getattr(loader.batch_sampler, "batch_size", None)


def batches_of_a_rank(loader: DataLoader[Any], batches: int, ranks: int) -> int:
    """If these are handed out in turn. `drop_last` also drops the batches that not every rank would get."""
    drops = getattr(loader.batch_sampler, "drop_last", loader.drop_last)
    return max(batches // ranks, min(batches, 1)) if drops else -(-batches // ranks)


def find_obstacles(loader: Any, ranks: int) -> dict[str, bool]:
    """For `Framework.refuse`."""
    if not isinstance(loader, DataLoader):
        return {f"a {type(loader).__name__} in place of a DataLoader": True}
    require_unsplit(loader.dataset)
    parts = _parts_by_node(loader.dataset)
    return {
        "a stream whose DataLoader has batch_size=None": is_stream(loader) and loader.batch_size is None,
        f"split_dataset_by_node into {parts} parts, in a world of {ranks}": parts not in (1, ranks),
    }


def require_unsplit(owner: Any) -> None:
    """For a dataset or a sampler. Workers that differ would show a split too, but the job may have only one."""
    numbers = {name.lstrip("_"): each for name, each in getattr(owner, "__dict__", {}).items() if type(each) is int}
    for name in ("world_size", "num_replicas") if "rank" in numbers or "global_rank" in numbers else ():
        if numbers.get(name, 1) > 1:
            raise UsageError(f"the {type(owner).__name__} has a rank and {name}={numbers[name]}. {NO_SPLIT}")


def made_whole(loader: Any) -> Any:
    """For an evaluation that every worker runs in full, although the script has split it by rank."""
    if not isinstance(loader, DataLoader):
        return loader
    sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if type(sampler).__iter__ is DistributedSampler.__iter__:
        length = len(sampler.dataset)
        vars(sampler).update(num_replicas=1, rank=0, num_samples=length, total_size=length)
    for each in (loader.dataset, sampler, loader.batch_sampler):
        require_unsplit(each)
    if _parts_by_node(loader.dataset) > 1:
        loader = copy.copy(loader)
        whole: Any = copy.copy(loader.dataset)
        whole._distributed = None
        vars(loader)["dataset"] = whole
    return loader


def plan_for(loader: DataLoader[Any], ranks: int, reading: Reading, **settings: Any) -> tuple[Any, BatchPlan]:
    if not is_stream(loader):
        return loader, BatchPlan(has_loader=True, **settings)
    dataset: Any = loader.dataset
    size = loader.batch_size or 1
    is_for_each = not (reading.dispatch_batches or reading.split_batches)
    is_split = _parts_by_node(dataset) > 1 or (is_for_each and _is_of_datasets(dataset) and dataset.num_shards >= ranks)
    streams = RankStreams(
        loader=loader,
        ranks=ranks,
        count=ranks if is_split else 1,
        open=partial(_open, dataset, ranks if is_split else 1, reading.sets_epoch),
        read_size=size * ranks if is_for_each and not is_split else size,
        as_shards=_as_shards(dataset) if _is_of_datasets(dataset) else None,
    )
    return streams, BatchPlan(
        has_loader=False,
        micro_batch_size=size // ranks if reading.split_batches and not is_split else size,
        collate_fn=loader.collate_fn,
        processes=Processes.of(loader)._replace(worker_init_fn=partial(_set_up_process, loader.worker_init_fn)),
        drop_last=loader.drop_last,
        shuffle=False,
        **settings,
    )


def _is_of_datasets(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def _parts_by_node(dataset: Any) -> int:
    """`split_dataset_by_node` only makes a note in a stream, which is acted on when that is read."""
    return int(dataset._distributed.world_size) if _is_of_datasets(dataset) and dataset._distributed else 1


def _open(dataset: Any, count: int, sets_epoch: bool, number: int, epoch: int) -> Any:
    if _is_of_datasets(dataset) and dataset._distributed:
        dataset = copy.deepcopy(dataset)  # Its parts note where they are, so two readers cannot share them.
        dataset._distributed = dataclasses.replace(dataset._distributed, rank=number)
    elif count > 1:
        dataset = copy.deepcopy(dataset).shard(count, number)
    if sets_epoch and hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    return dataset


# A job that began with checkpoint format 2 goes on reading each shard for itself.


def _as_shards(dataset: Any) -> Shards:
    count = 1 if _is_cut(dataset) else dataset.num_shards
    return Shards(range(count), _Reader(dataset, count), with_epoch=True)


@dataclasses.dataclass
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
