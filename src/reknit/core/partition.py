"""Who computes what: how work is split among the members, and the order in which exact mode adds it up."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_MASK = 2**64 - 1
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)

# Weights are computed this many at a time, which bounds memory and keeps the work in the processor's cache.
_WEIGHTS_PER_PASS = 8192
T = TypeVar("T")


Assignment = tuple[Sequence[int], ...]
"""For each rank, the positions of its micro-batches among those of the round."""


class WorkSplit(NamedTuple):
    """Decides which member computes which micro-batches. Every round takes its assignment from here."""

    members: tuple[int, ...]
    hashed: bool = False
    """Keep as many as possible with the same member when the group changes, in place of contiguous blocks."""
    in_turn: bool = False
    """Deal them out like cards, so that the members together compute them nearly in their order."""
    paces: tuple[float, ...] = ()
    """For each working member, how long a micro-batch takes it. If given, the sizes of the blocks follow these."""
    is_bounded: bool = False
    """No block exceeds `largest_share`."""
    idle: tuple[int, ...] = ()
    """The members that get nothing."""
    cut_for: tuple[float, ...] = ()
    """With `rebatch`, outside exact mode: the pace of each member for which the step is cut into micro-batches."""

    @property
    def working(self) -> "WorkSplit":
        """The same split without the idle members, which gives the others the same shares."""
        if not self.idle:
            return self
        return self._replace(members=tuple(each for each in self.members if each not in self.idle), idle=())

    def assign(self, micro_batches: int) -> Assignment:
        return _assign(self, micro_batches)


@lru_cache(maxsize=8)
def _assign(split: WorkSplit, micro_batches: int) -> Assignment:
    if split.idle:
        working = dict(zip(split.working.members, split.working.assign(micro_batches), strict=True))
        return tuple(working.get(member, range(0)) for member in split.members)
    if split.paces:
        sizes = share_sizes(split.paces, micro_batches, is_bounded=split.is_bounded)
        return tuple(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(sizes)])))
    if split.in_turn:
        return tuple(range(rank, micro_batches, len(split.members)) for rank in range(len(split.members)))
    shares = (hashed_assignment if split.hashed else block_partition)(split.members, micro_batches)
    return tuple(shares[member] for member in split.members)


def share_sizes(paces: Sequence[float], micro_batches: int, *, is_bounded: bool) -> list[int]:
    """The sizes with which the last member finishes soonest. Equal paces give those of `block_partition`."""
    sizes, limit = [0] * len(paces), largest_share(micro_batches, len(paces)) if is_bounded else micro_batches
    next_ends = sorted((pace, rank) for rank, pace in enumerate(paces))
    for _ in range(micro_batches):
        rank = heapq.heappop(next_ends)[1]
        sizes[rank] += 1
        if sizes[rank] < limit:
            heapq.heappush(next_ends, ((sizes[rank] + 1) * paces[rank], rank))
    return sizes


def largest_share(micro_batches: int, members: int) -> int:
    """Half as much again as an even share. Exact mode keeps to this, since it sets memory aside for the worst case."""
    return min(-(-3 * micro_batches // (2 * members)), micro_batches)


def mix64(x: int) -> int:
    """One step of SplitMix64 from the state `x`, taken modulo 2**64."""
    x = (x + _GOLDEN_RATIO) & _MASK
    x = ((x ^ (x >> 30)) * _MULTIPLIERS[0]) & _MASK
    x = ((x ^ (x >> 27)) * _MULTIPLIERS[1]) & _MASK
    return x ^ (x >> 31)


def block_partition(members: Iterable[int], shards: int) -> dict[int, range]:
    """Give the sorted members one contiguous range each. The first `shards % len(members)` get one shard more."""
    ordered = sorted(members)
    if len(set(ordered)) < len(ordered):
        raise ValueError(f"members must be distinct, got {ordered}")
    if shards < 0:
        raise ValueError(f"shards must not be negative, got {shards}")
    if not ordered:
        return {}
    share, extra = divmod(shards, len(ordered))
    edges = [rank * share + min(rank, extra) for rank in range(len(ordered) + 1)]
    return {member: range(edges[rank], edges[rank + 1]) for rank, member in enumerate(ordered)}


def hashed_assignment(members: Iterable[int], shards: int) -> dict[int, list[int]]:
    """Give each member as many shards as `block_partition` does, chosen so that a resize moves few of them.

    This is rendezvous hashing with bounded loads. In ascending order, each shard goes to the member of highest
    weight that still has room; a tie goes to the smaller id.
    """
    import numpy as np  # Here, because supervisors import this module and never place a shard.

    blocks = block_partition(members, shards)
    if not blocks:
        return {}
    room = [len(block) for block in blocks.values()]
    held: list[list[int]] = [[] for _ in blocks]
    has_room = np.array(room, dtype=bool)
    member_keys = np.array([mix64(int(member)) for member in blocks], dtype=np.uint64)
    hashes = mix64_each(np.arange(shards, dtype=np.uint64))
    shard_keys = (hashes << np.uint64(32)) | (hashes >> np.uint64(32))

    stride = max(1, _WEIGHTS_PER_PASS // len(blocks))
    for first in range(0, shards, stride):
        weights = mix64_each(shard_keys[first : first + stride, None] ^ member_keys)
        for shard, rank in enumerate(weights.argmax(axis=1).tolist(), first):
            if not room[rank]:
                (candidates,) = has_room.nonzero()
                rank = candidates[weights[shard - first][candidates].argmax()]
            held[rank].append(shard)
            room[rank] -= 1
            if not room[rank]:
                has_room[rank] = False
    return dict(zip(blocks, held, strict=True))


def window_for_step(windows: int, world_size: int, rank: int, step: int) -> int:
    """The window that `rank` reads in `step` (from 1) when ranks take windows in turn and wrap around."""
    if step < 1:
        raise ValueError(f"steps count from 1, got {step}")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank {rank} is outside a world of {world_size}")
    if windows < world_size:
        raise ValueError(f"{windows} windows are too few for {world_size} ranks")
    return ((step - 1) * world_size + rank) % windows


def mix64_each(states: "NDArray[np.uint64]") -> "NDArray[np.uint64]":
    """`mix64` of every element. Unsigned arrays wrap by themselves, so nothing needs masking."""
    x = states + _GOLDEN_RATIO
    x ^= x >> 30
    x *= _MULTIPLIERS[0]
    x ^= x >> 27
    x *= _MULTIPLIERS[1]
    x ^= x >> 31
    return x


class TreeSum(Generic[T]):
    """Adds values in one fixed binary tree, so that the sum does not depend on who computed which.

    The tree pairs leaves 0 and 1, 2 and 3, then those pairs, and so on. A node with no partner moves up a level.
    Push adjacent subtrees from left to right. Each pair of siblings is added as soon as both are there.
    """

    def __init__(self, leaves: int, add: Callable[[T, T], T]) -> None:
        self._leaves, self._add = leaves, add
        self.subtrees: list[tuple[range, T]] = []

    def push(self, span: range, value: T) -> None:
        while self.completes_pair(span):
            left, left_value = self.subtrees.pop()
            span, value = range(left.start, span.stop), self._add(left_value, value)
        self.subtrees.append((span, value))

    def completes_pair(self, span: range) -> bool:
        if not self.subtrees:
            return False
        left = self.subtrees[-1][0]
        width = 2 * len(left)
        return left.start % width == 0 and span.stop == min(left.start + width, self._leaves)


class UnorderedTreeSum(Generic[T]):
    """The sum of `TreeSum`, for leaves that come in any order. A subtree waits until its sibling is complete."""

    def __init__(self, leaves: int, add: Callable[[T, T], T]) -> None:
        self._leaves, self._add, self._missing = leaves, add, set(range(leaves))
        self._waiting: dict[tuple[int, int], T] = {}
        """The subtrees that wait for their siblings, by their first leaf and their width."""

    def push(self, leaf: int, value: T) -> None:
        self._missing.remove(leaf)
        start, width = leaf, 1
        while width < self._leaves:
            if (sibling := start ^ width) < self._leaves:
                if (sibling, width) not in self._waiting:
                    break
                other = self._waiting.pop((sibling, width))
                value = self._add(value, other) if start < sibling else self._add(other, value)
            start, width = start & ~width, 2 * width
        self._waiting[start, width] = value

    def finish(self, zero: Callable[[], T]) -> T:
        """A leaf that never came counts as `zero()`."""
        for leaf in sorted(self._missing):
            self.push(leaf, zero())
        (total,) = self._waiting.values()
        return total


def subtrees(block: range, leaves: int) -> list[range]:
    """The whole subtrees that a member is left with when it has added up a contiguous block of leaves."""
    tree = TreeSum[None](leaves, lambda left, right: None)
    for leaf in block:
        tree.push(range(leaf, leaf + 1), None)
    return [span for span, _ in tree.subtrees]


def max_partial_sums(share: int) -> int:
    """The most subtrees that wait while a member computes a block of `share` leaves, wherever the block begins.

    Their sizes rise and then fall, so a rising and b falling ones take at least (2^a - 1) + (2^b - 1) leaves.
    """
    done = max(share - 1, 0)
    return max(rising + _log2(done - (1 << rising) + 2) for rising in range(_log2(done + 1) + 1))


def max_partial_sums_in_any_world(leaves: int, min_members: int) -> int:
    """The same for any member of a world of at least `min_members`, at any paces."""
    if min_members == 1:  # A lone member's block begins at leaf 0, where the sizes only fall.
        return max(_log2(leaves), max_partial_sums_in_any_world(leaves, 2))
    return max_partial_sums(largest_share(leaves, min_members))


def _log2(number: int) -> int:
    return number.bit_length() - 1
