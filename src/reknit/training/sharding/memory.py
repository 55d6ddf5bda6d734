"""How many bytes each shard takes, and so how few workers the job can shrink to."""

import os
from collections.abc import Iterable

import torch
from torch import nn

from reknit.core import placement
from reknit.training.sharding.holdings import Holdings
from reknit.training.sharding.request import parameters_of

_USABLE = 0.9
"""The rest of a device goes to its context, to NCCL and to fragmentation."""
_LEAST_RATIO = 1 / 16
"""An update is work even if it has no state, and that should be balanced too."""


def device_bytes(device: torch.device) -> int:
    """On the CPU a machine's workers share its memory, so the last one has it all."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


class Memory:
    def __init__(
        self, holdings: Holdings, ratios: dict[str, float], copies: int, device: torch.device, working_bytes: int
    ) -> None:
        """`ratios` has each optimizer's state over its weights. A sharded model's passes need `working_bytes`."""
        self._holdings = holdings
        self._ratios = ratios
        self._copies = copies
        self._device = device
        whole = (each for shard, each in enumerate(holdings.parameters) if shard not in holdings.weights)
        self._total = _USABLE * device_bytes(device)
        self._beside = _with_gradients(whole) + working_bytes
        """What each member needs at any size. Until it is measured, that leaves out the activations."""
        self._peak = self._peak_so_far()
        self.fewest_workers = self._count_fewest()
        """None if no number of workers will do."""

    @property
    def _divided(self) -> int:
        """The slices that serve a sharded model's passes. All members have equal parts of them."""
        return _with_gradients(self._holdings.weights.values())

    def recount(self, world_size: int) -> None:
        """Call this when `holdings.frozen` has changed."""
        self.fewest_workers = self._count_fewest() or world_size

    def sizes(self) -> list[int]:
        """These follow from the model alone, so every member has the same."""
        holdings = self._holdings
        sizes = [
            _with_gradients([each]) * (shard in holdings.weights) for shard, each in enumerate(holdings.parameters)
        ]
        for name, optimizer in holdings.optimizers.items():
            for each in parameters_of(optimizer):
                ratio = max(self._ratios[name] * each.requires_grad, _LEAST_RATIO)
                sizes[holdings.numbers[each]] += int(ratio * each.nbytes)
        return [size * (shard not in holdings.frozen) for shard, size in enumerate(sizes)]

    def capacity(self, world_size: int) -> int:
        """The bytes that are left for this member's shards."""
        return int(self._total - self._beside - self._divided / world_size)

    def measure(self, world_size: int) -> None:
        """Call this after a step. On a GPU, all that the step took beside the shards counts from now on."""
        if (peak := self._peak_so_far()) > self._peak:
            sizes = self.sizes()
            beside = peak - sum(sizes[shard] for shard in self._holdings.held) - self._divided // world_size
            self._beside = max(self._beside, beside)
            self._peak = peak
            self.fewest_workers = min(self._count_fewest() or world_size, world_size)  # These have just done it.

    def _count_fewest(self) -> int | None:
        return placement.fewest_workers(self.sizes(), self._copies, self._total - self._beside, self._divided)

    def _peak_so_far(self) -> int:
        return torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else 0


def _with_gradients(parameters: Iterable[nn.Parameter]) -> int:
    return sum(each.nbytes * (1 + each.requires_grad) for each in parameters)
