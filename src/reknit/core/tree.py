"""The one order in which exact mode adds a step's micro-batches.

The tree pairs leaves 0 and 1, 2 and 3, then those pairs, and so on; whatever has no partner moves up. It depends
on the number of leaves alone, so the sum does not depend on who computed which.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class TreeSum(Generic[T]):
    """Takes adjacent subtrees from left to right, and adds each pair of siblings as soon as it is complete."""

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


def subtrees(block: range, leaves: int) -> list[range]:
    """The whole subtrees that a member is left with when it has added up a contiguous block of leaves."""
    tree = TreeSum[None](leaves, lambda left, right: None)
    for leaf in block:
        tree.push(range(leaf, leaf + 1), None)
    return [span for span, _ in tree.subtrees]


def most_held(share: int) -> int:
    """The most subtrees that wait while a member computes a block of `share` leaves, wherever the block begins.

    Their sizes rise and then fall, so a rising and b falling ones take at least (2^a - 1) + (2^b - 1) leaves.
    """
    done = max(share - 1, 0)
    return max(rising + _log2(done - (1 << rising) + 2) for rising in range(_log2(done + 1) + 1))


def most_held_in_any_world(leaves: int, min_members: int) -> int:
    """The same for any member of a world of at least `min_members`."""
    if min_members == 1:  # A lone member's block begins at leaf 0, where the sizes only fall.
        return max(_log2(leaves), most_held_in_any_world(leaves, 2))
    return most_held(-(-leaves // min_members))


def _log2(number: int) -> int:
    return number.bit_length() - 1
