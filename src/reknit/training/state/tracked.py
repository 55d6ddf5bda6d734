"""The objects given to `job.track`: what they may be, and how their state is read and put back."""

from collections import OrderedDict
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from reknit.errors import UsageError
from reknit.training.state.module_index import ModuleIndex, plain
from reknit.training.state.serialize import find_unloadable, to_numpy, to_python
from reknit.training.tensors import identity, is_plain, map_tensors

T = TypeVar("T")


class TrackedObjects:
    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self._index = ModuleIndex({})

    def add(self, objects: dict[str, Any]) -> None:
        for name, item in objects.items():
            if self.objects.get(name, item) is not item:
                raise UsageError(f"another object is already tracked as {name!r}: give this one a name of its own")
            _check_trackable(name, item)
        self.objects.update(objects)
        self._index = ModuleIndex(self.of_type(nn.Module))

    def of_type(self, kind: type[T]) -> dict[str, T]:
        return {name: item for name, item in self.objects.items() if isinstance(item, kind)}

    def enabled_scalers(self) -> list[GradScaler]:
        return [scaler for scaler in self.of_type(GradScaler).values() if scaler.is_enabled()]

    def index(self) -> ModuleIndex:
        if not self._index.is_current():
            self._index = ModuleIndex(self.of_type(nn.Module))
        return self._index

    def parameter_groups(self) -> dict[str, list[list[str]]]:
        """For each optimizer, the names of the parameters in each of its groups."""
        names, optimizers = self.index().parameters, self.of_type(Optimizer)
        for name, optimizer in optimizers.items():
            for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
                if parameter not in names:
                    raise UsageError(
                        f"{name} updates a parameter of shape {tuple(parameter.shape)} that is in no tracked module, "
                        "so members would neither share nor average it. Pass its module to job.track(...); "
                        "put a lone parameter in an nn.ParameterList"
                    )
        return {
            name: [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]
            for name, optimizer in optimizers.items()
        }

    def describe(self) -> dict[str, str]:
        """What must be alike in two scripts for one to load the other's state. The keys are `compatibility`'s."""
        facts = {"tracked": ", ".join(sorted(self.objects))}
        for parameter, name in self.index().parameters.items():
            if nn.parameter.is_lazy(parameter):
                raise UsageError(f"{name} has no shape yet: run one forward pass before the loop")
            facts[f"shape/{name}"], facts[f"dtype/{name}"] = str(tuple(parameter.shape)), str(parameter.dtype)
        for name, groups in self.parameter_groups().items():
            facts[f"param_groups/{name}"] = str(len(groups))
            facts |= {f"param_group/{index}/{name}": ", ".join(group) for index, group in enumerate(groups)}
        return facts

    def capture(self) -> dict[str, Any]:
        """The state, which still shares its tensors with the live objects."""
        state, numpy_types = {}, {}
        for name, item in self.objects.items():
            state[name], numpy_types[name] = _state_of(item)
        loose = [name for name, item in self.objects.items() if not isinstance(item, nn.Module | Optimizer)]
        return {
            "state": state,
            "on_device": {name: [not tensor.is_cpu for tensor in _tensors_in(state[name])] for name in loose},
            "numpy_types": numpy_types,
            "frozen": [name for parameter, name in self.index().parameters.items() if not parameter.requires_grad],
            "evaluating": [name for name, module in self.index().modules if not module.training],
            "parameter_groups": self.parameter_groups(),
        }

    def require_loadable(self) -> None:
        for name, item in self.objects.items():
            if problem := find_unloadable(_state_of(item)[0], name):
                raise UsageError(
                    f"{problem}, which a joiner or a resume could not load. Tracked state may hold tensors, "
                    "numbers, strings and None, in lists, tuples and dicts"
                )

    def allocate(
        self, captured: dict[str, Any], blanks: list[Tensor], device: torch.device, *, free_old: bool
    ) -> list[Tensor]:
        """Give memory to the `blanks` in `captured` that are on the meta device: a module's own, where it fits.

        With `free_old`, nothing can need the present state again, so optimizers and dicts free theirs first.
        """
        self._arrange(captured)  # First, since a module's `train` may change its weights.
        targets: dict[Tensor, Tensor] = {}
        taken: set[object] = set()
        for name, module in self.of_type(nn.Module).items():
            for key, own in _state_of(module)[0].items():
                blank = captured["state"][name].get(key)
                if _can_take(own, blank) and blank not in targets and identity(own) not in taken:
                    targets[blank] = own
                    taken.add(identity(own))
        if free_old:
            for entries in (*(each.state for each in self.of_type(Optimizer).values()), *self.of_type(dict).values()):
                entries.clear()
        new = {
            blank: torch.empty_like(blank, device=device) for blank in blanks if blank.is_meta and blank not in targets
        }
        return [targets.get(blank, new.get(blank, blank)) for blank in blanks]

    def restore(self, captured: dict[str, Any], device: torch.device) -> None:
        self._arrange(captured)
        for name, item in self.objects.items():
            state = to_numpy(captured["state"][name], captured["numpy_types"][name])
            _load(item, _placed(state, captured["on_device"].get(name, []), device))
        frozen = set(captured["frozen"])
        for parameter, name in self.index().parameters.items():
            parameter.requires_grad_(name not in frozen)

    def _arrange(self, captured: dict[str, Any]) -> None:
        """Take over the parameter groups, and which modules are in training mode."""
        parameters = {name: parameter for parameter, name in self.index().parameters.items()}
        for name, optimizer in self.of_type(Optimizer).items():
            groups = captured["parameter_groups"][name]
            del optimizer.param_groups[len(groups) :]
            for added in groups[len(optimizer.param_groups) :]:  # By `add_param_group`, during training.
                optimizer.add_param_group({"params": [parameters[key] for key in added]})
        evaluating = set(captured["evaluating"])
        set_modes([(module, name not in evaluating) for name, module in self.index().modules])


def set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """Each goes through its own `train`, which may do more than set a flag, and which also sets its children."""
    # A shared child may be listed before one of its parents, which would have the last word in a single pass.
    for module, training in modes + modes:
        if module.training != training:
            module.train(training)
    for module, training in modes:
        module.training = training


def _check_trackable(name: str, item: object) -> None:
    if not isinstance(item, dict) and not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
        raise UsageError(
            f"cannot track {name}, a {type(item).__name__}: it needs state_dict() and load_state_dict(). "
            f"Keep plain values in a dict, as in job.track(state={{{name!r}: ...}})"
        )
    for key, part in item.named_modules(prefix=name) if isinstance(item, nn.Module) else ():
        if isinstance(part, DistributedDataParallel):
            raise UsageError(f"{key} is wrapped in DistributedDataParallel: track the bare module, reknit averages")
        if isinstance(part, nn.SyncBatchNorm):
            raise UsageError(
                f"{key} is a SyncBatchNorm, whose result depends on the membership: use BatchNorm or GroupNorm"
            )


def _state_of(item: Any) -> tuple[Any, dict[int, str]]:
    """With the types that NumPy's scalars in it had."""
    if isinstance(item, nn.Module):
        return _rekeyed(item.state_dict(), {}), {}
    return to_python(dict(item) if isinstance(item, dict) else item.state_dict())


def _rekeyed(state: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    """A module's state under plain keys, or under those that `keys` gives for them."""
    result: Any = OrderedDict((keys.get(key, plain(key)), value) for key, value in state.items())
    result._metadata = {keys.get(key, plain(key)): value for key, value in getattr(state, "_metadata", {}).items()}
    return result  # type: ignore[no-any-return]


def _can_take(own: Any, blank: Any) -> bool:
    if not (type(own) is Tensor and type(blank) is Tensor and own.is_cuda and blank.is_meta and is_plain(own)):
        return False
    return (own.dtype, own.shape, own.stride()) == (blank.dtype, blank.shape, blank.stride())


def _placed(state: Any, on_device: list[bool], device: torch.device) -> Any:
    """A checkpoint is read into host memory. Modules and optimizers move its tensors; for the rest, this does."""
    flags = iter(on_device)
    return map_tensors(lambda tensor: tensor.to(device) if next(flags) else tensor, state) if any(on_device) else state


def _load(item: Any, state: Any) -> None:
    if isinstance(item, nn.Module):
        own = item.state_dict()
        item.load_state_dict(_rekeyed(state, {plain(key): key for key in [*getattr(own, "_metadata", ()), *own]}))
    elif isinstance(item, dict):
        item.clear()
        for key, value in state.items():
            item[key] = value
    elif isinstance(item, Optimizer):
        _load_optimizer(item, state)
    else:
        item.load_state_dict(state)


def _load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """A learning rate that is a tensor ends where the script had its own, or else where the sender had it."""
    own_groups, saved_groups = list(optimizer.param_groups), state.get("param_groups", ())
    on_host = {"param_groups": map_tensors(Tensor.cpu, saved_groups)} if saved_groups else {}
    optimizer.load_state_dict(state | on_host if on_host else state)
    for group, own, saved in zip(optimizer.param_groups, own_groups, saved_groups, strict=False):
        for key, value in saved.items():
            if isinstance(value, Tensor):
                group[key] = group[key].to(own[key].device if isinstance(own.get(key), Tensor) else value.device)
    _undo_casts(optimizer, state)


def _undo_casts(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """`load_state_dict` casts state to its parameter's type, which would round a float32 master copy of it."""
    for group, saved_group in zip(optimizer.param_groups, state.get("param_groups", ()), strict=False):
        for parameter, number in zip(group["params"], saved_group["params"], strict=True):
            for key, saved in state.get("state", {}).get(number, {}).items():
                loaded = optimizer.state[parameter].get(key)
                if isinstance(saved, Tensor) and isinstance(loaded, Tensor) and loaded.dtype != saved.dtype:
                    optimizer.state[parameter][key] = saved.to(loaded.device)


def _tensors_in(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(collect, value)
    return tensors
