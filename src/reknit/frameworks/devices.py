"""A framework moves its model to the device before it trains. A model that is to be sharded may not fit there."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from reknit.frameworks.patching import wrapped


def weights_staying(model: nn.Module) -> AbstractContextManager[None]:
    """In this block, `model.to` moves all but the weights that sharding will move. It still casts those."""

    def apply(stock: Callable[..., Any], convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        def convert_unless_a_weight(tensor: Tensor) -> Tensor:
            if not (isinstance(tensor, nn.Parameter) and tensor.dim()):
                return convert(tensor)
            return tensor.to(convert(tensor.new_empty(0)).dtype)

        return stock(convert_unless_a_weight, *args, **kwargs)

    return wrapped(model, "_apply", apply)
