"""Sums gradients over a step's micro-batches in the fixed order of `core.partition.TreeSum`, whoever computed them.

Each member adds up its own block of micro-batches as far as the tree allows, which leaves it a few subtrees. Then
each bucket takes two collectives, at any world size: one gives every member a slice of all the subtrees, and the
other shares the finished slices.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from reknit.core.partition import Assignment, TreeSum, block_partition, subtrees
from reknit.training.comm.group import Group
from reknit.training.reduce.buckets import Bucket

_WAVE_BYTES = 100 << 20
"""How much gradient a GPU exchanges before the host waits. It needs a few times that in scratch memory."""
_EARLY_WAVES = 16


class ExactSums:
    """Each micro-batch leaves its own gradient in the buckets. `reduce` leaves the whole step's there.

    Fewer members hold more subtrees each. So that a failure cannot make a GPU run out of memory, every step takes what
    the smallest world would: `max_partial_sums` copies of the gradient, and the scratch memory that goes with those.
    """

    def __init__(self, buckets: list[Bucket], max_partial_sums: int) -> None:
        self._sums = {bucket: _BucketSum(bucket) for bucket in buckets}
        self._max_partial_sums = max_partial_sums
        self._leaves = 0
        self._spans: list[list[range]] = []
        """The subtrees that each member ends up with."""
        self._waves: deque[list[Bucket]] = deque()
        """The planned buckets whose second collective has not begun."""
        self._released: dict[Bucket, tuple[list[Tensor], Any]] = {}
        """This member's subtrees, and the event at which a GPU has them."""
        self._received: list[Tensor] = []
        """For those buckets of the first wave whose first collective has begun."""
        self._stream: Any = None

    def reserve(self, buckets: list[Bucket]) -> None:
        """Allocate the copies of those `buckets` that are on a GPU."""
        for bucket in buckets:
            if bucket.parameters[0].is_cuda:
                self._sums[bucket].spares = [torch.empty_like(bucket.flat) for _ in range(self._max_partial_sums)]

    def begin(self, group: Group, assignment: Assignment) -> None:
        """Each member must have one contiguous block of micro-batches, and the blocks must be in rank order."""
        blocks = [range(share[0], share[-1] + 1) if share else range(0) for share in assignment]
        leaves = sum(map(len, blocks))
        self._leaves = leaves
        self._spans = [subtrees(block, leaves) for block in blocks]
        self.plan([], is_early=False)
        for bucket_sum in self._sums.values():
            bucket_sum.begin(blocks[group.rank], leaves)

    def absorb(self, leaf: int, filled: list[Bucket]) -> None:
        """Take these buckets' content as this leaf, which frees them for the next."""
        for bucket in filled:
            self._sums[bucket].absorb(leaf)

    def vacate(self) -> None:
        """Free the buckets of the block's last leaf, for a micro-batch that is not part of the sum."""
        for bucket_sum in self._sums.values():
            bucket_sum.vacate()

    def reduce(self, group: Group, buckets: list[Bucket]) -> None:
        """Sum buckets that were not planned. `group.wait` finishes this."""
        if group.size == 1:
            for bucket in buckets:
                bucket.flat.copy_(self._sums[bucket].finish()[0])
            return
        self.plan(buckets, is_early=False)
        for bucket in buckets:
            self.release(bucket)
        self.advance(group, waits=True)

    def plan(self, buckets: list[Bucket], *, is_early: bool) -> None:
        """Say which buckets are to be summed next, and whether the backward pass is still going on meanwhile."""
        limit = min(sum(bucket.flat.nbytes for bucket in buckets) // _EARLY_WAVES, _WAVE_BYTES)
        self._waves = deque(_waves(buckets, limit if is_early else _WAVE_BYTES))
        self._released = {}
        self._received = []
        self._stream = None
        if is_early and (gpus := [bucket.flat.device for bucket in buckets if bucket.flat.is_cuda]):
            self._stream = _side_stream(gpus[0])
        with self._on_stream():
            self._try_scratch()

    def release(self, bucket: Bucket) -> None:
        """This member has added its last leaf to the bucket."""
        own = self._sums[bucket].finish()
        self._released[bucket] = own, torch.cuda.current_stream().record_event() if self._stream else None

    def advance(self, group: Group, *, waits: bool = False) -> None:
        """Begin the collectives that can begin. Every member does so in the same order, whenever it gets there."""
        with self._on_stream():
            while self._waves:
                for bucket in self._waves[0][len(self._received) :]:
                    if bucket not in self._released:
                        return
                    self._received.append(self._swap_subtrees(group, bucket))
                if waits:
                    group.wait()
                elif not group.is_idle():
                    return
                for bucket in self._waves.popleft():
                    self._share_slices(group, bucket, self._received.pop(0))

    def advance_beside_the_device(self, group: Group) -> None:
        """The host runs far ahead of a GPU, so most of the backward pass is still to come when it gets here."""
        if self._stream:
            computed = torch.cuda.current_stream().record_event()
            while self._waves and not (computed.query() or group.is_broken):
                self.advance(group)
                time.sleep(0)

    def _on_stream(self) -> AbstractContextManager[object]:
        """On the stream of the backward pass, the additions would have to wait for its end."""
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def _try_scratch(self) -> None:
        """The subtrees that are sent, those that arrive, and the last wave's slices. torch's cache keeps the block."""
        if self._waves and (first := self._waves[0][0].flat).is_cuda:
            largest = max(sum(bucket.flat.nbytes for bucket in wave) for wave in self._waves)
            first.new_empty((2 * (self._max_partial_sums + 1) + 1) * largest, dtype=torch.uint8)

    def _swap_subtrees(self, group: Group, bucket: Bucket) -> Tensor:
        """Begin to fetch this member's slice of every subtree. Return where they arrive, one in each row."""
        (own, filled) = self._released.pop(bucket)
        widths = _widths(group, bucket)
        if self._stream:
            self._stream.wait_event(filled)
        if len(own) > 1:
            slices = [subtree.split(widths) for subtree in own]  # type: ignore[no-untyped-call]
            sent = torch.cat([each[rank] for rank in range(group.size) for each in slices])
        else:
            sent = own[0] if own else bucket.flat[:0]
        counts = list(map(len, self._spans))
        width = widths[group.rank]
        into = bucket.flat.new_empty(sum(counts), width)
        group.all_to_all(into.view(-1), sent, [count * width for count in counts], [len(own) * each for each in widths])
        return into

    def _share_slices(self, group: Group, bucket: Bucket, parts: Tensor) -> None:
        tree = TreeSum(self._leaves, Tensor.add_)
        for span, part in zip((span for spans in self._spans for span in spans), parts, strict=True):
            tree.push(span, part)
        own = tree.subtrees[0][1]
        group.all_to_all(bucket.flat.data, own.repeat(group.size), _widths(group, bucket), [len(own)] * group.size)


class _BucketSum:
    """One member's block of leaves. The last stays in the bucket itself, and subtrees before it wait in spares."""

    def __init__(self, bucket: Bucket) -> None:
        self.spares: list[Tensor] = []
        self._bucket = bucket
        self._block = range(0)
        self._next_leaf = 0
        self._tree = TreeSum(0, self._add)

    def begin(self, block: range, leaves: int) -> None:
        for _, tensor in self._tree.subtrees:
            self._recycle(tensor)
        self._block = block
        self._next_leaf = block.start
        self._tree = TreeSum(leaves, self._add)

    def absorb(self, leaf: int) -> None:
        self._skip_to(leaf)
        self._push(self._bucket.flat)

    def vacate(self) -> None:
        if self._tree.subtrees and (last := self._tree.subtrees[-1])[1] is self._bucket.flat:
            self._tree.subtrees[-1] = last[0], self._take_spare().copy_(last[1])

    def finish(self) -> list[Tensor]:
        self._skip_to(self._block.stop)
        return [tensor for _, tensor in self._tree.subtrees]

    def _skip_to(self, leaf: int) -> None:
        """A micro-batch that left this bucket alone counts as zeros. Leaving it out would change the tree."""
        while self._next_leaf < leaf:
            self._push(self._bucket.flat.new_zeros(()))

    def _push(self, value: Tensor) -> None:
        span = range(self._next_leaf, self._next_leaf + 1)
        flat = self._bucket.flat
        if not self._tree.completes_pair(span):
            is_last = span.stop == self._block.stop
            home = flat if is_last else self._take_spare()
            value = home if home is value else home.copy_(value)
        self._tree.push(span, value)
        self._next_leaf = span.stop

    def _take_spare(self) -> Tensor:
        return self.spares.pop() if self.spares else torch.empty_like(self._bucket.flat)

    def _add(self, left: Tensor, right: Tensor) -> Tensor:
        self._recycle(right)
        return left.add_(right)

    def _recycle(self, tensor: Tensor) -> None:
        if tensor is not self._bucket.flat and tensor.dim():
            self.spares.append(tensor)


def _widths(group: Group, bucket: Bucket) -> list[int]:
    """The width of the slice that each member finishes."""
    return [len(part) for part in block_partition(range(group.size), len(bucket.flat)).values()]


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _waves(buckets: list[Bucket], limit: int) -> Iterator[list[Bucket]]:
    """On the CPU a wait is cheap and fresh memory is not, so there each bucket is a wave of its own."""
    wave: list[Bucket] = []
    size = 0
    for bucket in buckets:
        if wave and (bucket.flat.is_cpu or size + bucket.flat.nbytes > limit):
            yield wave
            wave = []
            size = 0
        wave.append(bucket)
        size += bucket.flat.nbytes
    if wave:
        yield wave
