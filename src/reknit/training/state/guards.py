"""What the script finds in place of a sharded weight, its gradient, or an optimizer's state.

A guard allows what gives the same answer on every member, and reports any other use.
"""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reknit.errors import UsageError
from reknit.training.tensors import pytree

_HARMLESS = {
    *("shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "dtype", "element_size", "itemsize", "nbytes"),
    *("device", "get_device", "is_cpu", "is_cuda", "is_meta", "layout", "is_sparse", "is_quantized", "is_nested"),
    *("is_floating_point", "is_complex", "grad", "grad_fn", "is_leaf", "retains_grad", "_version", "__hash__"),
    *("requires_grad", "requires_grad_", "_backward_hooks"),
}
_thread = threading.local()


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    """For reknit's own calls of `state_dict` and `load_state_dict`, which are about all that is not sharded.

    An optimizer then seems to have no state. A weight stands for itself, and loading it changes nothing.
    """
    before = _are_bypassed()
    _thread.is_bypassed = True
    try:
        yield
    finally:
        _thread.is_bypassed = before


def weight_of(parameter: Tensor) -> Tensor | None:
    """None if it is sharded, and another member's."""
    return parameter.held if isinstance(parameter, ShardedWeight) else parameter


def state_of(optimizer: Optimizer) -> dict[Tensor, Any]:
    """As much of the optimizer's state as this worker has."""
    return optimizer.state.held if isinstance(optimizer.state, ShardedState) else optimizer.state


def blank_like(tensor: Tensor, device: torch.device) -> Tensor:
    """It takes no memory."""
    return torch.zeros((), dtype=tensor.dtype, device=device).expand(tensor.shape)


class ShardedWeight(nn.Parameter):
    """The script's own parameter gets this class, so that every reference to it stays valid."""

    held: Tensor | None
    on_use: Callable[[Tensor], None]
    """Raises, or makes the parameter whole again."""
    from_file: Callable[[], Tensor] | None = None
    """After the loop, gives a frozen weight's value to `state_dict`, so that a save brings nothing to the device."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_of(func)
        if _are_bypassed() and name in ("detach", "copy_"):
            return args[0]
        if name == "detach" and args[0].from_file:
            return args[0].from_file()
        if name not in _HARMLESS:
            for each in pytree.tree_leaves((args, kwargs)):
                if isinstance(each, ShardedWeight):
                    each.on_use(each)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self.on_use(self)  # A parameter takes the class of its copy before it reads its data.
        return nn.Parameter.__deepcopy__(self, memo)  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded parameter of shape {tuple(self.shape)}"


class ShardedState(dict[Tensor, Any]):
    """An optimizer's `state` outside its `step`. The dict itself stays empty."""

    def __init__(self, held: defaultdict[Tensor, Any], on_use: Callable[[], None]) -> None:
        """`on_use` raises, or makes `held` whole again."""
        self.held = held
        self.on_use = on_use


def _guard_method(name: str) -> None:
    def method(self: ShardedState, *args: Any, **kwargs: Any) -> Any:
        if _are_bypassed():
            return getattr(dict, name)(self, *args, **kwargs)
        self.on_use()
        return getattr(self.held, name)(*args, **kwargs)

    setattr(ShardedState, name, method)


for _name in ("getitem", "setitem", "delitem", "contains", "iter", "len", "reduce_ex"):
    _guard_method(f"__{_name}__")
for _name in ("get", "setdefault", "pop", "popitem", "keys", "values", "items", "update", "clear", "copy"):
    _guard_method(_name)


class ShardedGradient(Tensor):
    """A sharded weight's `.grad`. Every member knows its norm, so clipping and unscaling need no communication."""

    held: Tensor | None
    two_norm: Tensor

    @classmethod
    def of(cls, parameter: Tensor, held: Tensor | None, two_norm: Tensor) -> "ShardedGradient":
        gradient = blank_like(parameter, parameter.device).as_subclass(cls)
        gradient.held = held
        gradient.two_norm = two_norm
        return gradient

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_of(func)
        kwargs = kwargs or {}
        if name in _HARMLESS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return _unscale(*args)
        if name.startswith("_foreach_") and (method := _METHODS.get(name.removeprefix("_foreach_"))):
            return [
                method(each, *args[1:], **kwargs) if isinstance(each, cls) else func([each], *args[1:], **kwargs)[0]
                for each in args[0]
            ]
        if name in _METHODS and args and isinstance(args[0], cls):
            return _METHODS[name](*args, **kwargs)
        raise _refusal(name)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded gradient of shape {tuple(self.shape)}"


def _norm(gradient: ShardedGradient, *args: Any, **kwargs: Any) -> Tensor:
    order, *others = (*args, *kwargs.values()) or (2,)
    if order not in (2, "fro", None) or any(each is not None and each is not False for each in others):
        raise _refusal(f"a norm other than the 2-norm of the whole tensor ({order})")
    return gradient.two_norm.clone()


def _multiply(gradient: ShardedGradient, factor: Any) -> Tensor:
    if isinstance(factor, Tensor) and (isinstance(factor, ShardedGradient) or factor.numel() != 1):
        raise _refusal("a product with a tensor")
    if gradient.held is not None:
        gradient.held.mul_(factor)
    gradient.two_norm = gradient.two_norm * abs(factor.reshape(()) if isinstance(factor, Tensor) else factor)
    return gradient


def _zero(gradient: ShardedGradient) -> Tensor:
    if gradient.held is not None:
        gradient.held.zero_()
    gradient.two_norm = torch.zeros_like(gradient.two_norm)
    return gradient


def _unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """A norm is finite only if every element is, so members that hold other gradients find the same."""
    parts = [(each.two_norm, each.held) if isinstance(each, ShardedGradient) else (each,) for each in gradients]
    tensors = [tensor for part in parts for tensor in part if tensor is not None]
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found_inf, inverse_scale)


_METHODS: dict[str, Callable[..., Tensor]] = {
    "norm": _norm,
    "linalg_norm": _norm,
    "linalg_vector_norm": _norm,
    "mul_": _multiply,
    "__imul__": _multiply,
    "detach": lambda gradient: gradient,
    "data": lambda gradient: gradient,
    "zero_": _zero,
}


def _refusal(what: str) -> UsageError:
    return UsageError(
        f"the script used {what} on a gradient of the sharded model, which only that parameter's owners have. "
        "clip_grad_norm_ with the 2-norm, a GradScaler, grad.norm() and grad.mul_(number) work. For anything else, "
        "shard only the optimizer"
    )


def _name_of(func: Any) -> str:
    name: str = func.__name__
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


def _are_bypassed() -> bool:
    return getattr(_thread, "is_bypassed", False)
