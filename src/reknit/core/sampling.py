"""Which samples a step takes, and with which random numbers.

All of it is a pure function of the seed and a cursor. Checkpoints hold only those two, so every value computed
here is part of their format: a change would reorder the data of resumed jobs.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reknit.core.partition import mix64, mix64_each

_BLOCK = 4096
_FEISTEL_ROUNDS = 6


class Purpose(IntEnum):
    """Keeps the random numbers of different uses apart."""

    SHUFFLE = 1
    ORDER = 2
    SAMPLE = 3
    MICRO_BATCH = 4
    COLLATE = 5
    BEFORE_STEP = 6
    AFTER_STEP = 7
    AFTER_LOOP = 8
    EVALUATION = 9
    EPOCH = 10
    PASS = 11
    LOOP = 12
    PARAMETER_INIT = 13


def derive_seed(seed: int, purpose: Purpose, *numbers: int) -> int:
    state = mix64(mix64(seed) ^ purpose)
    for number in numbers:
        state = mix64(state ^ number)
    return state


def shuffled(seed: int, epoch: int, length: int, positions: range) -> list[int]:
    """The indices at `positions` of an epoch's permutation of `range(length)`, in constant memory."""
    key = derive_seed(seed, Purpose.SHUFFLE, epoch)
    indices: list[int] = []
    for first in range(positions.start - positions.start % _BLOCK, positions.stop, _BLOCK):
        indices += _block(key, length, first)[max(positions.start - first, 0) : positions.stop - first]
    return indices


@lru_cache(maxsize=4)
def _block(key: int, length: int, first: int) -> list[int]:
    positions = np.arange(first, min(first + _BLOCK, length), dtype=np.uint64)
    if length <= _BLOCK:
        # A Feistel network mixes a few bits poorly, and so few positions can simply be sorted by a hash.
        return list(np.argsort(mix64_each(positions ^ np.uint64(key)), kind="stable").tolist())
    half_bits = ((length - 1).bit_length() + 1) // 2
    indices = _feistel(positions, key, half_bits)
    # The network permutes a power of four. Following each cycle until it is back in range permutes `length`.
    while (outside := indices >= length).any():
        indices[outside] = _feistel(indices[outside], key, half_bits)
    return list(indices.tolist())


def _feistel(values: NDArray[np.uint64], key: int, half_bits: int) -> NDArray[np.uint64]:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for _ in range(_FEISTEL_ROUNDS):
        key = mix64(key)
        left, right = right, left ^ (mix64_each(right ^ np.uint64(key)) & mask)
    return np.asarray((left << shift) | right)


class Cursor(NamedTuple):
    """The first position that no committed step has taken."""

    epoch: int = 0
    offset: int = 0


class Span(NamedTuple):
    """Consecutive positions of one epoch's order."""

    epoch: int
    positions: range


def take(
    cursor: Cursor, count: int, length_of: Callable[[int], int], *, wrap: bool, least_left: int = 1
) -> tuple[list[Span], Cursor]:
    """The next `count` positions, and the cursor after them.

    With `wrap` they run on into later epochs. Otherwise they stop at the epoch's end, and the cursor skips what is
    left of an epoch if that is less than `least_left`.
    """
    spans, (epoch, offset), wanted = [], cursor, count
    while True:
        length = length_of(epoch)
        stop = min(offset + wanted, length)
        spans.append(Span(epoch, range(offset, stop)))
        wanted -= stop - offset
        used_up = stop == length or (not wrap and length - stop < least_left)
        epoch, offset = (epoch + 1, 0) if used_up else (epoch, stop)
        if not (wrap and wanted):
            return spans, Cursor(epoch, offset)


def cut(spans: list[Span], start: int, stop: int) -> list[Span]:
    """The positions from the `start`th to before the `stop`th of those in `spans`."""
    pieces = []
    for epoch, positions in spans:
        if piece := positions[max(start, 0) : max(stop, 0)]:
            pieces.append(Span(epoch, piece))
        start, stop = start - len(positions), stop - len(positions)
    return pieces


class Route(NamedTuple):
    """What one lane of a stream reads in an epoch: every `stride`th sample from `first`, of each of `shards`."""

    shards: list[int]
    first: int
    stride: int


def lane_route(shard_order: list[int], lanes: int, lane: int) -> Route:
    shards = len(shard_order)
    if lanes <= shards:
        return Route(shard_order[lane::lanes], 0, 1)
    first, place = divmod(lane, shards)
    return Route([shard_order[place]], first, len(range(place, lanes, shards)))
