"""Checks that an index means the same sample on every worker and after a resume, and that a stream repeats itself.

A dataset may have random numbers of its own, which reknit cannot seed. So each sample is read twice, and only the
fields that came out the same both times count as evidence.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from reknit.errors import UsageError
from reknit.training.data.parts import find_parts
from reknit.training.rng import GENERATORS, fork_rng, seed_all
from reknit.training.state.checksums import checksum, checksums
from reknit.training.state.objects import attributes_of, read_attributes
from reknit.training.state.snapshots import EVERY_STEP, Snapshots
from reknit.training.tensors import is_plain
from reknit.training.warn import WarnOnce, some_of

Fields = dict[str, list[int]]
"""For each field of the samples, its checksum in each of them."""
Listings = dict[str, int]
"""A checksum of each list that has an entry for every sample, such as file names or a `Subset`'s indices."""

Columns = dict[str, int | list[float]]
"""A checksum of each, or a `_sketch` if it has floating-point numbers."""

_ROUNDING = 1e-6
_LISTED = 16
_COLUMN_ROWS = 4096
_COLUMN_BYTES = 16 << 20
NO_SPLIT = "Give every worker all of the dataset, with no split by rank such as split_dataset_by_node or shard makes"
_REMEDY = (
    f"{NO_SPLIT}. Build it in the same order everywhere: sort what comes from a set, os.listdir or glob, "
    "and give random_split a seeded generator or call it once the generators are seeded"
)
_caches: set[tuple[type, str]] = set()


class Readings(NamedTuple):
    first: Fields
    second: Fields
    may_keep_noise: bool = False
    """The dataset may have drawn random numbers of its own for the first, and kept them for the second."""
    sketches: Columns = {}  # noqa: RUF012 (it is a tuple)
    """Of the fields that are floating-point numbers."""

    def fingerprint(self, listings: Listings, columns: Columns) -> dict[str, Any]:
        """What workers and runs compare. Only runs compare the `columns`."""
        samples = {key: values for key, values in self.first.items() if self.second.get(key) == values}
        columns = columns | {_field(key): each for key, each in self.sketches.items() if key in samples}
        return {"samples": samples, "may_keep_noise": self.may_keep_noise, "listings": listings, "columns": columns}


def read_twice(read: Callable[[], list[Any]], dataset: Any = None) -> Readings:
    parts = find_parts(dataset=dataset)
    snapshot = Snapshots(EVERY_STEP)
    before = snapshot(read_attributes(parts))
    try:
        first = fields_of(samples := read())
        second = fields_of(read())
    except Exception:  # Training may never ask for these samples. If it does, it will get this error.
        return Readings({}, {})
    values = read_attributes(parts)
    has_generator = any(isinstance(value, GENERATORS) for value in values.values())
    floats: dict[str, list[Any]] = {}
    for key, value in (item for sample in samples for item in _parts_of(sample).items() if _is_float(item[1])):
        floats.setdefault(key, []).append(value)
    sketches: Columns = {key: _sketch(each) for key, each in floats.items()}
    has_changed = snapshot(values) != before or any(kind is type(dataset) for kind, _ in _caches)
    return Readings(first, second, has_generator or has_changed, sketches)


def samples_of(dataset: Any) -> Fields:
    """Those fields of a few samples that come out the same each time, to compare with another worker's."""

    def read() -> list[Any]:
        seed_all(0)
        return [dataset[at] for at in (*spread(len(dataset), _LISTED // 2), len(dataset) - 1)]

    with fork_rng():
        fields: Fields = read_twice(read).fingerprint({}, {})["samples"]
    return fields


def spread(length: int, count: int) -> range:
    return range(0, length, -(-length // count))


def fields_of(samples: list[Any]) -> Fields:
    fields: Fields = {}
    for sample in samples:
        parts = _parts_of(sample)
        values = {key: _without_folder(part) for key, part in parts.items()}
        values |= {name: each for key, part in parts.items() for name, each in _hidden_in(key, part)}
        for key, value in checksums(values).items():
            fields.setdefault(key, []).append(value)
    return fields


def listings_of(dataset: Any) -> Listings:
    """Unlike reading samples, this has no effect that the dataset could notice."""
    return {
        name: checksum([_without_folder(items[at]) for at in spread(len(items), _LISTED)])
        for name, items in _listings(dataset)
    }


def columns_of(dataset: Any) -> Columns:
    """A closer look than `listings_of`, at what is surely data: torch's own datasets, and flat lists such as labels."""
    found = {name: items for name, items in _listings(dataset) if "cache" not in name.lower() and _is_flat(items)}
    for name, part in find_parts(dataset=dataset).items():
        if isinstance(part, TensorDataset):
            found |= {f"{name}.tensors[{at}]": each for at, each in enumerate(part.tensors) if is_plain(each)}
    if type(dataset) in (Tensor, np.ndarray):
        found["the dataset"] = dataset
    rows = {name: _some_rows(items) for name, items in found.items()}
    return {name: _sketch([each]) if _is_float(each) else checksum(each) for name, each in rows.items()}


def without_caches(dataset: Any, before: Columns, *, has_changed: bool) -> Columns:
    """Leave out the columns that reading has changed, now or in an earlier loop."""
    if has_changed:
        _caches.update((type(dataset), name) for name, each in columns_of(dataset).items() if before.get(name) != each)
    return {name: each for name, each in before.items() if (type(dataset), name) not in _caches}


def find_change(own: dict[str, Any], saved: dict[str, Any]) -> str | None:
    """Compare the fingerprints of two launches. Noise may agree twice by chance in one sample, but hardly in two."""
    fields = {_field(key): key for key in own["samples"]}
    changed = {name for name, each in own["columns"].items() if not _is_alike(each, saved["columns"].get(name, each))}
    for name, key in fields.items():
        values = own["samples"][key]
        is_other = sum(map(int.__ne__, values, saved["samples"].get(key, values))) >= min(2, len(values))
        if is_other and name not in own["columns"]:
            changed.add(name)
        elif not is_other or (name in own["columns"] and (own["may_keep_noise"] or saved["may_keep_noise"])):
            changed.discard(name)
    return f"{min(changed)} differs" if changed else None


def is_repeated(readings: Readings) -> bool:
    """Given two readings of the start of a stream. Fresh noise in some of the fields does no harm."""
    first, second = readings[:2]
    return first == second or any(second.get(key) == values and _is_distinct(values) for key, values in first.items())


def require_repeatable(readings: Readings, warn: WarnOnce) -> None:
    """Given two readings of the start of one shard."""
    first, second = readings[:2]
    if is_repeated(readings):
        return
    if first and not second:
        raise UsageError(
            "read(item) gave no samples when it was called for the same shard again, as every epoch, fault and resume "
            "does. Open the shard inside read, and do not return an iterator that was made before"
        )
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
    warn(
        "read(item) gave different samples when it read one shard twice. Fresh noise does no harm, but another order "
        f"does, and so does a source that cannot start over. {advice}"
    )


def require_same(own: dict[str, Any], other: dict[str, Any], there: str, warn: WarnOnce) -> None:
    """Compare the fingerprints of two workers."""
    differing, is_identified = _compare_samples(own["samples"], other["samples"])
    listings = _differing(own["listings"], other["listings"])
    indices = [name for name in listings if name.endswith(".indices")]
    may_be_noise = is_identified or own["may_keep_noise"] or other["may_keep_noise"]
    if indices or (differing and not may_be_noise):
        seen = f"{indices[0]} differs" if indices else "the same indices give other samples"
        raise UsageError(
            f"the dataset is not the same here as {there}: {seen}. So some samples would be trained on twice and "
            f"others never, and a split would leak. {_REMEDY}"
        )
    if differing or (listings and not is_identified):
        seen = f"the field {differing[0]} of its samples" if differing else some_of(listings)
        warn(f"the dataset may not be the same on every worker: {seen} differs. {_REMEDY}", topic="same data")


def warn_if_changed(own: dict[str, Any], saved: dict[str, Any], warn: WarnOnce) -> None:
    """For a checkpoint from before format 3, which has no recipe to refuse a resume by."""
    differing, is_identified = _compare_samples(own["samples"], saved["samples"])
    if not is_identified and (differing or _differing(own["listings"], saved["listings"])):
        warn(
            "the dataset's samples, or their order, are not those of the run that wrote the checkpoint. Unless that "
            f"is meant, this epoch will repeat and skip samples, and a split will leak. {_REMEDY}",
            topic="same data",
        )


def warn_if_listings_differ(listings: list[Listings], between: str, warn: WarnOnce) -> None:
    if names := [name for each in listings for name in _differing(listings[0], each)]:
        warn(
            f"{names[0]} differs between {between}, so one index may stand for different samples. {_REMEDY}. "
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
        is_array = type(items) is np.ndarray or (type(items) is Tensor and is_plain(items) and not items.is_nested)
        is_listing = type(items) in (list, tuple) or (is_array and items.ndim)
        # A list with gaps is a cache, which each worker fills in its own way.
        if is_listing and len(items) == length > 0 and all(items[at] is not None for at in spread(length, _LISTED)):
            yield name, items


def _parts_of(sample: Any) -> dict[str, Any]:
    is_record = isinstance(sample, tuple) or (isinstance(sample, list) and len(sample) <= _LISTED)
    parts = sample if isinstance(sample, Mapping) else dict(enumerate(sample if is_record else [sample]))
    return {str(key): part for key, part in parts.items()}


def _field(key: str) -> str:
    return f"the field {key} of its samples"


def _is_float(value: Any) -> bool:
    if type(value) is Tensor:
        return value.is_floating_point() and is_plain(value) and not value.is_nested
    return isinstance(value, float | np.floating) or (type(value) is np.ndarray and value.dtype.kind == "f")


def _sketch(values: list[Any]) -> list[float]:
    """The norm, and a few weighted sums. Another number of threads, or another processor, hardly changes these."""
    tensors = (each.detach().cpu() if isinstance(each, Tensor) else torch.from_numpy(np.array(each)) for each in values)
    flat = torch.cat([each.flatten().double() for each in tensors]).nan_to_num(0.5, 1.5, -1.5)
    places = torch.arange(len(flat), dtype=torch.float64)
    return [float(flat.norm()), *(float(flat @ (places * pace + 1).sin()) for pace in (1.0, 2.3, 3.7))]


def _is_alike(own: int | list[float], saved: int | list[float]) -> bool:
    if isinstance(own, int) or isinstance(saved, int):
        return own == saved or type(own) is not type(saved)
    return all(abs(first - second) <= _ROUNDING * own[0] for first, second in zip(own, saved, strict=True))


def _hidden_in(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What a checksum of `_without_folder(value)` would miss: a text with a slash, and the contents of an object."""
    if isinstance(value, str) and "/" in value and not _is_a_place(value):
        yield f"{key} (as text)", value
    elif hasattr(type(value), "__array_interface__") and not isinstance(value, np.ndarray | np.generic):
        yield f"{key} (as an array)", np.asarray(value)
    elif not isinstance(value, Tensor | np.ndarray | Mapping):
        yield from ((f"{key}.{name}", _portable(each)) for name, each in attributes_of(value))


def _is_flat(items: Any) -> bool:
    if isinstance(items, list | tuple):
        return True
    return items.ndim == 1 and "int" in str(items.dtype)  # An array of floats may be a cache that is still empty.


def _some_rows(items: Any) -> Any:
    if isinstance(items, list | tuple):
        fields = items[0] if type(items[0]) is tuple else items[:1]
        count = _COLUMN_ROWS if all(isinstance(each, int | float | str | np.generic) for each in fields) else _LISTED
        return [_portable(items[at]) for at in spread(len(items), count)]
    return items[:: max(1, items.nbytes // _COLUMN_BYTES)]


def _portable(value: Any) -> Any:
    if type(value) is dict:
        return {key: _portable(each) for key, each in value.items()}
    if type(value) in (list, tuple) and len(value) <= _LISTED:
        return list(map(_portable, value))
    return _without_folder(value) if _is_a_place(value) else value


def _is_a_place(value: Any) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and bool(re.match(r"/|\w+://", value)))


def _without_folder(value: Any) -> Any:
    """Nodes may keep the same files in different places."""
    if type(value) is tuple:
        return tuple(map(_without_folder, value))
    return str(value).rpartition("/")[2] if isinstance(value, str | os.PathLike) else value
