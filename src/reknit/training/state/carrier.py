"""Carries the attributes that change in training, such as a dropout rate, to joiners and into checkpoints.

No `state_dict` has them. Only what has changed is carried, since a joiner's script has made the rest itself. So a
resume may give such an object other settings. Each subclass says which objects it covers:

- `module_attributes`: the tracked modules and optimizers
- `data.changes`: the dataset, its collate function and its sampler
- `callback_attributes`: a framework's callbacks and its trainer
"""

import copy
import enum
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reknit.training.process import frames
from reknit.training.state import codec, loading
from reknit.training.state.objects import Key, Owners, home_of, is_helper, read_attributes
from reknit.training.state.serialize import to_numpy
from reknit.training.state.snapshots import SCALARS, THOROUGH, Snapshots, find_changed
from reknit.training.warn import WarnOnce

Values = dict[Key, Any]

MAX_HELPERS = 256
_STANDARD = ("builtins", "collections")
_SMALL = 256
"""Containers with at most this many items are copied at the start, and followed into."""


class _Encoded(NamedTuple):
    values: Values
    stranded: list[str]


class Carrier:
    snapshot = Snapshots(THOROUGH, reads_tensors=True)

    @property
    def changes_seen(self) -> int:
        """A number that rises when the script has changed something, in a subclass that looks in every step."""
        return 0

    def __init__(self, device: torch.device, warn: WarnOnce) -> None:
        """The attributes as they are now count as unchanged."""
        self._device = device
        self._warn = warn
        values = self.read()
        self._at_start = self.snapshot(values)
        self._first_values = {key: copy.deepcopy(each) for key, each in values.items() if _is_small(each)}
        self._identities = loading.find_identities(values, _SMALL)

    def owners(self) -> Owners:
        raise NotImplementedError

    def read(self) -> Values:
        return read_attributes(self.owners())

    def changed(self) -> Values:
        """The attributes to carry."""
        values = self.read()
        return {key: values[key] for key in find_changed(self._at_start, self.snapshot(values))}

    def is_strict(self, owner: Any) -> bool:
        """Whether members must agree on this object. A helper may also hold a worker's own values, such as a time."""
        return not is_helper(owner)

    def is_scratch(self, key: Key) -> bool:
        """Whether this attribute is only the leftover of a computation."""
        return False

    def matters(self, value: Any) -> bool:
        """Whether training surely depends on a value that cannot be carried."""
        return True

    def find_stranded(self) -> str | None:
        """Describes a change that matters and that cannot be carried."""
        return next(iter(self._encode(self.changed()).stranded), None)

    def capture(self) -> dict[str, Any]:
        """The keys are a part of the checkpoint format."""
        owners = self.owners()
        changed = self.changed()
        return {
            "values": self._encode(changed).values,
            "originals": self._find_originals(changed),
            "deleted": [key for key in self._at_start if key[0] in owners and _is_absent(owners[key[0]], key[1])],
        }

    @contextmanager
    def restoring(self, captured: dict[str, Any]) -> Iterator[None]:
        """Load the objects' own `state_dict`s in this block, so that what those set is not taken back.

        First, what this worker has changed itself goes back to its first value. A joiner has run the hooks of the start
        of training, and what those have set may since have returned to its first value in the job.
        """
        saved = self._decode(captured)
        changed = self.changed().items()
        own = {key: each for key, each in changed if key in self._first_values and key not in saved and _is_small(each)}
        self._assign({key: copy.deepcopy(self._first_values[key]) for key in own}, self._find_originals(own))
        yield
        self._assign(saved, captured["originals"])
        owners = self.owners()
        for path, name in captured["deleted"]:
            if path in owners:
                home_of(owners[path], name).pop(name, None)

    def settings(self) -> dict[str, Any]:
        """The numbers and strings that members must agree on. One that the script has left alone counts as None."""
        return {}

    def audited(self) -> dict[str, Any]:
        """All that `capture` would carry, by name."""
        return {".".join(key): each for key, each in Carrier.capture(self)["values"].items()}

    def _encode(self, changed: Values) -> _Encoded:
        owners = self.owners()
        encoded = {}
        stranded = []
        partial = set()
        for (path, name), value in changed.items():
            try:
                encoded[path, name] = codec.encode(value)
            except codec.Unstorable as error:
                partial.add(path)
                if self.is_strict(owners[path]) and not self.is_scratch((path, name)) and self.matters(value):
                    stranded.append(
                        f"{path}.{name}{error.place} has been set to a {error}{frames.where_defined(value)}"
                    )

        def stays_behind(key: Key) -> bool:
            """A cache and its length belong together. So do a file that a helper has opened, and its note of that."""
            is_flag = "." in key[0] and type(encoded[key]) is bool and not self.is_strict(owners[key[0]])
            return key[0] in partial and (self.is_scratch(key) or is_flag)

        return _Encoded({key: each for key, each in encoded.items() if not stays_behind(key)}, stranded)

    def _assign(self, values: Values, originals: Collection[str]) -> None:
        owners = self.owners()
        own = self.read()
        for (path, name), value in loading.refill(dict(own), values, set(originals)).items():
            if path in owners:
                home_of(owners[path], name)[name] = _with_class_of(own.get((path, name)), value)
            elif path.rpartition(".")[0] in owners:
                self._warn(
                    f"{path} was made during training, so this worker lacks it and its state. If training depends on "
                    "it, make it before training",
                    topic=path,
                )

    def _find_originals(self, values: Values) -> list[str]:
        """The places that the script has not given another object. It may know those by other names."""
        found = loading.find_identities(values, _SMALL)
        return [path for path, identity in found.items() if self._identities.get(path) == identity]

    def _decode(self, captured: dict[str, Any]) -> Values:
        if "values" in captured:
            return {key: codec.decode(each, self._device) for key, each in captured["values"].items()}
        # Checkpoint format 2 has the values in a list, and their types beside it.
        values = to_numpy(captured["state"], captured["numpy_types"])
        values = loading.to_devices(values, captured["on_device"], self._device)
        kinds: dict[str, Callable[[Any], Any]] = {"array": Tensor.numpy, "deque": lambda given: deque(*given)}
        entries = zip(captured["keys"], values, captured["kinds"], strict=True)
        return {key: kinds[kind](value) if kind else value for key, value, kind in entries}


def _with_class_of(own: Any, value: Any) -> Any:
    """The codec cannot carry a dict's own class, or a factory that is a function. This worker's dict supplies them."""
    has_own_class = type(value) is dict and isinstance(own, dict) and type(own).__module__ not in _STANDARD
    if own is not value and (has_own_class or (codec.lacks_factory(value) and isinstance(own, defaultdict))):
        with suppress(Exception):  # A class of the script's may raise anything when it is copied.
            return loading.refill(copy.copy(own), value)
    return value


def _is_small(value: Any, depth: int = 5) -> bool:
    """Whether it is made of a few numbers and strings."""
    if type(value) in (list, tuple, set, deque, dict, defaultdict, OrderedDict, Counter):
        items = value.items() if isinstance(value, dict) else value
        return depth > 0 and len(value) <= _SMALL and all(_is_small(each, depth - 1) for each in items)
    return issubclass(type(value), (*SCALARS, enum.Enum, np.generic))


def _is_absent(owner: Any, name: str) -> bool:
    """A module keeps an attribute elsewhere once that has become a parameter or a module."""
    registries = [vars(owner).get(each, ()) for each in ("_parameters", "_buffers", "_modules")]
    return not any(name in each for each in (vars(owner), *registries))
