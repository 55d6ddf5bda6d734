"""Follows what the script changes in a dataset, a collate function or a sampler during the loop.

Loader processes have copies of them, and a joiner has new ones. Both must see what the script's own see.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from reknit.training.data.epochs import Call, Epochs
from reknit.training.data.orders import EpochOrder
from reknit.training.data.parts import find_parts, makes_samples
from reknit.training.rng import GENERATORS
from reknit.training.state.carrier import Carrier, Values
from reknit.training.state.objects import Key, Owners
from reknit.training.state.serialize import find_unloadable, to_python
from reknit.training.state.snapshots import EVERY_STEP, SCALARS, THOROUGH, Snapshots, find_changed
from reknit.training.state.tracked import TrackedObjects
from reknit.training.tensors import tensors_in
from reknit.training.warn import WarnOnce
from reknit.wording import Message

_MAX_CARRIED_BYTES = 64 << 20
_IN_AN_EPOCH = Snapshots(EVERY_STEP, by_identity=True)
_BETWEEN_EPOCHS = Snapshots(THOROUGH, by_identity=True)


class DatasetChanges(Carrier):
    """Reading may change a dataset too, as by filling a cache. So only changes between reads count as the script's."""

    snapshot = _BETWEEN_EPOCHS

    def __init__(
        self,
        dataset: Any,
        collate_fn: Any,
        order: EpochOrder | None,
        seed: int,
        tracked: TrackedObjects,
        device: torch.device,
        warn: WarnOnce,
        *,
        follows_dataset: bool = True,
    ) -> None:
        """Make it when the loop starts. Without `follows_dataset`, only the calls of its `set_epoch` count."""
        self.epochs = Epochs(dataset, seed, order.takers if order else ())
        self._tracked = tracked
        self._roots = SimpleNamespace(dataset=dataset if follows_dataset else None, collate_fn=collate_fn)
        """As an attribute of this, a dataset that is a plain list is followed too."""
        self._samplers = order.samplers if order else {}
        if order and order.sampler is not None:
            self._roots.sampler = order.sampler
        self._parts = self._find_parts()
        super().__init__(device, warn)
        self._seen = self._at_start
        """The attributes as they were when the last read ended."""
        self._calls = repr(self.epochs.scripts_calls())
        self._changed: dict[Key, None] = {}
        self._tables = {key: each for key, value in self.read().items() if (each := _hash_of(value)) is not None}
        """A step has time to look only at a sample of a table. A join or a checkpoint looks at all of it."""
        self._is_reading = False
        self._count = 0
        self.latest: list[str] = []
        """The attributes that the script has changed most recently."""

    @property
    def changes_seen(self) -> int:
        return self._count

    @property
    def is_as_at_start(self) -> bool:
        values = self.read()
        return all(type(values.get(key)) in GENERATORS for key in self._changed)

    def count(self) -> int:
        """A number that goes up when the script has changed the dataset. A draw from its generator does not count."""
        if not self._is_reading:
            values = self.read()
            changed = find_changed(self._seen, self.snapshot(values))
            self._changed |= dict.fromkeys(changed)
            self.latest = [".".join(key) for key in changed] or self.latest
            has_called = repr(self.epochs.scripts_calls()) != self._calls
            if has_called or any(type(values[key]) not in GENERATORS for key in changed):
                self._note_change()
        return self._count

    def begin_reading(self) -> None:
        """A step's reads are spread over its inner loop, so `reading` cannot enclose them."""
        self.count()
        self._is_reading = True

    def end_reading(self, *, ends_epoch: bool) -> None:
        """Scripts relabel a few samples between epochs, and only then is there time to look for that."""
        self.snapshot = _BETWEEN_EPOCHS if ends_epoch else _IN_AN_EPOCH
        self._is_reading = False
        self._seen = self.snapshot(self.read())
        self._calls = repr(self.epochs.scripts_calls())

    def pause_reading(self) -> None:
        """Call this after reads that do not move the job on."""
        self.end_reading(ends_epoch=self.snapshot is _BETWEEN_EPOCHS)

    @contextmanager
    def reading(self) -> Iterator[None]:
        was_reading = self._is_reading
        self.begin_reading()
        try:
            yield
        finally:
            if not was_reading:
                self.pause_reading()

    def set_first_epoch(self) -> None:
        """Nothing shows whether a number in the dataset is its default, or what the script gave to `set_epoch`."""
        before = self.read()
        self.epochs.set(0)
        for key, value in self.read().items():
            if type(value) is type(old := before.get(key)) is int and old > value == 0:
                self._warn(
                    Message(
                        "epoch-reset",
                        "{name} was {old} when the loop began, and reknit's call of set_epoch(0) has made it 0",
                        "To number the epochs yourself, call set_epoch in the loop, above the inner loop",
                        name=".".join(key),
                        old=old,
                    )
                )

    def owners(self) -> Owners:
        return self._parts

    def read(self) -> Values:
        return {key: value for key, value in super().read().items() if not _is_cache(key[1], value)}

    def changed(self) -> Values:
        return {key: each for key, each in self._all_changed().items() if _size_of(each) <= _MAX_CARRIED_BYTES}

    def find_stranded(self) -> str | None:
        large = (key for key, each in self._all_changed().items() if _size_of(each) > _MAX_CARRIED_BYTES)
        found = (f"{'.'.join(key)} has changed, and is too large to be carried unless it is tracked" for key in large)
        return next(found, None) or super().find_stranded()

    def is_strict(self, owner: Any) -> bool:
        return makes_samples(owner) or any(owner is each for each in self._samplers.values())

    def settings(self) -> dict[str, Any]:
        self.count()
        scalars = ((key, value) for key, value in self.read().items() if isinstance(value, SCALARS))
        strict = {path for path, owner in self._parts.items() if self.is_strict(owner)}
        return {".".join(key): value if key in self._changed else None for key, value in scalars if key[0] in strict}

    def capture(self) -> dict[str, Any]:
        self.count()
        values = self.read()
        was = self._changed
        self._changed = was | {key: None for key, each in self._tables.items() if _hash_of(values.get(key)) != each}
        attributes = super().capture()
        self._changed = was  # Reading may have filled those, so members need not agree on them.
        calls: list[Call | None] = to_python(self.epochs.scripts_calls())[0]
        return {
            "attributes": attributes,
            "set_epoch": [() if find_unloadable(call, "") else call for call in calls],
        }

    @contextmanager
    def restoring(self, captured: dict[str, Any]) -> Iterator[None]:
        self.count()
        self._is_reading = True  # What follows is not the script's doing.
        with super().restoring(saved := captured["attributes"]):
            yield
            self.epochs.repeat(captured["set_epoch"])
        self._changed = dict.fromkeys(saved["values" if "values" in saved else "keys"])  # Format 2 has the second.
        self._note_change()

    def _all_changed(self) -> Values:
        self.count()
        values = self.read()
        tracked = self._tracked.ids()
        changed = ((key, values[key]) for key in self._changed if key in values)
        return {key: each for key, each in changed if id(each) not in tracked or isinstance(each, SCALARS)}

    def _note_change(self) -> None:
        self._parts = self._find_parts()
        self._count += 1
        scalars = [key for key, value in self.read().items() if key in self._changed and isinstance(value, SCALARS)]
        self.epochs.scripts_settings = [(self._parts[owner], name) for owner, name in scalars]
        self.pause_reading()

    def _find_parts(self) -> Owners:
        return {"job.steps": self._roots} | find_parts(**vars(self._roots)) | self._samplers


def _is_cache(name: str, value: Any) -> bool:
    """The script's own reading may fill one."""
    return "cache" in name.lower() and not isinstance(value, SCALARS)


def _hash_of(value: Any) -> int | None:
    """For a list, a dict or an array of numbers, such as labels or weights. Anything else gives None."""
    if type(value) is np.ndarray and value.flags.writeable and value.dtype.kind in "biuf":
        return zlib.crc32(np.ascontiguousarray(value).data) if 0 < value.nbytes <= _MAX_CARRIED_BYTES else None
    items = value.values() if type(value) is dict else value if type(value) is list else ()
    if len(items) > EVERY_STEP and isinstance(next(iter(items)), int | float):
        with suppress(TypeError):
            return hash(tuple(items))
    return None


def _size_of(value: Any) -> int:
    return sum(each.nbytes for each in ([value] if isinstance(value, np.ndarray) else tensors_in(value)))
