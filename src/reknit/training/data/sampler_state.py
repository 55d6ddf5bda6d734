"""Finds what a sampler is made of, and what it has changed in itself, so that it can be set back and forth.

A sampler may count its epochs, shuffle its own list or draw from its own generator. Copying it whole would copy the
dataset too, and would miss the script's later changes. So its state is handled as *cells*, which are written in place.
"""

import itertools
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler

from reknit.training.rng import GENERATORS, generator_state, set_generator_state
from reknit.training.state.objects import has_attributes, walk

_CONTAINERS = (list, dict, set, deque)
_ABSENT = object()


class Cell(NamedTuple):
    """An attribute of `holder` or, without a name, all that is in it. `content` is that at some time."""

    holder: Any
    name: str | None
    content: Any


State = dict[tuple[int, str | None], Cell]
"""By the id of the holder, and the name."""


class SamplerParts:
    """A sampler and all that can change in it, each by its path."""

    def __init__(self, sampler: Any, dataset: Any) -> None:
        self.samplers: dict[str, Any] = {}
        """Each sampler comes before the samplers that it wraps."""
        self.generators: dict[str, Any] = {}
        self._containers: list[Any] = []

        def follows(value: Any) -> bool:
            is_data = type(value) in GENERATORS or isinstance(value, (*_CONTAINERS, tuple)) or _is_array(value)
            return value is not dataset and (is_data or _is_sampler(value))

        for path, value in walk({"sampler": sampler}, follows):
            if type(value) in GENERATORS:
                self.generators[f"{path}:{type(value).__module__}"] = value
            elif isinstance(value, _CONTAINERS) or _is_array(value):
                self._containers.append(value)
            elif has_attributes(type(value)) and not isinstance(value, tuple):
                self.samplers[path] = value

    def read(self) -> State:
        whole = [(holder, None) for holder in [*self.generators.values(), *self._containers]]
        return state_of(_read(*place) for place in [*whole, *self._attributes()])

    def find_changed(self, before: State) -> State:
        """The cells of `before` that now have another content, and the attributes that it lacks."""
        added = [Cell(holder, name, _ABSENT) for holder, name in self._attributes() if (id(holder), name) not in before]
        return state_of([*filter(_differs, before.values()), *added])

    def _attributes(self) -> list[tuple[Any, str]]:
        return [(sampler, name) for sampler in self.samplers.values() for name in vars(sampler)]


def state_of(cells: Iterable[Cell]) -> State:
    return {(id(cell.holder), cell.name): cell for cell in cells}


def read_again(state: State) -> State:
    return {key: _read(cell.holder, cell.name) for key, cell in state.items()}


def write(state: State) -> None:
    for holder, name, content in state.values():
        if name is not None:
            vars(holder)[name] = content
            if content is _ABSENT:
                del vars(holder)[name]
        elif type(holder) in GENERATORS:
            set_generator_state(holder, content)
        elif isinstance(holder, _CONTAINERS):
            holder.clear()
            add = holder.extend if isinstance(holder, list | deque) else holder.update
            add(content)
        else:
            holder[...] = content


@contextmanager
def written(state: State) -> Iterator[None]:
    before = read_again(state)
    write(state)
    try:
        yield
    finally:
        write(before)


def _read(holder: Any, name: str | None) -> Cell:
    if name is not None:
        return Cell(holder, name, vars(holder).get(name, _ABSENT))
    if type(holder) in GENERATORS:
        return Cell(holder, None, generator_state(holder))
    if isinstance(holder, _CONTAINERS):
        return Cell(holder, None, dict(holder) if isinstance(holder, dict) else list(holder))
    return Cell(holder, None, holder.clone() if isinstance(holder, torch.Tensor) else holder.copy())


def _differs(cell: Cell) -> bool:
    holder, name, content = cell
    if name is not None:
        return vars(holder).get(name, _ABSENT) is not content
    if type(holder) in GENERATORS:
        return bool(generator_state(holder) != content)
    if isinstance(holder, _CONTAINERS):
        return len(holder) != len(content) or any(map(operator.is_not, _items(holder), _items(content)))
    return not holder.equal(content) if isinstance(holder, torch.Tensor) else holder.tobytes() != content.tobytes()


def _items(container: Any) -> Iterable[Any]:
    return itertools.chain(container, container.values() if isinstance(container, dict) else ())


def _is_array(value: Any) -> bool:
    """Not a memory map, which may be larger than the memory."""
    if type(value) is np.ndarray:
        return bool(value.flags.writeable)
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.requires_grad


def _is_sampler(value: Any) -> bool:
    """Many derive from no base class."""
    is_other = isinstance(value, Dataset | torch.nn.Module) or hasattr(type(value), "__getitem__")
    return isinstance(value, Sampler) or (isinstance(value, Iterable) and not is_other)
