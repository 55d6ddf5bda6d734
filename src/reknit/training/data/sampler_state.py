"""Finds what a sampler is made of, and what it has changed in itself, so that it can be set back and forth.

A sampler may count its epochs, shuffle its own list or draw from its own generator. Copying it whole would copy the
dataset too, and would miss the script's later changes. So its state is handled as *cells*, which are written in place.
"""

import itertools
import json
import operator
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler

_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_CONTAINERS = (list, dict, set, deque)
_LEAVES = frozenset([int, float, bool, str, type(None), np.int32, np.int64])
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
        """Each comes before those that it wraps."""
        self.generators: dict[str, Any] = {}
        self._containers: list[Any] = []
        queue, seen = [("sampler", sampler)], {id(dataset)} - {id(sampler)}
        for path, value in queue:
            if id(value) in seen:
                continue
            seen.add(id(value))
            if type(value) in _GENERATORS:
                self.generators[f"{path}:{type(value).__module__}"] = value
            elif isinstance(value, (*_CONTAINERS, tuple)):
                self._containers += [] if isinstance(value, tuple) else [value]
                items = value.values() if isinstance(value, dict) else value
                if not _LEAVES.issuperset(map(type, items)):
                    queue += [(f"{path}[{at}]", item) for at, item in enumerate(items)]
            elif _is_array(value):
                self._containers.append(value)
            elif hasattr(value, "__dict__") and (value is sampler or _is_sampler(value)):
                self.samplers[path] = value
                queue += [(f"{path}.{name}", item) for name, item in vars(value).items()]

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
        elif type(holder) in _GENERATORS:
            _set_generator(holder, json.loads(content))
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


def generator_state(generator: Any) -> str:
    """As JSON. Checkpoints hold it."""
    if isinstance(generator, torch.Generator):
        return json.dumps(generator.get_state().numpy().tobytes().hex())
    if isinstance(generator, random.Random):
        return json.dumps(generator.getstate())
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return json.dumps(state, default=np.ndarray.tolist)


def _set_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def _read(holder: Any, name: str | None) -> Cell:
    if name is not None:
        return Cell(holder, name, vars(holder).get(name, _ABSENT))
    if type(holder) in _GENERATORS:
        return Cell(holder, None, generator_state(holder))
    if isinstance(holder, _CONTAINERS):
        return Cell(holder, None, dict(holder) if isinstance(holder, dict) else list(holder))
    return Cell(holder, None, holder.clone() if isinstance(holder, torch.Tensor) else holder.copy())


def _differs(cell: Cell) -> bool:
    holder, name, content = cell
    if name is not None:
        return vars(holder).get(name, _ABSENT) is not content
    if type(holder) in _GENERATORS:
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
