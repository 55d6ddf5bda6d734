"""Checks that an index means the same sample on every worker and after a resume, and that a stream repeats itself.

A dataset may have random numbers of its own, which reknit cannot seed. So each sample is read twice, and only the
fields that came out the same both times count as evidence.
"""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from reknit.errors import UsageError
from reknit.training.data.changes import find_parts
from reknit.training.state.checksums import checksum, checksums
from reknit.training.warn import WarnOnce, some_of

Fields = dict[str, list[int]]
"""For each field of the samples, its checksum in each of them."""
Listings = dict[str, int]
"""A checksum of each list that has an entry for every sample, such as file names or a `Subset`'s indices."""

_LISTED = 16
_REMEDY = (
    "Build the dataset in the same order everywhere: sort what comes from a set, os.listdir or glob, "
    "and give random_split a seeded generator or call it after reknit.init"
)


def spread(length: int, count: int) -> range:
    return range(0, length, -(-length // count))


def fields_of(samples: list[Any]) -> Fields:
    fields: Fields = {}
    for sample in samples:
        is_record = isinstance(sample, tuple) or (isinstance(sample, list) and len(sample) <= _LISTED)
        parts = sample if isinstance(sample, Mapping) else dict(enumerate(sample if is_record else [sample]))
        for key, value in checksums({str(key): _without_folder(part) for key, part in parts.items()}).items():
            fields.setdefault(key, []).append(value)
    return fields


def stable_fields(first: Fields, second: Fields) -> Fields:
    return {key: values for key, values in first.items() if second.get(key) == values}


def listings_of(dataset: Any) -> Listings:
    """Unlike reading samples, this has no effect that the dataset could notice."""
    return {
        name: checksum([_without_folder(items[at]) for at in spread(len(items), _LISTED)])
        for name, items in _listings(dataset)
    }


def require_repeatable(first: Fields, second: Fields, warn: WarnOnce) -> None:
    """Given two readings of the start of one shard."""
    if first == second or any(_is_distinct(values) for values in stable_fields(first, second).values()):
        return
    advice = (
        "After a fault or a resume a shard is opened again and read up to where it was, so samples would be repeated "
        "and skipped. Shuffle with the global generators, which reknit seeds, or with one seeded by the item and "
        "the epoch: see Shards(..., with_epoch=True)"
    )
    for key, values in first.items():
        again = second.get(key, [])
        moved = sum(value != other and value in again for value, other in zip(values, again, strict=False))
        if _is_distinct(values) and 2 * moved > len(values):
            raise UsageError(f"read(item) gave the samples of one shard in two different orders. {advice}")
    warn(f"read(item) gave different samples when it read one shard twice. If their order differs: {advice}")


def require_same(own: dict[str, Any], other: dict[str, Any], there: str, warn: WarnOnce) -> None:
    """Compare the "samples" and "listings" of two workers."""
    differing, is_identified = _compare_samples(own["samples"], other["samples"])
    listings = _differing(own["listings"], other["listings"])
    indices = [name for name in listings if name.endswith(".indices")]
    if indices or (differing and not is_identified):
        seen = f"{indices[0]} differs" if indices else "the same indices give other samples"
        raise UsageError(
            f"the dataset is not the same here as {there}: {seen}. So some samples would be trained on twice and "
            f"others never, and a split would leak. {_REMEDY}"
        )
    if differing or (listings and not is_identified):
        seen = f"the field {differing[0]} of its samples" if differing else some_of(listings)
        warn(f"the dataset may not be the same on every worker: {seen} differs. {_REMEDY}", topic="same data")


def warn_if_changed(own: dict[str, Any], saved: dict[str, Any], warn: WarnOnce) -> None:
    """The user may have corrected the data on purpose, so a resume is never refused."""
    differing, is_identified = _compare_samples(own["samples"], saved["samples"])
    if not is_identified and (differing or _differing(own["listings"], saved["listings"])):
        warn(
            "the dataset's samples, or their order, are not those of the run that wrote the checkpoint. Unless that "
            f"is meant, this epoch will repeat and skip samples, and a split will leak. {_REMEDY}"
        )


def warn_if_listings_differ(members: list[Listings], warn: WarnOnce) -> None:
    if names := [name for each in members for name in _differing(members[0], each)]:
        warn(
            f"{names[0]} differs between members, so they may take one index for different samples. {_REMEDY}. "
            "In set_epoch, make the order from the epoch alone, and not from the last epoch's order",
            topic="same data",
        )


def _compare_samples(own: Fields, other: Fields) -> tuple[list[str], bool]:
    """The fields that differ in most samples, and whether another shows that they are the same samples anyway."""
    shared = [key for key in own if key in other]
    differing = [key for key in shared if 2 * sum(map(int.__ne__, own[key], other[key])) > len(own[key])]
    return differing, any(own[key] == other[key] and len(set(own[key])) > 1 for key in shared)


def _differing(own: Listings, other: Listings) -> list[str]:
    return [name for name in own if other.get(name, own[name]) != own[name]]


def _is_distinct(values: list[int]) -> bool:
    return 4 * len(set(values)) > 3 * len(values)


def _listings(dataset: Any) -> Iterator[tuple[str, Any]]:
    found = [("the dataset", dataset, len(dataset))]
    for name, part in find_parts(dataset=dataset).items():
        length = len(part) if isinstance(part, Subset | TensorDataset) else len(dataset)
        found += [(f"{name}.{key}", value, length) for key, value in vars(part).items()]
        if isinstance(part, TensorDataset):
            found.append((f"{name}.tensors", part.tensors[0], length))
    for name, items, length in found:
        is_listing = type(items) in (list, tuple) or (type(items) in (Tensor, np.ndarray) and items.ndim)
        # A list with gaps is a cache, which each worker fills in its own way.
        if is_listing and len(items) == length > 0 and all(items[at] is not None for at in spread(length, _LISTED)):
            yield name, items


def _without_folder(value: Any) -> Any:
    """Nodes may keep the same files in different places."""
    if type(value) is tuple:
        return tuple(map(_without_folder, value))
    return str(value).rpartition("/")[2] if isinstance(value, str | os.PathLike) else value
