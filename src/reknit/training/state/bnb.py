"""What bitsandbytes does that no general rule can undo. Its objects are known by their names, so it is not imported."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from reknit.errors import UsageError
from reknit.training.tensors import map_tensors

_MAY_REPACK = "support_avx512bf16_for_cpu"


def keep_unpacked(root: nn.Module) -> None:
    """On some CPUs, a 4-bit layer repacks its weight in evaluation mode, and `state_dict` unpacks it again.

    Both round the scales, and a repacked layer has no backward pass. So the result would depend on which members
    had a batch to evaluate, and on when the state was read.
    """
    for name, module in root.named_modules():
        if _MAY_REPACK not in vars(module):
            continue
        if getattr(getattr(module.weight, "quant_state", None), "packing_format_for_cpu", False):
            raise UsageError(
                f"bitsandbytes has repacked the 4-bit layer {name} for inference on this CPU, in a forward pass in "
                "evaluation mode, and cannot undo that exactly. Evaluate only after you have given the model to "
                f"reknit, or first set {_MAY_REPACK} = False on each 4-bit layer"
            )
        vars(module)[_MAY_REPACK] = False


def is_optimizer(optimizer: Optimizer) -> bool:
    """Whether it loads its state as bitsandbytes does. A subclass may have a way of its own."""
    return getattr(optimizer.load_state_dict, "__module__", "") == "bitsandbytes.optim.optimizer"


def is_paged(value: Any) -> bool:
    """Paged memory moves between the host and the GPU by itself. torch takes it for the host's."""
    return getattr(value, "is_paged", False)


def free_state(optimizer: Optimizer) -> None:
    """bitsandbytes never frees paged memory, so that part stays for the next load to fill."""
    for entries in optimizer.state.values():
        for name in [name for name, value in entries.items() if not is_paged(value)]:
            del entries[name]


def load_optimizer(optimizer: Any, state: dict[str, Any]) -> None:
    """Its own load would copy the whole state, and put paged tensors on the GPU. So that load gets only stubs."""
    before = optimizer.state
    optimizer.load_state_dict(state | {"state": map_tensors(lambda tensor: tensor.new_empty(0), state["state"])})
    for group, saved_group in zip(optimizer.param_groups, state["param_groups"], strict=True):
        for parameter, key in zip(group["params"], saved_group["params"], strict=True):
            for name, saved in _tensors_by_name(state["state"].get(key, {})).items():
                old = before.get(parameter, {}).get(name)
                optimizer.state[parameter][name] = _place(optimizer, parameter, name, saved, old)
    if not optimizer.initialized:  # That flag is about to be carried, and then no first step would do this.
        optimizer.check_overrides()


def _tensors_by_name(entries: dict[str, Any]) -> dict[str, Tensor]:
    """`state_dict` moves the tensors into a dict of their own, to hide them from FSDP."""
    parts = [entries, *(value for value in entries.values() if isinstance(value, dict))]
    return {name: value for part in parts for name, value in part.items() if isinstance(value, Tensor)}


def _place(optimizer: Any, parameter: Tensor, name: str, saved: Tensor, old: Any) -> Tensor:
    if optimizer.is_paged and name in ("state1", "state2") and not parameter.is_cpu:
        fits = is_paged(old) and (old.shape, old.dtype) == (saved.shape, saved.dtype)
        # The optimizer decides by the size whether to page. AdEMAMix's first state is twice its parameter's.
        like = parameter.new_empty(()).expand(saved.shape)
        memory: Tensor = old if fits else optimizer.get_state_buffer(like, dtype=saved.dtype)
        if is_paged(memory):
            return memory.copy_(saved)
    return saved.to(parameter.device)
