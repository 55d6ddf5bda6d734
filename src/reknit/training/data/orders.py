"""The script's own order of each epoch, from `order=`."""

import operator
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from reknit.core.sampling import Purpose, derive_seed
from reknit.errors import UsageError
from reknit.training.data.epochs import EpochTaker
from reknit.training.data.same_data import spread
from reknit.training.rng import fork_rng, seed_all

_PROBES = 4096
"""How many of an epoch's indices go into its fingerprint. An order may be lazy, and have billions."""


class EpochOrder(NamedTuple):
    indices: Any
    fingerprint: int


class Orders:
    def __init__(self, order: Callable[[int], Iterable[int]], seed: int, device: torch.device) -> None:
        self._order, self._seed, self._device = order, seed, device
        self.sets_epoch = False
        self.of = lru_cache(maxsize=3)(self._make)
        self.foresee_length = cache(lambda epoch: len(self._make(epoch).indices))
        """This keeps no order, since the script may change what `order` reads before that epoch comes."""

    def _make(self, epoch: int) -> EpochOrder:
        with fork_rng(self._device):
            indices = self._call(epoch)
            if self.sets_epoch and EpochTaker.fits(indices):
                indices = self._call_for_sampler(indices, epoch)
            indices = _own_copy(indices)
        if not (length := len(indices)):
            raise UsageError(f"order({epoch}) returned no indices")
        probes = (indices[position] for position in spread(length, _PROBES))
        try:
            return EpochOrder(indices, zlib.crc32(str([length, *map(operator.index, probes)]).encode()))
        except TypeError:
            raise UsageError(
                f"order({epoch}) must return integers, but the first is a {type(indices[0]).__name__}. "
                "Flatten a batch sampler with itertools.chain.from_iterable"
            ) from None

    def _call(self, epoch: int) -> Any:
        seed_all(derive_seed(self._seed, Purpose.ORDER, epoch), self._device)
        return self._order(epoch)

    def _call_for_sampler(self, sampler: Any, epoch: int) -> Any:
        """A second call shows whether `order` sees to the epoch: it may call `set_epoch`, or make a new sampler."""
        with (taker := EpochTaker(sampler)).noting_calls():
            again = self._call(epoch)
        if again is sampler and taker.scripts_call is None:
            sampler.set_epoch(epoch)
        return again


def _own_copy(indices: Any) -> Any:
    """A script may shuffle the same list again for the next epoch, while this one is still in use."""
    if isinstance(indices, torch.Tensor):
        return indices.cpu().numpy().copy()
    if isinstance(indices, np.ndarray):
        return indices.copy() if indices.flags.writeable else indices
    is_lazy = isinstance(indices, Sequence) and not isinstance(indices, list)
    return indices if is_lazy else list(indices)  # A sampler draws its random numbers only now.
