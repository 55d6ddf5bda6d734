"""The shards that this worker has. Shards are numbered as the tracked parameters are, and may be empty."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reknit.errors import UsageError
from reknit.training.checkpoints.initial_weights import Key, parameters_by_key
from reknit.training.sharding.request import parameters_of
from reknit.training.state import guards
from reknit.training.state.guards import ShardedState, ShardedWeight
from reknit.training.state.tracked import TrackedObjects
from reknit.training.tensors import map_tensors
from reknit.wording import Message


class Content(NamedTuple):
    weight: Tensor | None
    states: dict[str, Any]
    """Each optimizer's state, by its tracked name."""
    is_settled: bool
    """If not, it is still in a mapped file, on the host, or of another dtype, and its owners will copy it."""


class Holdings:
    def __init__(
        self,
        tracked: TrackedObjects,
        optimizers: dict[str, Optimizer],
        weights: list[nn.Parameter],
        device: torch.device,
    ) -> None:
        """Takes the whole state away from the script, and puts guards in its place."""
        self.optimizers = optimizers
        self._tracked = tracked
        self._device = device
        self.parameters = list(tracked.index().parameters)
        self.names = list(tracked.index().parameters.values())
        self.numbers: dict[Tensor, int] = {parameter: shard for shard, parameter in enumerate(self.parameters)}
        self.held = set(self.numbers.values())
        self.frozen: set[int] = set()
        """The shards that `frozen.FrozenWeights` has taken over, or will. Every member counts as their owner."""
        self.owners: list[list[int]] = []
        """For each shard, its owners' ranks in the newest group. They are exactly the members that hold it."""
        self.fetch_rest: Callable[[], None] | None = None
        """After the loop, this gets the other members' shards."""
        self.keys: list[list[Key]] = [[] for _ in self.parameters]
        for key, parameter in parameters_by_key(tracked).items():
            if parameter in self.numbers:
                self.keys[self.numbers[parameter]].append(key)
        if missing := [self.names[self.numbers[each]] for each in weights if not self.keys[self.numbers[each]]]:
            raise UsageError(f"the model cannot be sharded, because its state_dict() leaves out {missing[0]}")
        self.weights = {self.numbers[each]: cast(ShardedWeight, each) for each in weights}
        self._unsettled = set(self.held)
        self._states = {
            name: ShardedState(each.state, partial(self._use_state, name)) for name, each in optimizers.items()
        }
        for weight in self.weights.values():
            if weight.is_meta:
                _move_off_meta(weight, device)
            else:
                weight.held = weight.data
            weight.on_use = self._use_weight
            weight.grad = None
            self.hide(weight)
        self.guard_states()

    def guard_states(self) -> None:
        for name, optimizer in self.optimizers.items():
            optimizer.state = self._states[name]  # type: ignore[assignment]

    def require_guarded_states(self) -> None:
        """No guard sees an assignment to `optimizer.state`, and `guard_states` would undo it."""
        for name, optimizer in self.optimizers.items():
            if optimizer.state is not self._states[name]:
                raise UsageError(
                    f"the script has replaced the state of {name}, as load_state_dict() does, but that is sharded. "
                    "Load or reset it before the loop, or between two loops"
                )

    def show(self, weight: ShardedWeight) -> None:
        """Make a held weight an ordinary parameter again."""
        weight.__class__, weight.grad = nn.Parameter, None  # type: ignore[assignment]
        weight.data = cast(Tensor, weight.held)

    def hide(self, weight: ShardedWeight) -> None:
        weight.data = guards.blank_like(weight, self._device)
        weight.__class__ = ShardedWeight

    def content(self, shard: int) -> Content:
        parameter = self.parameters[shard]
        states = {name: each.held[parameter] for name, each in self._states.items() if each.held.get(parameter)}
        return Content(
            self.weights[shard].held if shard in self.weights else None, states, shard not in self._unsettled
        )

    def put(self, shard: int, content: Content) -> None:
        self.drop([shard])
        if shard in self.weights:
            self.weights[shard].held = content.weight
        for name, state in content.states.items():
            self._states[name].held[self.parameters[shard]] = state
        self.held.add(shard)
        if not content.is_settled:
            self._unsettled.add(shard)

    def drop(self, shards: Iterable[int]) -> None:
        for shard in list(shards):
            if shard in self.weights:
                self.weights[shard].held = None
            for state in self._states.values():
                state.held.pop(self.parameters[shard], None)
            self.held.discard(shard)
            self._unsettled.discard(shard)

    def settle(self, on_progress: Callable[[], None], *, copy: bool = True) -> None:
        """Bring the held shards to where the optimizers need them, by the rules of `Optimizer.load_state_dict`."""
        groups = {
            (name, parameter): group
            for name, optimizer in self.optimizers.items()
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        for shard in sorted(self._unsettled):
            parameter = self.parameters[shard]
            (weight, states, _) = self.content(shard)
            if weight is not None:
                weight = weight.to(parameter.device, parameter.dtype, copy=copy)
            for name, state in states.items():
                group = groups.get((name, parameter), {})
                step_home = parameter.device if group.get("fused") or group.get("capturable") else None
                states[name] = {
                    key: _moved(value, step_home if key == "step" else parameter.device, copy)
                    for key, value in state.items()
                }
            self.put(shard, Content(weight, states, is_settled=True))
            on_progress()

    def in_parts(self) -> list[int]:
        """The shards whose weights a checkpoint has in its parts. The others are frozen, and every member has them."""
        trained = (each for optimizer in self.optimizers.values() for each in parameters_of(optimizer))
        return sorted({*self.weights, *(self.numbers[each] for each in trained if each.requires_grad)})

    def capture(self, shards: Iterable[int]) -> dict[str, Any]:
        """These shards, laid out as in the "state" of a checkpoint."""
        state: dict[str, Any] = defaultdict(dict)
        with_weight = set(self.in_parts())
        places = {
            name: {each: at for at, each in enumerate(parameters_of(one))} for name, one in self.optimizers.items()
        }
        for shard in shards:
            parameter = self.parameters[shard]
            for name, key in self.keys[shard] if shard in with_weight else ():
                state[name][key] = cast(Tensor, guards.weight_of(parameter)).detach()
            for name, entries in self.content(shard).states.items():
                if parameter in places[name]:
                    state[name].setdefault("state", {})[places[name][parameter]] = entries
        return dict(state)

    def take_from(self, checkpoint: dict[str, Any], shards: Iterable[int]) -> None:
        """Hold these shards as the checkpoint has them. It loses every shard, and keeps the rest of the state."""
        saved = checkpoint["state"]
        states = defaultdict[str, dict[str, Any]](dict)
        for name in self.optimizers:
            numbers = (number for group in saved[name]["param_groups"] for number in group["params"])
            names = (each for group in checkpoint["parameter_groups"][name] for each in group)
            for number, parameter in zip(numbers, names, strict=True):
                if number in saved[name]["state"]:
                    states[parameter][name] = saved[name]["state"].pop(number)
        weights = {}
        for shard in self.weights:
            for name, key in self.keys[shard]:
                weights[shard] = saved[name].get(key)
                saved[name][key] = None
        for shard in shards:
            self.put(shard, Content(weights.get(shard), states[self.names[shard]], is_settled=False))

    def lacks_every_shard(self, checkpoint: dict[str, Any]) -> bool:
        """Whether a checkpoint's main file has nothing of what is sharded here. Each shard is then whole in a part."""
        saved = checkpoint["state"]
        weights = (saved[name].get(key) for shard in self.weights for name, key in self.keys[shard])
        return all(each is None for each in weights) and not any(saved[name]["state"] for name in self.optimizers)

    def take_out(self, state: dict[str, Any], groups: dict[str, list[list[str]]]) -> dict[int, Content]:
        """Remove the shards from the `state` of some parts. `groups` has the checkpoint's parameter groups."""
        shards = {name: shard for shard, name in enumerate(self.names)}
        states = defaultdict[int, dict[str, Any]](dict)
        for name in self.optimizers:
            parameters = [each for group in groups[name] for each in group]
            for number, entries in state.pop(name, {}).get("state", {}).items():
                states[shards[parameters[number]]][name] = entries
        keys = ((shard, name, key) for shard in self.weights for name, key in self.keys[shard])
        weights = {shard: state[name].pop(key) for shard, name, key in keys if key in state.get(name, ())}
        return {shard: Content(weights.get(shard), states[shard], is_settled=False) for shard in {*weights, *states}}

    @contextmanager
    def lent(self, others: dict[int, Content]) -> Iterator[None]:
        """Meanwhile the script sees the whole state, for which `others` has the rest. It must not change it."""
        gradients = {weight: weight.grad for weight in self.weights.values()}
        for shard, content in others.items():
            self.put(shard, content)
        for weight in self.weights.values():
            self.show(weight)
        for name, optimizer in self.optimizers.items():
            optimizer.state = self._states[name].held
        try:
            yield
        finally:
            for weight, gradient in gradients.items():
                self.hide(weight)
                weight.grad = gradient
            self.guard_states()
            self.drop(others)

    def give_back_frozen(self, shards: Iterable[int], read: Callable[[int], Tensor], *, fits_on_device: bool) -> None:
        """These stay in their files, until the script does more with one than to save it."""
        weights = {shard: self.weights[shard] for shard in shards}

        def on_host(shard: int) -> Tensor:
            """A cast is kept, since the script may write to it."""
            weight, value = weights[shard], read(shard)
            if weight.held is None:
                weight.held = value.to(weight.dtype)
            return weight.held

        def load(_: Tensor) -> None:
            for shard, weight in weights.items():
                weight.held = on_host(shard).to(self._device if fits_on_device else "cpu")
                self._unguard(weight)

        for shard, weight in weights.items():
            weight.held = None
            weight.from_file = partial(on_host, shard)
            weight.on_use = load

    def give_back(self, *, fits_on_device: bool) -> None:
        """Remove the other guards. This worker must hold every shard that is not frozen."""
        if fits_on_device:
            self.settle(lambda: None, copy=False)
        for shard in self.weights.keys() & self.held:
            self._unguard(self.weights[shard])
        for name, optimizer in self.optimizers.items():
            if optimizer.state is self._states[name]:
                optimizer.state = self._states[name].held
            self._states[name].on_use = lambda: None

    def _unguard(self, weight: ShardedWeight) -> None:
        weight.held = cast(Tensor, weight.held).to(weight.dtype)
        self.show(weight)
        for name in ("held", "on_use", "from_file"):
            vars(weight).pop(name, None)

    def _use_state(self, name: str) -> None:
        self._use(
            Message(
                "used-sharded-state",
                "the script has read or changed the state of {name}, as state_dict() does, but that is sharded, and "
                "this worker has only a part",
                "Call job.checkpoint() to save it, and reknit.load_checkpoint to read it",
                name=name,
            )
        )

    def _use_weight(self, weight: Tensor) -> None:
        self._use(
            Message(
                "used-sharded-weight",
                "the script has used {name}, but the model is sharded, and this worker has only a part of it",
                "A weight can be used in the inner loop and in the fn of job.evaluate, job.predict or step.gather, "
                "and if it is in one of the blocks, only by calling that block. In place of state_dict(), call "
                "job.checkpoint() and reknit.load_checkpoint. For an EMA, or anything else that needs the weights "
                "between steps, shard only the optimizer",
                name=self.names[self.numbers[weight]],
            )
        )

    def _use(self, refusal: Message) -> None:
        if self.fetch_rest is None:
            raise UsageError(refusal)
        self.fetch_rest()


def _move_off_meta(weight: ShardedWeight, device: torch.device) -> None:
    """The parameter object stays, since optimizers already have it. Its value is yet to be made."""
    blank = nn.Parameter(guards.blank_like(weight, device), weight.requires_grad)
    vars(blank).update(vars(weight), held=None)
    torch.utils.swap_tensors(weight, blank)  # type: ignore[no-untyped-call]


def _moved(value: Any, device: torch.device | None, copy: bool) -> Any:
    return map_tensors(lambda tensor: tensor.to(device or tensor.device, copy=copy), value)
