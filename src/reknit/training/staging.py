"""Copies of the state in host memory."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from reknit.training.nested import is_plain, map_distinct


class Stage:
    """Makes each copy in the memory of the one before, since most of a copy's time goes to touching new pages."""

    def __init__(self) -> None:
        self._held: dict[object, list[Tensor]] = {}

    def copy(self, value: Any) -> Any:
        """A copy that shares nothing with `value`, good until the next. Tensors from a GPU go to pinned memory."""
        spares, self._held = self._held, defaultdict(list)
        devices = set()

        def stage(tensor: Tensor) -> Tensor:
            tensor = tensor.detach()
            if type(tensor) is not Tensor or not is_plain(tensor):
                return tensor.to("cpu", copy=True)
            kind = tensor.shape, tensor.stride(), tensor.dtype
            fitting = spares.get(kind)
            copy = fitting.pop() if fitting else torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
            self._held[kind].append(copy)
            if tensor.is_cuda:
                devices.add(tensor.device)
            return copy.copy_(tensor, non_blocking=tensor.is_cuda)

        staged = map_distinct(stage, value)
        for device in devices:
            torch.cuda.current_stream(device).synchronize()
        return staged
