"""FSDP2, made to gather from reknit's members. All use of its private names is here, and `test_fsdp.py` pins them.

FSDP2 decides when a block is gathered, prefetched and freed, and it casts the inputs. It is told that it has a world
of one, so it starts no collective, and a change of members does not concern it. Where it would copy a block's weights
from its own shards, it is handed what the members have gathered. A block's gradients are taken before it sees them.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reknit.errors import UsageError

_MARKS = ("_is_fsdp_managed_module", "_fsdp_use_orig_params")


class Block(NamedTuple):
    module: nn.Module
    parameters: list[nn.Parameter]
    begin_gather: Callable[[], Callable[[], dict[nn.Parameter, Tensor]]]
    """Returns a function that waits for the weights."""
    take_gradients: Callable[[dict[nn.Parameter, Tensor]], None]
    watch: Callable[[dict[nn.Parameter, Tensor]], Callable[[], None]] = lambda weights: lambda: None
    """Is given the weights that the block is about to use. What it returns is called before they are freed."""


def slots_of(module: nn.Module, parameters: Iterable[nn.Parameter]) -> list[tuple[Any, str, nn.Parameter]]:
    """Every place in `module` that has one of these parameters."""
    wanted = set(parameters)
    registries = (part._parameters for part in module.modules())
    return [(registry, key, each) for registry in registries for key, each in registry.items() if each in wanted]


def apply(
    model: nn.Module, blocks: Sequence[Block], dtype: torch.dtype | None, device: torch.device, undo: ExitStack
) -> Callable[[], None]:
    """`undo` leaves the model as it was. Returns a function that frees all blocks, even half way through a pass."""
    from torch.distributed.fsdp import MixedPrecisionPolicy
    from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

    options = {"mesh": _mesh_of_one(device), "mp_policy": MixedPrecisionPolicy(dtype), "reshard_after_forward": True}
    undo.callback(_remove_marks, model)
    states = [_shard(block.module, block.parameters, options, undo) for block in blocks]
    root = _shard(model, [], options, undo)
    resets = []
    for block, state, following in zip(blocks, states, [*states[1:], None], strict=False):
        state._states_to_forward_prefetch = [following] if following else []
        resets.append(_connect(state._fsdp_param_group, block, undo))
    root._lazy_init()

    def reset() -> None:
        """FSDP2's own reset is missing from older releases, and mostly waits for collectives that it has not begun."""
        for reset_block in resets:
            reset_block()
        for state in root._state_ctx.all_states:
            state._training_state = TrainingState.IDLE
        root._comm_ctx.post_forward_order.clear()
        root._state_ctx.iter_forward_root = None
        root._state_ctx.post_backward_final_callback_queued = False

    return reset


def _shard(module: nn.Module, parameters: list[nn.Parameter], options: dict[str, Any], undo: ExitStack) -> Any:
    """FSDP2 replaces the parameters that it is given, so it gets stand-ins, which take no memory."""
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp._fully_shard._fully_shard import fully_shard, get_cls_to_fsdp_cls

    kind = type(module)
    attributes = set(vars(module))
    slots = slots_of(module, parameters)
    ignored = set(module.parameters()) - set(parameters)
    stand_ins = {
        each: nn.Parameter(torch.empty(each.shape, dtype=each.dtype, device="meta"), False) for each in parameters
    }
    for registry, key, parameter in slots:
        registry[key] = stand_ins[parameter]
    classes = get_cls_to_fsdp_cls()  # The module is to keep its class, since many cannot take on FSDP2's subclass.
    before = classes.get(kind)
    classes[kind] = kind
    try:
        state = fully_shard.state(fully_shard(module, ignored_params=ignored, **options))  # type: ignore[attr-defined]
    finally:
        classes[kind] = before  # type: ignore[assignment]
        for registry, key, parameter in slots:
            registry[key] = parameter
    undo.callback(_module_state_mapping.pop, module)
    undo.enter_context(state._pre_forward_hook_handle)
    undo.enter_context(state._post_forward_hook_handle)
    # FSDP2 has also noted its state in new attributes. Its hooks keep that alive without them.
    for key in vars(module).keys() - attributes - set(_MARKS):
        del vars(module)[key]
    return state


def _connect(group: Any, block: Block, undo: ExitStack) -> Callable[[], None]:
    """Returns a function that frees the block, at any point of a pass."""
    from torch.distributed.fsdp import MixedPrecisionPolicy
    from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

    entries = {}
    for entry in group.fsdp_params:
        parameter = entry._module_info.module._parameters[entry._module_info.param_name]
        entry.sharded_param = parameter
        entry._sharded_param_data = None
        entries[parameter] = entry
        entry._post_load_hook_handle.remove()
        entry.init_dtype_attrs(MixedPrecisionPolicy())  # What arrives has been cast already.
        vars(parameter)["_local_tensor"] = None
        undo.callback(vars(parameter).pop, "_local_tensor")
    unshard, wait_for_unshard, post_backward = group.unshard, group.wait_for_unshard, group.post_backward
    pre_backward, reshard = group.pre_backward, group.reshard
    watches: list[Callable[[], None]] = []
    arrivals: list[Callable[[], dict[nn.Parameter, Tensor]]] = []

    def begin_gather(async_op: bool = False) -> None:
        is_due = group._all_gather_result is None and not group.is_unsharded
        unshard(async_op)
        if is_due:
            arrivals[:] = [block.begin_gather()]

    def finish_gather() -> None:
        if group._all_gather_result is not None:
            for parameter, weight in arrivals.pop()().items():
                entries[parameter]._sharded_param_data = weight.view(-1)
            with torch.inference_mode(False), torch.no_grad():  # The memory that it makes will serve training too.
                wait_for_unshard()
            for entry in entries.values():
                entry._sharded_param_data = None
            watches[:] = [block.watch({parameter: entry._unsharded_param for parameter, entry in entries.items()})]

    def free() -> None:
        if watches:
            watches.pop()()
        reshard()

    def begin_backward(*args: object) -> None:
        if torch.is_grad_enabled():
            raise UsageError(
                "a backward pass with create_graph=True, as for a gradient penalty, cannot go through a sharded "
                "model's blocks, whose weights are freed too early for it. Shard only the optimizer"
            )
        pre_backward(*args)

    def take_gradients(*_: object) -> None:
        gradients = {}
        for parameter, entry in entries.items():
            if (whole := getattr(entry, "_unsharded_param", None)) is not None and whole.grad is not None:
                gradients[parameter] = whole.grad
                whole.grad = None
        post_backward()
        block.take_gradients(gradients)

    def reset() -> None:
        watches.clear()
        arrivals.clear()
        group._all_gather_result = None
        group._training_state = TrainingState.IDLE
        group._post_forward_indices.clear()
        group._to_sharded()
        for entry in entries.values():
            if hasattr(entry, "_unsharded_param"):
                entry._unsharded_param.grad = None

    vars(group).update(
        unshard=begin_gather,
        wait_for_unshard=finish_gather,
        reshard=free,
        pre_backward=begin_backward,
        post_backward=take_gradients,
        lazy_init=lambda: None,
    )
    return reset


def _mesh_of_one(device: torch.device) -> Any:
    """A real mesh would need the default process group, which belongs to the script."""
    from torch.distributed.device_mesh import DeviceMesh

    class Alone:
        def rank(self) -> int:
            return 0

        def size(self) -> int:
            return 1

    class Mesh(DeviceMesh):
        def get_group(self, mesh_dim: Any = None) -> Any:
            return Alone()

    return Mesh(device.type, [0], _init_backend=False, _rank=0)


def _remove_marks(model: nn.Module) -> None:
    for module in model.modules():
        for mark in _MARKS:
            vars(module).pop(mark, None)
