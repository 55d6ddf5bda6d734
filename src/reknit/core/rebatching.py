"""`rebatch=True`: cuts a step's samples into micro-batches of about equal cost.

A micro-batch costs its *padded tokens*: the number of its samples times the length of its longest. With the samples
sorted by length, each micro-batch is a run of neighbours, and a run of long samples is a short one. Sorting alone
would be slower than not sorting, since one member would get all the long samples.
"""

import heapq
import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from reknit.core.partition import share_sizes

_OVERHEAD = 0.1
"""What a further micro-batch is taken to cost, as a share of the real tokens in a plain one."""
_PRECISION = 1e-3
_PATIENCE = 2
"""The search for the best number of micro-batches ends after this many that were no better."""


class Piece(NamedTuple):
    """One micro-batch."""

    samples: list[int]
    """Their places in the step, in ascending order."""
    cost: float


@lru_cache(maxsize=64)
def rebatch(lengths: tuple[float, ...], plain_sizes: tuple[int, ...], paces: tuple[float, ...]) -> list[Piece]:
    """The step's micro-batches, in their order. None costs more than the dearest of those with `plain_sizes`.

    `lengths` must be positive. `paces` has each member's time for a unit of cost, and the result suits the shares that
    `WorkSplit` gives those members. Without `paces`, the result is for any members, and has no more micro-batches than
    the plain step.
    """
    edges = itertools.pairwise([0, *itertools.accumulate(plain_sizes)])
    limit = max((stop - start) * max(lengths[start:stop]) for start, stop in edges)
    order = sorted(range(len(lengths)), key=lambda place: -lengths[place])
    descending = [lengths[place] for place in order]
    if paces:
        runs = _best_for(paces, descending, limit, _OVERHEAD * sum(lengths) / len(plain_sizes))
    else:
        runs = _alternating(_cut(descending, len(plain_sizes), limit))
    return [Piece(sorted(order[run.start : run.stop]), run.cost) for run in runs]


class _Run(NamedTuple):
    cost: float
    start: int
    stop: int


def _best_for(paces: Sequence[float], lengths: list[float], limit: float, overhead: float) -> list[_Run]:
    """More micro-batches have less padding and divide more evenly, but each has its overhead."""
    each = -(-len(_fill(lengths, limit)) // len(paces))
    best_time, best = float("inf"), []
    failures = 0
    while failures < _PATIENCE:
        time, runs = _deal(_cut(lengths, each * len(paces), limit), paces, overhead)
        failures = 0 if time < best_time else failures + 1
        if time < best_time:
            best_time, best = time, runs
        each += max(each // 4, 1)
    return best


def _cut(lengths: list[float], count: int, limit: float) -> list[_Run]:
    """At most `count` runs, of which the dearest is as cheap as can be. `limit` must be enough for that many."""
    if count >= len(lengths):
        return [_Run(length, at, at + 1) for at, length in enumerate(lengths)]
    low, high = lengths[-1] / 2, limit
    while high > low * (1 + _PRECISION):
        middle = (low * high) ** 0.5
        low, high = (low, middle) if len(_fill(lengths, middle)) <= count else (middle, high)
    # Runs that were all full would leave little for the last. So only as many are full as it takes.
    fewest, most = 0, count
    while fewest < most:
        full = (fewest + most) // 2
        fewest, most = (fewest, full) if len(_fill(lengths, high, first=full, then=low)) <= count else (full + 1, most)
    return _fill(lengths, high, first=most, then=low)


def _fill(lengths: list[float], capacity: float, *, first: int | None = None, then: float = 0.0) -> list[_Run]:
    """Each run takes what `capacity` allows, and at least one sample. After the `first` runs the capacity is `then`."""
    runs: list[_Run] = []
    start = 0
    while start < len(lengths):
        capacity = then if len(runs) == first else capacity
        stop = min(start + max(int(capacity / lengths[start] + 1e-9), 1), len(lengths))
        runs.append(_Run((stop - start) * lengths[start], start, stop))
        start = stop
    return runs


def _deal(runs: list[_Run], paces: Sequence[float], overhead: float) -> tuple[float, list[_Run]]:
    """Returns when the last member would finish, and the runs in the order of the members' shares."""
    sizes = share_sizes(paces, len(runs), is_bounded=False)
    shares: list[list[_Run]] = [[] for _ in paces]
    mean = sum(run.cost for run in runs) / len(runs)
    # Each begins with the time that its share would take at the mean cost, and the one that is done soonest chooses.
    ends = [(size * (mean + overhead) * paces[rank], rank) for rank, size in enumerate(sizes) if size]
    heapq.heapify(ends)
    last = 0.0
    for run in sorted(runs, reverse=True):
        end, rank = heapq.heappop(ends)
        shares[rank].append(run)
        end += (run.cost - mean) * paces[rank]
        if len(shares[rank]) < sizes[rank]:
            heapq.heappush(ends, (end, rank))
        else:
            last = max(last, end)
    return last, [run for share in shares for run in share]


def _alternating(runs: list[_Run]) -> list[_Run]:
    """The dearest, the cheapest, the second dearest and so on, so that any block of them costs about its share."""
    left = sorted(runs)
    return [left.pop(-1 if at % 2 == 0 else 0) for at in range(len(runs))]
