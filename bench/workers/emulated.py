"""Work C: layers that sleep for the time that a GPU would compute, so that two cores can stand for many GPUs.

The weights, gradients and optimizer state are real, and so is every byte that travels.
"""

import time
from typing import Any

import torch
from torch import Tensor, nn

_FORWARD_SHARE = 1 / 3
_FIXED_SHARE = 0.03


class _DeviceTime(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, seconds: float) -> Tensor:
        context.shape, context.seconds = weight.shape, seconds
        time.sleep(seconds * _FORWARD_SHARE)
        return x + weight[0, 0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        done = time.monotonic() + context.seconds * (1 - _FORWARD_SHARE)
        of_weight = torch.full(context.shape, float(gradient[0, 0])) if context.needs_input_grad[1] else None
        time.sleep(max(done - time.monotonic(), 0))
        return gradient, of_weight, None


class EmulatedModel(nn.Module):
    def __init__(self, layers: int, width: int, seconds: float, *, adapter_rank: int = 0, tokens: int = 0) -> None:
        """`seconds` is for the forward and backward pass of one micro-batch. With adapters, the layers are frozen.

        With `tokens`, it is for that many padded ones, plus a fixed 3%. A sample's length is its first number.
        """
        super().__init__()
        self.seconds = seconds
        self.tokens = tokens
        self.weights = nn.ParameterList()
        for _ in range(layers):
            self.weights.append(nn.Parameter(torch.rand(width, width), requires_grad=not adapter_rank))
            if adapter_rank:
                self.weights.append(nn.Parameter(torch.rand(2 * adapter_rank, width)))

    def forward(self, x: Tensor) -> Tensor:
        share = len(x) * float(x[:, 0].max()) / self.tokens + _FIXED_SHARE if self.tokens else 1
        for weight in self.weights:
            x = _DeviceTime.apply(x, weight, share * self.seconds / len(self.weights))
        return x
