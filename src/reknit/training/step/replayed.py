"""Side effects of a training step that must count once for every micro-batch, such as `self.outputs.append(loss)`.

A member computes only some micro-batches, and may compute one twice. So what each one does is taken back at once. When
the step has committed, every member repeats what all of them did, in their order.
"""

import operator
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Protocol

import torch
from torch import Tensor

from reknit.training.state import codec
from reknit.training.state.checksums import checksums

Path = tuple[Any, ...]
_DEPTH, _WIDTH = 3, 256
"""How deep and how wide the dicts may be that are searched for lists."""
_ABSENT = object()


class Replayed(Protocol):
    def set_aside(self) -> AbstractContextManager[Any]:
        """Encloses one micro-batch. It gives a list or a dict, which afterwards holds what the block has done."""

    def add(self, done: list[Any]) -> None:
        """Repeat what `set_aside` has collected for each micro-batch, on whichever member."""


class Tallies:
    """What is appended to the lists among an object's attributes, and added to the numbers that `sums` names.

    A list that the step itself makes may be a constant, or the start of a collection. If every micro-batch makes the
    same, it is kept once, and the others' copies are added only when a later micro-batch adds to it. A list that
    replaces one with other items is an ordinary attribute, and is left alone.
    """

    def __init__(self, owner: object, device: torch.device, sums: Collection[str] = ()) -> None:
        self._attributes = vars(owner)
        self._device = device
        self._sums = sums
        self._repeats: dict[Path, tuple[list[Any], int, list[Any]]] = {}
        """For each list that was kept once: that list, its length then, and the items of the other copies."""

    @contextmanager
    def set_aside(self) -> Iterator[dict[Path, tuple[str, Any]]]:
        before = dict(self._walk(self._attributes, ()))
        lengths = {path: len(value) for path, (_, value) in before.items() if isinstance(value, list | dict)}
        for path, (holder, value) in before.items():
            if self._is_sum(path, value):
                holder[path[-1]] = value * 0
        done: dict[Path, tuple[str, Any]] = {}
        try:
            yield done
        finally:  # With a sharded model, a fault cuts an evaluation's batch short.
            for path, (holder, value) in self._walk(self._attributes, ()):
                with suppress(codec.Unstorable):  # What cannot travel stays where it is.
                    old = before[path][1] if path in before else _ABSENT
                    done |= self._take_back(path, holder, value, old, lengths.get(path, 0))

    def add(self, done: list[dict[Path, tuple[str, Any]]]) -> None:
        for path in dict.fromkeys(path for each in done for path in each):
            holder = self._attributes
            key = path[-1]
            for above in path[:-1]:
                holder = holder.setdefault(above, {})
            changes = [(each[path][0], codec.decode(each[path][1], self._device)) for each in done if path in each]
            if made := [value for kind, value in changes if kind == "made"]:
                holder[key] = self._merge(path, [holder[key], *made] if holder.get(key) else made)
            for kind, value in changes:
                if kind == "appended":
                    holder[key] += self._take_repeats(path, holder[key]) + value
                elif kind == "added":
                    holder[key] = holder.get(key, 0) + value

    def _merge(self, path: Path, made: list[Any]) -> Any:
        first, *others = made
        if isinstance(first, dict):
            for key in dict.fromkeys(key for each in made for key in each):
                first[key] = self._merge((*path, key), [each[key] for each in made if key in each])
        elif isinstance(first, list):
            rest = self._take_repeats(path, first) + [item for each in others for item in each]
            if len(set(checksums(dict(enumerate(made))).values())) == 1:
                self._repeats[path] = first, len(first), rest
            else:
                first += rest
        return first

    def _take_repeats(self, path: Path, items: list[Any]) -> list[Any]:
        """There are none if the script has since emptied or replaced the list."""
        kept, length, rest = self._repeats.pop(path, (items, 0, []))
        return rest if kept is items and len(items) == length else []

    def _take_back(self, path: Path, holder: dict[Any, Any], value: Any, old: Any, length: int) -> dict[Path, Any]:
        key = path[-1]
        if self._is_sum(path, value):
            holder[key] = value * 0 if old is _ABSENT else old
            return {path: ("added", codec.encode(value))}
        if isinstance(value, list) and isinstance(old, list) and (value is old or _begins_with(value, old)):
            tail = codec.encode(value[length:])
            del value[length:]
            return {path: ("appended", tail)} if tail else {}
        was_empty = old is None or old is _ABSENT or (isinstance(old, list | dict) and not length)
        if value is not old and was_empty and _has_list(value) and path[0] not in self._sums:
            made = codec.encode(value)
            holder[key] = old
            if old is _ABSENT:
                del holder[key]
            return {path: ("made", made)}
        return {}

    def _walk(self, holder: dict[Any, Any], above: Path) -> Iterator[tuple[Path, tuple[dict[Any, Any], Any]]]:
        """A dict that is taken out of its holder meanwhile is not searched."""
        for key, value in list(holder.items()):
            yield (path := (*above, key)), (holder, value)
            if holder.get(key) is value and isinstance(value, dict) and len(value) <= _WIDTH and len(path) < _DEPTH:
                yield from self._walk(value, path)

    def _is_sum(self, path: Path, value: Any) -> bool:
        return path[0] in self._sums and isinstance(value, int | float | Tensor)


def _begins_with(new: list[Any], old: list[Any]) -> bool:
    """Whether `new` only adds to `old`, as after `self.rows = self.rows + [row]`."""
    return 0 < len(old) <= len(new) and all(map(operator.is_, old, new))


def _has_list(value: Any) -> bool:
    return isinstance(value, list) or (
        isinstance(value, dict) and any(isinstance(each, list) for each in value.values())
    )
