"""The indices that a script's `order=` gives for each epoch."""

import operator
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from reknit.core.order import Purpose, derive_seed
from reknit.errors import UsageError
from reknit.training.seeds import randomness_kept, seed_all

_PROBES = 4096
"""How many of an epoch's indices go into its fingerprint. An order may be lazy, and have billions."""


class Epoch(NamedTuple):
    indices: Any
    fingerprint: int


def ask_each_epoch(order: Callable[[int], Iterable[int]], seed: int, device: torch.device) -> Callable[[int], Epoch]:
    @lru_cache(maxsize=3)
    def ask(epoch: int) -> Epoch:
        with randomness_kept(device):
            seed_all(derive_seed(seed, Purpose.ORDER, epoch), device)
            indices = _own_copy(order(epoch))
        if not (length := len(indices)):
            raise UsageError(f"order({epoch}) returned no indices")
        probes = (indices[position] for position in range(0, length, -(-length // _PROBES)))
        try:
            return Epoch(indices, zlib.crc32(str([length, *map(operator.index, probes)]).encode()))
        except TypeError:
            raise UsageError(
                f"order({epoch}) must return integers, but the first is a {type(indices[0]).__name__}. "
                "Flatten a batch sampler with itertools.chain.from_iterable"
            ) from None

    return ask


def require_same_orders(first: dict[int, int], second: dict[int, int]) -> None:
    for epoch in first.keys() & second.keys():
        if first[epoch] != second[epoch]:
            raise UsageError(
                f"order({epoch}) has given two different orders, so samples would be repeated and skipped. It must "
                "depend on the epoch alone: shuffle a fresh list, with the global generators or one seeded by the epoch"
            )


def _own_copy(indices: Any) -> Any:
    """A script may shuffle the same list again for the next epoch, while this one is still in use."""
    if isinstance(indices, torch.Tensor):
        return indices.cpu().numpy().copy()
    if isinstance(indices, np.ndarray):
        return indices.copy() if indices.flags.writeable else indices
    is_lazy = isinstance(indices, Sequence) and not isinstance(indices, list)
    return indices if is_lazy else list(indices)  # A sampler draws its random numbers only now.
