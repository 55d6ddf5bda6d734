"""Which members own which shards. A *shard* is all that a sharded job keeps of one parameter, and is never split.

Every member works out the same placement, from who holds what now. Shards are known by their number.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

Holders = Sequence[Sequence[int]]
"""For each shard, the workers that have it."""

_SLACK = 1.03
"""A member may have this much more than the mean before shards move for the sake of balance."""


class Move(NamedTuple):
    shard: int
    sender: int
    receiver: int


def place(
    sizes: Sequence[int], holders: Holders, machines: Mapping[int, int], copies: int, capacity: float = math.inf
) -> list[list[int]]:
    """Give each shard `copies` owners among the workers in `machines`, which has each one's machine.

    In the order of their importance: no worker has more bytes than `capacity`, a shard's owners are on different
    machines, the workers have equally many bytes, and shards stay where they are. Placing the result moves nothing.
    """
    placement = _Placement(sizes, holders, machines, copies, capacity)
    placement.fill()
    while placement.spread() | placement.balance():
        pass
    return placement.owners


def trim(sizes: Sequence[int], holders: Holders, machines: Mapping[int, int], copies: int) -> list[list[int]]:
    """As `place`, for a moment at which nothing can move. It only drops copies that are too many."""
    return _Placement(sizes, holders, machines, copies, math.inf).owners


def choose_one(sizes: Sequence[int], holders: Holders) -> list[int]:
    """For each shard one of its holders, to send it or to save it, such that all have about as much to do."""
    chosen, loads = [0] * len(sizes), Counter[int]()
    for shard in _largest_first(sizes):
        chosen[shard] = min(holders[shard], key=lambda worker: (loads[worker], worker))
        loads[chosen[shard]] += sizes[shard]
    return chosen


def moves(sizes: Sequence[int], holders: Holders, owners: Holders) -> list[Move]:
    """The copies that it takes to get from `holders` to `owners`, in the order of the shards."""
    receivers = [[worker for worker in new if worker not in old] for old, new in zip(holders, owners, strict=True)]
    senders = choose_one([size * len(each) for size, each in zip(sizes, receivers, strict=True)], holders)
    return [Move(shard, senders[shard], worker) for shard, each in enumerate(receivers) for worker in each]


def loads(sizes: Sequence[int], holders: Holders) -> Counter[int]:
    """The bytes of each worker."""
    total = Counter[int]()
    for size, workers in zip(sizes, holders, strict=True):
        total.update(dict.fromkeys(workers, size))
    return total


def fewest_workers(sizes: Sequence[int], copies: int, capacity: float, divided: int = 0) -> int | None:
    """How many it takes for the shards to fit, beside `divided` bytes that all share evenly. None if no number will."""
    largest, total = max(sizes, default=0), sum(sizes)
    if largest >= capacity:
        return None
    count = 1
    while True:
        room = capacity - divided / count
        if max(largest, min(copies, count) * total / count) <= room:
            owners = place(sizes, [()] * len(sizes), dict.fromkeys(range(count), 0), copies, room)
            if max(loads(sizes, owners).values(), default=0) <= room:
                return count
        count += 1


class _Placement:
    def __init__(
        self, sizes: Sequence[int], holders: Holders, machines: Mapping[int, int], copies: int, capacity: float
    ) -> None:
        """It begins with the present holders, up to `copies` of them."""
        self._sizes, self._machines, self._capacity = sizes, machines, capacity
        self._copies = min(copies, len(machines))
        self._mean = self._copies * sum(sizes) / len(machines)
        self.owners: list[list[int]] = [[] for _ in sizes]
        self._loads = dict.fromkeys(sorted(machines), 0)
        self._shards: dict[int, set[int]] = {worker: set() for worker in machines}
        present = [[worker for worker in each if worker in machines] for each in holders]
        # Where there is a choice it comes last, once the loads are known.
        for shard in sorted(_largest_first(sizes), key=lambda shard: len(present[shard]) > self._copies):
            for _ in range(min(self._copies, len(present[shard]))):
                self._add(shard, self._best_for(shard, present[shard]))

    def fill(self) -> None:
        for shard in _largest_first(self._sizes):
            while len(self.owners[shard]) < self._copies:
                self._add(shard, self._best_for(shard, self._loads))

    def spread(self) -> bool:
        """Part the owners that share a machine, where another has room. Returns whether anything has moved."""
        has_moved = False
        for shard, owners in enumerate(self.owners):
            crowded = [worker for worker in owners if self._has_neighbour(shard, worker)]
            if crowded and len(owners) < len(self._loads):
                new = self._best_for(shard, self._loads)
                if self._has_room(shard, new) and not self._has_neighbour(shard, new):
                    self._move(shard, max(crowded, key=self._loads.__getitem__), new)
                    has_moved = True
        return has_moved

    def balance(self) -> bool:
        """Relieve the workers that have too much. Returns whether anything has moved."""
        has_moved = False
        for worker in sorted(self._loads, key=self._loads.__getitem__, reverse=True):
            while self._loads[worker] > min(_SLACK * self._mean, self._capacity) and self._relieve(worker):
                has_moved = True
        return has_moved

    def _relieve(self, heavy: int) -> bool:
        """Each move narrows the gap between two workers, or ends in less over capacity. So the moves come to an end."""
        sizes, loads = self._sizes, self._loads
        for may_crowd in (False, True) if loads[heavy] > self._capacity else (False,):
            for light in sorted(loads, key=loads.__getitem__):
                movable = [
                    shard
                    for shard in self._shards[heavy] - self._shards[light]
                    if 0 < sizes[shard] < loads[heavy] - loads[light]
                    and (self._has_room(shard, light) if may_crowd else not self._crowds(shard, heavy, light))
                ]
                if movable:
                    wanted = min(loads[heavy] - self._mean, self._mean - loads[light])
                    self._move(min((abs(sizes[shard] - wanted), shard) for shard in movable)[1], heavy, light)
                    return True
        return False

    def _best_for(self, shard: int, workers: Iterable[int]) -> int:
        def drawbacks(worker: int) -> tuple[bool, bool, int, int]:
            return not self._has_room(shard, worker), self._has_neighbour(shard, worker), self._loads[worker], worker

        return min((worker for worker in workers if worker not in self.owners[shard]), key=drawbacks)

    def _has_room(self, shard: int, worker: int) -> bool:
        return self._loads[worker] + self._sizes[shard] <= self._capacity

    def _has_neighbour(self, shard: int, worker: int) -> bool:
        """Whether another owner of the shard is on this worker's machine."""
        return any(self._machines[other] == self._machines[worker] for other in self.owners[shard] if other != worker)

    def _crowds(self, shard: int, old: int, new: int) -> bool:
        """Whether that move would leave the shard on fewer machines."""
        is_elsewhere = self._machines[old] != self._machines[new]
        return is_elsewhere and self._has_neighbour(shard, new) and not self._has_neighbour(shard, old)

    def _add(self, shard: int, worker: int) -> None:
        self.owners[shard] = sorted([*self.owners[shard], worker])
        self._shards[worker].add(shard)
        self._loads[worker] += self._sizes[shard]

    def _move(self, shard: int, old: int, new: int) -> None:
        self.owners[shard].remove(old)
        self._shards[old].remove(shard)
        self._loads[old] -= self._sizes[shard]
        self._add(shard, new)


def _largest_first(sizes: Sequence[int]) -> list[int]:
    return sorted(range(len(sizes)), key=lambda shard: -sizes[shard])
