"""Sums one bucket over a step's micro-batches in the fixed order of `core.tree`, whoever computed them."""

import torch
from torch import Tensor

from reknit.core.placement import block_partition
from reknit.core.tree import TreeSum, subtrees
from reknit.training.buckets import Bucket
from reknit.training.group import Group


class ExactSum:
    """Each micro-batch leaves its own gradient in the bucket. `reduce` leaves the whole step's there."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._spares: list[Tensor] = []
        self._blocks, self._block, self._next_leaf = [range(0)], range(0), 0
        self._tree = TreeSum(0, self._add)

    def begin(self, group: Group, leaves: int) -> None:
        for _, tensor in self._tree.subtrees:
            self._recycle(tensor)
        self._blocks = list(block_partition(range(group.size), leaves).values())
        self._block = self._blocks[group.rank]
        self._tree, self._next_leaf = TreeSum(leaves, self._add), self._block.start

    def absorb(self, leaf: int) -> None:
        """Take the bucket's content as this leaf, which frees the bucket for the next."""
        self._skip_to(leaf)
        span, flat = range(leaf, leaf + 1), self._bucket.flat
        needs_copy = not self._tree.completes_pair(span) and span.stop < self._block.stop
        self._tree.push(span, self._spare().copy_(flat) if needs_copy else flat)
        self._next_leaf = span.stop

    def reduce(self, group: Group) -> None:
        """Members swap slices of their subtrees, finish the tree for a slice each, and begin to share the slices."""
        self._skip_to(self._block.stop)
        flat, own = self._bucket.flat, [tensor for _, tensor in self._tree.subtrees]
        if group.size == 1:
            flat.copy_(own[0])
            return
        slices = list(block_partition(range(group.size), len(flat)).values())
        leaves, width = self._blocks[-1].stop, len(slices[group.rank])
        spans = [subtrees(block, leaves) for block in self._blocks]
        received: dict[range, Tensor] = {}
        for nth in range(max(map(len, spans))):
            senders = [each[nth] for each in spans if nth < len(each)]
            into = flat.new_empty(len(senders), width)
            received.update(zip(senders, into, strict=True))
            into_sizes = [width * (nth < len(each)) for each in spans]
            sizes = [len(part) * (nth < len(own)) for part in slices]
            group.all_to_all(into.view(-1), own[nth] if nth < len(own) else flat[:0], into_sizes, sizes)
        group.wait()

        tree = TreeSum(leaves, Tensor.add_)
        for span in sorted(received, key=lambda span: span.start):
            tree.push(span, received[span])
        parts = flat.split([len(part) for part in slices])  # type: ignore[no-untyped-call]
        parts[group.rank].copy_(tree.subtrees[0][1])
        for rank, part in enumerate(parts):
            if len(part):
                group.broadcast(part, rank)

    def _skip_to(self, leaf: int) -> None:
        """A micro-batch that left this bucket alone counts as zeros. Leaving it out would change the tree."""
        for skipped in range(self._next_leaf, leaf):
            self._tree.push(range(skipped, skipped + 1), self._spare().zero_())
        self._next_leaf = leaf

    def _add(self, left: Tensor, right: Tensor) -> Tensor:
        self._recycle(right)
        return left.add_(right)

    def _spare(self) -> Tensor:
        return self._spares.pop() if self._spares else torch.empty_like(self._bucket.flat)

    def _recycle(self, tensor: Tensor) -> None:
        if tensor is not self._bucket.flat:
            self._spares.append(tensor)
