"""Lists the values that some code can reach: through attributes and items, but also through closures and globals.

`objects.walk` finds only what has a place that can be written to in another process. This finds more, and only to look.
"""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from torch import nn

from reknit.system import sources
from reknit.training.process import frames
from reknit.training.state.objects import attributes_of, is_own_class
from reknit.training.state.snapshots import SCALARS

_ITEMS = 64

Named = tuple[str, Any]


def reach(roots: Mapping[str, Any], enters: Callable[[Any], bool], limit: int) -> Iterator[Named]:
    """The nearest `limit` values, each with its path. `enters` says which objects' attributes count."""
    queue = list(roots.items())
    seen = set()
    for path, value in itertools.islice(queue, limit):
        if issubclass(type(value), SCALARS):
            yield path, value
        elif id(value) not in seen:
            seen.add(id(value))
            yield path, value
            if len(queue) < limit:
                queue += [(path + suffix, each) for suffix, each in _parts_of(value, enters)]


def _parts_of(value: Any, enters: Callable[[Any], bool]) -> Iterable[Named]:
    kind = type(value)
    if issubclass(kind, dict):
        entries = itertools.islice(dict.items(value), _ITEMS)
        return [(f"[{key if type(key) in SCALARS else at!r}]", each) for at, (key, each) in enumerate(entries)]
    for base in (list, tuple, deque):
        if issubclass(kind, base):  # A subclass's own `__iter__` may do anything.
            return [(f"[{at}]", each) for at, each in enumerate(itertools.islice(base.__iter__(value), _ITEMS))]
    if kind is functools.partial:
        return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
    if kind is MethodType:
        return [(".__self__", value.__self__), ("", value.__func__)]
    if kind is FunctionType:
        return _used_by(value) if sources.is_own_module(value.__globals__) else ()
    if kind is GeneratorType:
        is_own = value.gi_frame and not value.gi_running and sources.is_own_module(value.gi_frame.f_globals)
        return _named("'s ", frames.locals_of(value.gi_frame)) if is_own else ()
    if kind is ModuleType:
        return _named(".", vars(value)) if sources.is_own_module(vars(value)) else ()
    if issubclass(kind, type):
        return _named(".", vars(value)) if is_own_class(value) else ()
    if not enters(value):
        return ()
    parts = dict(attributes_of(value))
    for registry in ("_parameters", "_buffers", "_modules") if issubclass(kind, nn.Module) else ():
        parts |= vars(value).get(registry, {})
    return [*_named(".", parts), *(("", each) for each in kind.__mro__ if is_own_class(each))]


def _used_by(function: Any) -> list[Named]:
    used = {name: function.__globals__[name] for name in _names_in(function.__code__) if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            used[name] = cell.cell_contents
        except ValueError:  # It has no value yet.
            continue
    return _named("'s ", used | {"defaults": function.__defaults__} | vars(function))


def _names_in(code: Any) -> list[str]:
    inner = (each for each in code.co_consts if type(each) is type(code))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _named(joint: str, values: Mapping[str, Any]) -> list[Named]:
    wanted = (item for item in values.items() if not str(item[0]).startswith("__") or type(item[1]) is FunctionType)
    return [(f"{joint}{name}", each) for name, each in wanted]
