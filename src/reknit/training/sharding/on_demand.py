"""An embedding or a head, gathered at the moment at which the script reads its `weight`.

These cannot be FSDP2's blocks, since a fused loss takes the head's weight without calling the head. A gathered weight
is kept until the next block is gathered. So an embedding's is freed after its lookup, and a head's early in the
backward pass.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_LEAST_SHARE = 1 / 4
"""A weight that is smaller than this share of the largest block is not worth a collective of its own."""


def find(modules: Iterable[nn.Module], is_free: Callable[[nn.Parameter], bool], block_size: float) -> list[nn.Module]:
    """`is_free` says whether a weight is sharded, in no block, and not tied."""
    large = (each for each in modules if isinstance(each, nn.Embedding | nn.Linear))
    weights = ((each, each._parameters.get("weight")) for each in large)
    return [
        each for each, own in weights if own is not None and is_free(own) and own.numel() >= _LEAST_SHARE * block_size
    ]


class OnDemand:
    def __init__(
        self,
        module: nn.Module,
        dtype: torch.dtype,
        gather: Callable[[], Tensor],
        give: Callable[[Tensor], None],
        watch: Callable[[Tensor], Callable[[], None]],
    ) -> None:
        """`give` gets the weight's gradient, once in each backward pass. What `watch` returns is called at `free`."""
        self._watch = watch
        self._module = module
        self._dtype = dtype
        self._gather = gather
        self._give = give
        self._anchor = torch.empty(0)
        """This takes no memory, and stands for the weight in the graph. It adds up the gradients of all uses."""
        self._gathered: Tensor | None = None
        self._before_free: Callable[[], None] = lambda: None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """For one micro-batch."""
        parameters = self._module._parameters
        weight: Any = parameters["weight"]
        with torch.inference_mode(False):
            self._anchor = torch.zeros((), dtype=self._dtype, device=weight.device).expand(weight.shape)
        if weight.requires_grad:
            self._anchor.requires_grad_().register_post_accumulate_grad_hook(self._take_gradient)  # type: ignore[no-untyped-call]
        vars(self._module)["_parameters"] = _Parameters(parameters, self._weight)
        try:
            yield
            self.free()
        finally:
            vars(self._module)["_parameters"] = parameters
            self._gathered = None
            self._before_free = lambda: None

    def free(self) -> None:
        self._before_free()
        self._gathered = None
        self._before_free = lambda: None

    def _weight(self) -> Tensor:
        if self._gathered is None:
            self._gathered = self._gather()
            self._before_free = self._watch(self._gathered)
        return _InPlaceOf.apply(self._anchor, [self._gathered])  # type: ignore[no-any-return, no-untyped-call]

    def _take_gradient(self, anchor: Tensor) -> None:
        gradient = anchor.grad
        anchor.grad = None
        if gradient is not None:
            self._give(gradient)


class _Parameters(dict[str, Any]):
    def __init__(self, parameters: dict[str, Any], weight: Callable[[], Tensor]) -> None:
        super().__init__(parameters)
        self._weight = weight

    def __getitem__(self, name: str) -> Any:
        return self._weight() if name == "weight" else super().__getitem__(name)


class _InPlaceOf(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Tensor, gathered: list[Tensor]) -> Tensor:
        return gathered[0].detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
