"""The objects given to `job.track`: what they may be, and how their state is read and put back."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from reknit.errors import ReknitError, UsageError
from reknit.training.state import bnb, extra_entries, guards, loading
from reknit.training.state.carrier import Carrier
from reknit.training.state.checksums import checksums
from reknit.training.state.module_index import ModuleIndex, plain
from reknit.training.state.serialize import find_unloadable, to_numpy, to_python
from reknit.training.tensors import identity, is_plain, tensors_in
from reknit.wording import Message

T = TypeVar("T")

_OF_THE_MACHINE = re.compile(r"allocate memory|out of memory|(CUDA|cuDNN|CUDA driver) error")
"""torch reports these as a `RuntimeError`. Another worker, or this one's replacement, may well succeed."""


class Bookkeeping:
    """The base of a tracked object in which members may differ, such as a framework's log with its timings."""

    carriers: Sequence[Carrier] = ()
    """The carriers whose attributes are in this object's `state_dict`."""


class TrackedObjects:
    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}
        self.implied: set[str] = set()
        """The names of the objects that the script has not given, which a checkpoint may therefore lack."""
        self.lacking: set[str] = set()
        """Those of them that the loaded state did lack."""
        self._index = ModuleIndex({})
        self._identities: dict[str, dict[str, int]] = {}
        """Of what each dict held when the loop began."""

    def add(self, objects: dict[str, Any], *, may_replace: bool = False) -> None:
        for name, item in objects.items():
            if self.objects.get(name, item) is not item and not may_replace:
                raise UsageError(f"another object is already tracked as {name!r}: give this one a name of its own")
            _check_trackable(name, item)
            if isinstance(item, nn.Module):
                bnb.keep_unpacked(item)
        self.objects.update(objects)
        self._index = ModuleIndex(self.of_type(nn.Module))

    @contextmanager
    def implying(self, objects: dict[str, Any]) -> Iterator[None]:
        """Track these too, for one loop."""
        self.objects |= objects
        self.implied = set(objects)
        try:
            yield
        finally:
            for name in objects:
                self.objects.pop(name, None)
            self.implied = set()
            self.lacking = set()

    def clear(self) -> None:
        self.objects.clear()
        self._index = ModuleIndex({})

    def drop_outdated(self, among: list[Any]) -> None:
        """Between two loops: forget those of these optimizers that update a parameter which the model has lost."""
        names = self.index().parameters
        for name, optimizer in self.of_type(Optimizer).items():
            is_outdated = any(each not in names for group in optimizer.param_groups for each in group["params"])
            if is_outdated and any(optimizer is each for each in among):
                del self.objects[name]

    def begin(self) -> None:
        """Call this when the loop starts, before any state is restored."""
        self._identities = {name: loading.find_identities(item) for name, item in self.of_type(dict).items()}

    def ids(self) -> set[int]:
        """Of the objects, and of the entries of the dicts."""
        entries = (value for each in self.of_type(dict).values() for value in each.values())
        return set(map(id, [*self.objects.values(), *entries]))

    def of_type(self, kind: type[T]) -> dict[str, T]:
        return {name: item for name, item in self.objects.items() if isinstance(item, kind)}

    def enabled_scalers(self) -> list[GradScaler]:
        return [scaler for scaler in self.of_type(GradScaler).values() if scaler.is_enabled()]

    def index(self) -> ModuleIndex:
        if not self._index.is_current():
            self._index = ModuleIndex(self.of_type(nn.Module))
        return self._index

    @contextmanager
    def keeping_modes(self) -> Iterator[None]:
        """Afterwards, each module is in training or evaluation mode as it was before."""
        modes = [(part, part.training) for module in self.of_type(nn.Module).values() for part in module.modules()]
        try:
            yield
        finally:
            set_modes(modes)

    def parameter_groups(self) -> dict[str, list[list[str]]]:
        """For each optimizer, the names of the parameters in each of its groups."""
        names = self.index().parameters
        optimizers = self.of_type(Optimizer)
        for name, optimizer in optimizers.items():
            for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
                if parameter not in names:
                    raise UsageError(
                        Message(
                            "untracked-parameter",
                            "{name} updates a parameter of shape {shape} that is in no tracked module, so members "
                            "would neither share nor average it",
                            "Pass its module to job.track(...); put a lone parameter in an nn.ParameterList",
                            name=name,
                            shape=tuple(parameter.shape),
                        )
                    )
        return {
            name: [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]
            for name, optimizer in optimizers.items()
        }

    def describe(self) -> dict[str, str]:
        """What must be alike in two scripts for one to load the other's state. The keys are `compatibility`'s."""
        facts = {"tracked": ", ".join(sorted(self.objects.keys() - self.implied))}
        for parameter, name in self.index().parameters.items():
            if nn.parameter.is_lazy(parameter):
                raise UsageError(f"{name} has no shape yet: run one forward pass before the loop")
            facts[f"shape/{name}"] = str(tuple(parameter.shape))
            facts[f"dtype/{name}"] = str(parameter.dtype)
        for name, groups in self.parameter_groups().items():
            facts[f"param_groups/{name}"] = str(len(groups))
            facts |= {f"param_group/{index}/{name}": ", ".join(group) for index, group in enumerate(groups)}
        return facts

    def capture(self) -> dict[str, Any]:
        """The state, which still shares its tensors with the live objects."""
        state = {}
        numpy_types = {}
        for name, item in self.objects.items():
            state[name], numpy_types[name] = _state_of(item)
        loose = [name for name, item in self.objects.items() if not isinstance(item, nn.Module | Optimizer)]
        return {
            "state": state,
            "on_device": {name: [not tensor.is_cpu for tensor in tensors_in(state[name])] for name in loose},
            "numpy_types": numpy_types,
            "originals": {
                name: loading.find_originals(self.objects[name], ids) for name, ids in self._identities.items()
            },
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

    def find_own(self, captured: dict[str, Any]) -> dict[Tensor, Tensor]:
        """For the blanks in `captured`, those of the modules' tensors that have the same place and layout."""
        self._arrange(captured)  # First, since a module's `train` may change its weights.
        targets: dict[Tensor, Tensor] = {}
        taken: set[object] = set()
        for name, module in self.of_type(nn.Module).items():
            for key, own in _state_of(module)[0].items():
                blank = captured["state"][name].get(key)
                if _can_take(own, blank) and blank not in targets and identity(own) not in taken:
                    targets[blank] = own
                    taken.add(identity(own))
        return targets

    def allocate(
        self, captured: dict[str, Any], blanks: list[Tensor], device: torch.device, *, free_old: bool
    ) -> list[Tensor]:
        """Give memory to the `blanks` in `captured` that are on the meta device: a module's own, where it fits.

        With `free_old`, nothing can need the present state again, so optimizers and dicts free theirs first.
        """
        targets = {blank: own for blank, own in self.find_own(captured).items() if blank.is_meta}
        if free_old:
            for optimizer in self.of_type(Optimizer).values():
                with guards.bypassed():  # Shards are not part of what is being loaded.
                    loading.free_state(optimizer)
            for name, entries in self.of_type(dict).items():
                loading.free_replaced(entries, captured.get("originals", {}).get(name, []))
        else:  # A transfer that breaks off must not leave one worker's packed weights with another's scales.
            for name, module in self.of_type(nn.Module).items():
                for layer in extra_entries.find_layers(module, _state_of(module)[0]):
                    for key in layer:
                        if isinstance(blank := captured["state"][name].get(key), Tensor):
                            targets.pop(blank, None)
        new = {
            blank: torch.empty_like(blank, device=device) for blank in blanks if blank.is_meta and blank not in targets
        }
        return [targets.get(blank, new.get(blank, blank)) for blank in blanks]

    def restore(self, captured: dict[str, Any], device: torch.device) -> None:
        self._arrange(captured)
        # When a job begins, most objects are equal already, and a faulty `load_state_dict` could only harm them.
        due = self.find_unequal(checksums(captured["state"])) if captured.get("round") == 0 else self.objects
        self.lacking = self.implied - captured["state"].keys()
        for name in (name for name in due if name not in self.lacking):
            state = to_numpy(captured["state"][name], captured["numpy_types"][name])
            state = loading.to_devices(state, captured["on_device"].get(name, []), device)
            with _blaming_the_script(name):
                _load(name, self.objects[name], state, captured.get("originals", {}).get(name, []))
        frozen = set(captured["frozen"])
        for parameter, name in self.index().parameters.items():
            parameter.requires_grad_(name not in frozen)

    def find_unequal(self, wanted: dict[str, int]) -> list[str]:
        """The names of the objects whose state does not have these checksums."""
        own = checksums({name: _state_of(item)[0] for name, item in self.objects.items()})
        return [name for name in own if own[name] != wanted.get(name, own[name])]

    def set_parameter_groups(self, wanted: dict[str, list[list[str]]]) -> None:
        """The reverse of `parameter_groups`. During training a script may add groups, or put in new parameters."""
        parameters = {name: parameter for parameter, name in self.index().parameters.items()}
        for name, optimizer in self.of_type(Optimizer).items():
            groups = [[parameters[key] for key in keys] for keys in wanted[name]]
            before = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            del optimizer.param_groups[len(groups) :]
            for own, group in zip(optimizer.param_groups, groups, strict=False):
                own["params"][:] = group
            for number in range(len(optimizer.param_groups), len(groups)):
                is_named = number > 0 and "param_names" in optimizer.param_groups[0]
                named = list(zip(wanted[name][number], groups[number], strict=True))
                optimizer.add_param_group({"params": named if is_named else groups[number]})
            for dropped in before.difference(*groups):
                guards.state_of(optimizer).pop(dropped, None)

    def _arrange(self, captured: dict[str, Any]) -> None:
        """Take over the parameter groups, and which modules are in training mode."""
        self.set_parameter_groups(captured["parameter_groups"])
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


@guards.bypassed()
def _state_of(item: Any) -> tuple[Any, dict[int, str]]:
    """With the types that NumPy's scalars in it had. A sharded weight is None, and a sharded optimizer has no state."""
    if isinstance(item, nn.Module):
        state = _rekeyed(item.state_dict(), {})
        state.update({key: None for key, value in state.items() if isinstance(value, guards.ShardedWeight)})
        return state, {}
    return to_python(dict(item) if isinstance(item, dict) else item.state_dict())


def _rekeyed(state: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    """A module's state under plain keys, or under those that `keys` gives for them."""
    result: Any = OrderedDict((keys.get(key, plain(key)), value) for key, value in state.items())
    result._metadata = {keys.get(key, plain(key)): value for key, value in getattr(state, "_metadata", {}).items()}
    return result  # type: ignore[no-any-return]


def _can_take(own: Any, blank: Any) -> bool:
    if not (type(own) is Tensor and type(blank) is Tensor and is_plain(own) and is_plain(blank)):
        return False
    if not (own.is_cuda if blank.is_meta else own.is_cpu and blank.is_cpu):
        return False
    return (own.dtype, own.shape, own.stride()) == (blank.dtype, blank.shape, blank.stride())


@contextmanager
def _blaming_the_script(name: str) -> Iterator[None]:
    """Any other error would count as bad luck, and the job would go on without each worker that tried to join it."""
    try:
        yield
    except (ReknitError, MemoryError, OSError):
        raise
    except Exception as error:
        said = " ".join(str(error).split())[:300]
        if isinstance(error, RuntimeError) and _OF_THE_MACHINE.search(said):
            raise
        raise UsageError(
            f"{name} could not load the job's state, so no worker can join and the job cannot resume: "
            f"{type(error).__name__}: {said}. Its load_state_dict() must accept all that its state_dict() gives"
        ).with_traceback(error.__traceback__) from None


@guards.bypassed()
def _load(name: str, item: Any, state: Any, originals: list[str]) -> None:
    if isinstance(item, nn.Module):
        own = item.state_dict()
        state = _rekeyed(state, {plain(key): key for key in [*getattr(own, "_metadata", ()), *own]})
        state.update({key: value for key, value in own.items() if isinstance(value, guards.ShardedWeight)})
        extra_entries.load_module(item, state, name)
    elif isinstance(item, dict):
        loading.refill(item, state, set(originals))
    elif isinstance(item, Optimizer):
        loading.load_optimizer(item, state)
    else:
        item.load_state_dict(state)
