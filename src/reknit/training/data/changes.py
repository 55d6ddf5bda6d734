"""Follows what the script changes in a dataset, a collate function or a sampler during the loop.

Loader processes have copies of them, and a joiner has new ones. Both must see what the script's own see.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from reknit.training.data.batches import Sampling
from reknit.training.data.epochs import Call, Epochs
from reknit.training.data.parts import find_parts
from reknit.training.state.carrier import Attributes, Key, Owners, read_attributes
from reknit.training.state.serialize import find_unloadable, to_python
from reknit.training.state.snapshots import FEW, MANY, SCALARS, Glance, find_changed
from reknit.training.tensors import tensors_in
from reknit.training.warn import WarnOnce

_MAX_CARRIED_BYTES = 64 << 20
_IN_AN_EPOCH, _BETWEEN_EPOCHS = Glance(FEW, identify=id), Glance(MANY, identify=id)


class DatasetChanges:
    """Reading may change a dataset too, as by filling a cache. So only changes between reads count as the script's."""

    def __init__(
        self, dataset: Any, collate_fn: Any, seed: int, warn: WarnOnce, sampling: Sampling | None = None
    ) -> None:
        """Make it when the loop starts."""
        self.epochs, self._warn = Epochs(dataset, seed, sampling.takers if sampling else ()), warn
        self._roots = SimpleNamespace(dataset=dataset, collate_fn=collate_fn)
        """As an attribute of this, a dataset that is a plain list is followed too."""
        self._samplers = sampling.samplers if sampling else {}
        if sampling:
            self._roots.sampler = sampling.sampler
        self._parts = self._find_parts()
        values, self._glance = self._read(), _BETWEEN_EPOCHS
        self._attributes, self._seen = Attributes(values, warn), self._glance(values)
        self._calls = repr(self.epochs.scripts_calls())
        self._changed: dict[Key, None] = {}
        self._is_reading = False
        self._count = 0

    @property
    def is_as_at_start(self) -> bool:
        return not self._changed

    def count(self) -> int:
        """A number that goes up when the script has changed the dataset."""
        if not self._is_reading:
            changed = find_changed(self._seen, self._glance(self._read()))
            if changed or repr(self.epochs.scripts_calls()) != self._calls:
                self._note(self._changed | dict.fromkeys(changed))
        return self._count

    def begin_reading(self) -> None:
        """A step's reads are spread over its inner loop, so `reading` cannot enclose them."""
        self.count()
        self._is_reading = True

    def end_reading(self, *, ends_epoch: bool) -> None:
        """Scripts relabel a few samples between epochs, and only then is there time to look for that."""
        self._glance, self._is_reading = _BETWEEN_EPOCHS if ends_epoch else _IN_AN_EPOCH, False
        self._seen, self._calls = self._glance(self._read()), repr(self.epochs.scripts_calls())

    def pause_reading(self) -> None:
        """After reads that do not move the job on."""
        self.end_reading(ends_epoch=self._glance is _BETWEEN_EPOCHS)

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
        before = self._read()
        self.epochs.set(0)
        for key, value in self._read().items():
            if type(value) is type(old := before.get(key)) is int and old > value == 0:
                self._warn(
                    f"{'.'.join(key)} was {old} when the loop began, and reknit's call of set_epoch(0) has made it 0. "
                    "To number the epochs yourself, call set_epoch in the loop, above the inner loop"
                )

    def settings(self) -> dict[str, Any]:
        """The numbers and strings that members should agree on. One that the script has left alone counts as None."""
        scalars = {key: value for key, value in self._read().items() if isinstance(value, SCALARS)}
        return {".".join(key): value if key in self._changed else None for key, value in scalars.items()}

    def capture(self, tracked: Collection[int]) -> dict[str, Any]:
        """`tracked` has the ids of the objects that travel anyway."""
        self.count()
        values = {
            key: each for key, each in self._read().items() if isinstance(each, SCALARS) or id(each) not in tracked
        }
        changed = {key: values[key] for key in self._changed if key in values}
        for key in [key for key, value in changed.items() if _size_of(value) > _MAX_CARRIED_BYTES]:
            del changed[key]
            self._warn(
                f"{'.'.join(key)} has changed in the loop, and is too large to be carried along unasked. "
                "Put it in a tracked dict, or a joiner and a resume get it as it was when the loop began"
            )
        calls: list[Call | None] = to_python(self.epochs.scripts_calls())[0]
        return {
            "attributes": self._attributes.capture(self._parts, changed),
            "set_epoch": [() if find_unloadable(call, "") else call for call in calls],
        }

    def restore(self, captured: dict[str, Any], device: torch.device) -> None:
        self.count()
        self.epochs.repeat(captured["set_epoch"])
        self._attributes.restore(self._parts, captured["attributes"], device, revert=self._changed)
        self._note(dict.fromkeys(captured["attributes"]["keys"]))

    def _note(self, changed: dict[Key, None]) -> None:
        self._changed, self._parts, self._count = changed, self._find_parts(), self._count + 1
        scalars = [key for key, value in self._read().items() if key in changed and isinstance(value, SCALARS)]
        self.epochs.scripts_settings = [(self._parts[owner], name) for owner, name in scalars]
        self.pause_reading()

    def _find_parts(self) -> Owners:
        return {"job.steps": self._roots} | find_parts(**vars(self._roots)) | self._samplers

    def _read(self) -> dict[Key, Any]:
        return {key: value for key, value in read_attributes(self._parts).items() if not _is_cache(key[1], value)}


def _is_cache(name: str, value: Any) -> bool:
    """The script's own reading may fill one."""
    return "cache" in name.lower() and not isinstance(value, SCALARS)


def _size_of(value: Any) -> int:
    return sum(each.nbytes for each in ([value] if isinstance(value, np.ndarray) else tensors_in(value)))
