"""NumPy's scalars may turn up in state at any step, as from a schedule that calls `np.cos`, and would not load.

They are stored as Python's, with their types beside them: a `float32` that came back as a `float` would round
otherwise than it does on the other members.
"""

import itertools
from typing import Any

import numpy as np

from reknit.training.nested import map_leaves

_LEAVES = (int, float, complex, str, bytes, np.generic, set)
"""A set is one leaf, since its order may differ when it comes back."""


def to_python(state: Any) -> tuple[Any, dict[int, str]]:
    """The state without NumPy's scalars, and their types by place. Keys and members of sets lose theirs."""
    types: dict[int, str] = {}
    places = itertools.count()

    def convert(leaf: Any) -> Any:
        place = next(places)
        if isinstance(leaf, np.generic):
            types[place] = leaf.dtype.str
        return set(map(as_python, leaf)) if type(leaf) is set else as_python(leaf)

    return map_leaves(convert, state, _LEAVES, change_key=as_python), types


def to_numpy(state: Any, types: dict[int, str]) -> Any:
    places = itertools.count()

    def convert(leaf: Any) -> Any:
        dtype = types.get(next(places))
        return np.array(leaf, dtype)[()] if dtype else leaf

    return map_leaves(convert, state, _LEAVES) if types else state


def as_python(value: Any) -> Any:
    """For a key or a member of a set, which stays equal and keeps its hash."""
    if type(value) is tuple:
        return tuple(map(as_python, value))
    return value.item() if isinstance(value, np.generic) else value
