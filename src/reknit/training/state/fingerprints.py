"""A quick look at the tracked dicts and schedulers, cheap enough to take twice in every step."""

import zlib
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import numpy as np
from msgspec import msgpack
from torch.optim.lr_scheduler import LRScheduler

from reknit.training.state.checksums import checksum, quick_checksum
from reknit.training.state.serialize import as_python
from reknit.training.state.tracked import TrackedObjects

_MANY = 64

Fingerprint = dict[str, bytes]


def fingerprint(tracked: TrackedObjects) -> Fingerprint:
    """Equal fingerprints mean equal content. But the order of a large dict counts, and so does the seed of `hash`."""
    steps = {name: int(getattr(each, "last_epoch", 0)) for name, each in tracked.of_type(LRScheduler).items()}
    return {name: _encode(each) for name, each in (tracked.of_type(dict) | steps).items()}


def as_checksum(taken: Fingerprint) -> int:
    return zlib.crc32(b"".join(taken[name] for name in sorted(taken)))


def find_changed(before: Fingerprint, after: Fingerprint) -> str | None:
    """The name of an entry or a scheduler that has changed."""
    for name in (name for name in before if before[name] != after[name]):
        old = _entries(name, before[name])
        new = _entries(name, after[name])
        changed = sorted(old.keys() ^ new.keys()) or [key for key in old if old[key] != new[key]]
        if changed:
            return changed[0]
    return None


def _encode(value: Any) -> bytes:
    """A large container goes to the encoder as it is, which is a hundred times quicker than a loop in Python."""
    try:
        return _ENCODER.encode(_outline(value, _MANY))
    except (OverflowError, UnicodeError):  # It holds a huge number, or a file name that is not text.
        return _ENCODER.encode(_outline(value, None))


def _outline(value: Any, many: int | None) -> Any:
    if many is not None and isinstance(value, dict | set) and len(value) > many:
        return value if isinstance(value, dict) else hash(frozenset(value))
    if isinstance(value, Mapping):
        return sorted(((repr(as_python(key)), _outline(item, many)) for key, item in value.items()), key=itemgetter(0))
    return quick_checksum(value)


def _entries(name: str, encoded: bytes) -> dict[str, int]:
    if isinstance(outline := msgpack.decode(encoded), int):
        return {name: outline}
    if isinstance(outline, dict):
        return {f"{name}[{key!r}]": quick_checksum(item) for key, item in outline.items()}
    return {f"{name}[{key}]": item if isinstance(item, int) else checksum(item) for key, item in outline}


_ENCODER = msgpack.Encoder(
    enc_hook=lambda value: value.item() if isinstance(value, np.generic) else quick_checksum(value)
)
