"""The objects given to `job.track`: what they may be, and how their state is read and put back."""

from collections import OrderedDict
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from reknit.errors import UsageError
from reknit.training.anatomy import Anatomy, plain
from reknit.training.nested import find_unloadable, map_tensors

T = TypeVar("T")


class Tracked:
    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self._anatomy = Anatomy({})

    def add(self, objects: dict[str, Any]) -> None:
        for name, item in objects.items():
            if self.objects.get(name, item) is not item:
                raise UsageError(f"another object is already tracked as {name!r}: give this one a name of its own")
            _check_trackable(name, item)
        self.objects.update(objects)
        self._anatomy = Anatomy(self.of_type(nn.Module))

    def of_type(self, kind: type[T]) -> dict[str, T]:
        return {name: item for name, item in self.objects.items() if isinstance(item, kind)}

    def anatomy(self) -> Anatomy:
        if not self._anatomy.is_current():
            self._anatomy = Anatomy(self.of_type(nn.Module))
        return self._anatomy

    def parameter_groups(self) -> dict[str, list[list[str]]]:
        """For each optimizer, the names of the parameters in each of its groups."""
        names, optimizers = self.anatomy().parameters, self.of_type(Optimizer)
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
        """What must be alike in two scripts for one to load the other's state, by a name that a person knows."""
        facts = {"the set of tracked names": ", ".join(sorted(self.objects))}
        for parameter, name in self.anatomy().parameters.items():
            if nn.parameter.is_lazy(parameter):
                raise UsageError(f"{name} has no shape yet: run one forward pass before the loop")
            facts[f"the shape of {name}"] = f"{tuple(parameter.shape)} of {parameter.dtype}"
        for name, groups in self.parameter_groups().items():
            facts[f"the number of parameter groups of {name}"] = str(len(groups))
            facts |= {f"parameter group {index} of {name}": ", ".join(group) for index, group in enumerate(groups)}
        return facts

    def capture(self) -> dict[str, Any]:
        """The state, which still shares its tensors with the live objects."""
        return {
            "state": {name: _state_of(item) for name, item in self.objects.items()},
            "frozen": [name for parameter, name in self.anatomy().parameters.items() if not parameter.requires_grad],
            "evaluating": [name for name, module in self.anatomy().modules if not module.training],
            "parameter_groups": self.parameter_groups(),
        }

    def require_loadable(self) -> None:
        for name, item in self.objects.items():
            if problem := find_unloadable(_state_of(item), name):
                raise UsageError(
                    f"{problem}, which could not be loaded with weights_only=True. Tracked state may hold tensors, "
                    "Python numbers, strings and None, in lists, tuples and dicts; for a NumPy scalar use .item()"
                )

    def restore(self, captured: dict[str, Any], device: torch.device) -> None:
        parameters = {name: parameter for parameter, name in self.anatomy().parameters.items()}
        for name, optimizer in self.of_type(Optimizer).items():
            groups = captured["parameter_groups"][name]
            del optimizer.param_groups[len(groups) :]
            for added in groups[len(optimizer.param_groups) :]:  # By `add_param_group`, during training.
                optimizer.add_param_group({"params": [parameters[key] for key in added]})
        for name, item in self.objects.items():
            _load(item, captured["state"][name], device)
        frozen, evaluating = set(captured["frozen"]), set(captured["evaluating"])
        for name, parameter in parameters.items():
            parameter.requires_grad_(name not in frozen)
        for name, module in self.anatomy().modules:
            module.training = name not in evaluating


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


def _state_of(item: Any) -> Any:
    if isinstance(item, nn.Module):
        return _rekeyed(item.state_dict(), {})
    return dict(item) if isinstance(item, dict) else item.state_dict()


def _rekeyed(state: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    """A module's state under plain keys, or under those that `keys` gives for them."""
    result: Any = OrderedDict((keys.get(key, plain(key)), value) for key, value in state.items())
    result._metadata = {keys.get(key, plain(key)): value for key, value in getattr(state, "_metadata", {}).items()}
    return result  # type: ignore[no-any-return]


def _load(item: Any, state: Any, device: torch.device) -> None:
    if isinstance(item, nn.Module):
        own = item.state_dict()
        item.load_state_dict(_rekeyed(state, {plain(key): key for key in [*getattr(own, "_metadata", ()), *own]}))
    elif isinstance(item, dict):
        # State arrives in host memory. Tensors go back to the GPU if the script's own entry has one there.
        on_device = {key for key, value in item.items() if _has_tensor_on(value, device)}
        item.clear()
        for key, value in state.items():
            item[key] = map_tensors(lambda tensor: tensor.to(device), value) if key in on_device else value
    else:
        item.load_state_dict(state)


def _has_tensor_on(value: Any, device: torch.device) -> bool:
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)
    return any(tensor.device == device for tensor in tensors)
