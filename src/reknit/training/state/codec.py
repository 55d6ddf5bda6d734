"""Turns an attribute's value into what can travel and be stored, and back into a value of the same type.

What `weights_only=True` would refuse becomes a dict with one entry, whose key names the type. Decoding imports nothing
and calls no constructor of the script's: it finds a class only in a module that is loaded already.
"""

import enum
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reknit.errors import UsageError
from reknit.training.rng import GENERATORS, generator_state, new_generator

ARRAY, DEQUE = "numpy.ndarray", "collections.deque"
_AS_THEY_ARE = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_FACTORIES: dict[str, Any] = {each.__name__: each for each in (bool, int, float, str, list, set, dict, deque, Counter)}
_LARGEST_INT_BITS = 2000
_HOST = torch.device("cpu")


class Unstorable(Exception):
    """Its message names the type that cannot be encoded."""

    place = ""
    """Where that is in the value, as in `[0]['scale']`."""


def encode(value: Any) -> Any:
    """The result shares only its tensors with `value`."""
    try:
        return _encode(value)
    except (Unstorable, MemoryError):
        raise
    except Exception as error:  # It may contain itself, or be a container of the script's that cannot be read.
        raise Unstorable(f"{type(value).__qualname__} whose reading raises {type(error).__name__}") from None


def decode(value: Any, device: torch.device = _HOST) -> Any:
    """Tensors that were on a GPU go to `device`."""
    if type(value) in (list, tuple):
        return type(value)(decode(item, device) for item in value)
    if type(value) is not dict:
        return value
    match list(value.items()):
        case [("torch.cuda.Tensor", tensor)]:
            return tensor.to(device)
        case [(kind, arguments)] if kind in _DECODERS:
            return _DECODERS[kind](decode(arguments, device))
    return {key: decode(item, device) for key, item in value.items()}


def lacks_factory(decoded: Any) -> bool:
    return isinstance(decoded, defaultdict) and decoded.default_factory is _unknown_factory


def find_class(qualified: tuple[str, str], base: type) -> Any:
    """The loaded subclass of `base` that has this module and name, or None."""
    module, name = qualified
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and issubclass(found, base) else None


def _encode(value: Any) -> Any:
    kind = type(value)
    name = kind.__module__, kind.__qualname__
    if kind is int and value.bit_length() > _LARGEST_INT_BITS:
        return {"builtins.int": hex(value)}
    if kind in _AS_THEY_ARE:
        return value
    if kind is Tensor and not value.is_meta:
        return value.detach() if value.is_cpu else {"torch.cuda.Tensor": value.detach()}
    if kind is np.ndarray and value.dtype.kind in "biufc":
        return {ARRAY: torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))}
    if issubclass(kind, np.generic) and type(value.item()) in _AS_THEY_ARE:
        return {"numpy.generic": (value.item(), value.dtype.str)}
    if issubclass(kind, enum.Enum) and find_class(name, enum.Enum):
        return {"enum.Enum": (name, _encode(value.value))}
    if issubclass(kind, dict):
        return _encode_dict(value)
    if issubclass(kind, deque):
        return {DEQUE: (list(map(_encode, value)), value.maxlen)}
    if issubclass(kind, set | frozenset):
        return {"builtins.frozenset" if kind is frozenset else "builtins.set": list(map(_encode, value))}
    if hasattr(kind, "_fields") and find_class(name, tuple):
        return {"collections.namedtuple": (name, list(map(_encode, value)))}
    if issubclass(kind, list | tuple):
        return (list if issubclass(kind, list) else tuple)(_encode_items(enumerate(value)))
    if kind in GENERATORS:
        return {"generator": (GENERATORS.index(kind), generator_state(value), getattr(value, "device", _HOST).type)}
    if kind in torch.serialization.get_safe_globals():
        return value
    raise Unstorable(".".join(name))


def _encode_items(items: Iterable[tuple[Any, Any]]) -> list[Any]:
    encoded = []
    for key, item in items:
        try:
            encoded.append(_encode(item))
        except Unstorable as error:
            error.place = f"[{key!r}]{error.place}"
            raise
    return encoded


def _encode_dict(value: dict[Any, Any]) -> Any:
    entries = list(zip(map(_encode, value), _encode_items(value.items()), strict=True))
    if any(isinstance(key, Tensor) for key in value):  # A tensor's identity does not travel.
        raise Unstorable("dict with tensors as its keys")
    if isinstance(value, defaultdict) and value.default_factory is not None:
        factory = next((name for name, each in _FACTORIES.items() if each is value.default_factory), None)
        return {"collections.defaultdict": (factory, entries)}
    if type(value) in (Counter, OrderedDict):
        return {f"collections.{type(value).__name__}": entries}
    return {"builtins.dict": entries}


def _unknown_factory() -> None:
    raise UsageError(
        "a defaultdict that was made during training has come to this worker without its factory, which is a function. "
        "Make that defaultdict before training, or give it a factory such as list or float"
    )


_DECODERS: dict[str, Callable[[Any], Any]] = {
    ARRAY: lambda tensor: tensor.numpy().copy(),
    DEQUE: lambda given: deque(*given),
    "builtins.dict": dict,
    "builtins.frozenset": frozenset,
    "builtins.int": lambda text: int(text, 16),
    "builtins.set": set,
    "collections.Counter": lambda entries: Counter(dict(entries)),
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda given: defaultdict(_FACTORIES.get(given[0], _unknown_factory), given[1]),
    "collections.namedtuple": lambda given: tuple.__new__(find_class(given[0], tuple) or tuple, given[1]),
    "enum.Enum": lambda given: find_class(given[0], enum.Enum)(given[1]),
    "generator": lambda state: new_generator(*state),
    "numpy.generic": lambda given: np.array(*given)[()],
}
