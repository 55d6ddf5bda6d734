"""Collects what a training step appends to lists, as in `self.outputs.append(loss)`, from every micro-batch.

A member computes only some micro-batches, and may compute one twice. So each one's additions are taken back at once,
and when the step has committed, every member makes those of all micro-batches, in their order.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from reknit.frameworks.carried import is_plain_data, pack_arrays, unpack_arrays

Path = tuple[Any, ...]
_DEPTH, _WIDTH = 3, 256
"""Of the dicts that are searched for lists."""


class Tallies:
    def __init__(self, owner: object, sums: Collection[str] = ()) -> None:
        """The numbers in the attributes that `sums` names are added up too."""
        self._attributes, self._sums = vars(owner), sums

    @contextmanager
    def set_aside(self, additions: dict[Path, Any]) -> Iterator[None]:
        """What the block adds goes into `additions`, for `add`."""
        before = {}
        for path, holder, value in self._find():
            before[path] = len(value) if isinstance(value, list) else value
            if not isinstance(value, list):
                holder[path[-1]] = value * 0
        try:
            yield
        finally:  # With a sharded model, a fault cuts an evaluation's batch short.
            for path, holder, value in self._find():
                if not isinstance(value, list):
                    additions[path], holder[path[-1]] = value, before.get(path, value * 0)
                elif (tail := value[before.get(path, 0) :]) and is_plain_data(tail):
                    additions[path] = pack_arrays(tail)
                    del value[-len(tail) :]

    def add(self, additions: dict[Path, Any]) -> None:
        for (*keys, last), value in additions.items():
            holder = self._attributes
            for key in keys:
                holder = holder.setdefault(key, {})
            if isinstance(value, list):
                holder.setdefault(last, []).extend(unpack_arrays(value))
            else:
                holder[last] = holder.get(last, 0) + value

    def _find(self) -> list[tuple[Path, dict[Any, Any], Any]]:
        found, holders = [], list[tuple[Path, dict[Any, Any]]]([((), self._attributes)])
        for above, holder in holders:
            for key, value in holder.items():
                path = (*above, key)
                if isinstance(value, list) or (path[0] in self._sums and isinstance(value, int | float | Tensor)):
                    found.append((path, holder, value))
                elif isinstance(value, dict) and 0 < len(value) <= _WIDTH and len(path) < _DEPTH:
                    holders.append((path, value))
        return found
