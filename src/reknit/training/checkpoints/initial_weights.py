"""For `save_frozen=False`: leaves out of a checkpoint the parameters that the script will supply again."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from reknit.errors import UsageError
from reknit.training.state import extra_entries, guards
from reknit.training.state.checksums import additive_checksum, checksums
from reknit.training.state.module_index import plain
from reknit.training.state.tracked import TrackedObjects
from reknit.training.warn import some_of
from reknit.wording import Message

Key = tuple[str, str]
"""A module's tracked name, and a key of its `state_dict`."""


class InitialWeights:
    def __init__(self, tracked: TrackedObjects) -> None:
        self._tracked = tracked
        self._seen: set[Key] = set()
        self._unchanged: dict[Key, int] = {}
        """The checksums of the parameters that have been as they were at `job.track` whenever this has looked."""

    def note_new(self, may_leave_out: Callable[[str, Tensor], bool]) -> None:
        """Call this in `job.track`. `may_leave_out` is given each new parameter after its key."""
        new = {key: value for key, value in _weights_by_key(self._tracked).items() if key not in self._seen}
        self._seen.update(new)
        chosen = {key: value for key, value in new.items() if _has_values(value) and may_leave_out(key[1], value)}
        self._unchanged |= checksums(chosen)

    def forget(self, keys: Iterable[Key]) -> None:
        """These are sharded. What is frozen of them is left out by `sharding.frozen`."""
        for key in keys:
            self._unchanged.pop(key, None)

    def forget_changed(self) -> None:
        """Call this when a loop starts, too: a resume of that loop finds the parameters as they are then."""
        if self._unchanged:
            now = checksums(
                {key: value for key, value in _weights_by_key(self._tracked).items() if key in self._unchanged}
            )
            self._unchanged = {key: value for key, value in now.items() if value == self._unchanged[key]}

    def leave_out(self, content: dict[str, Any]) -> dict[str, Any]:
        """Changes what `TrainingState.capture` returned, and returns it."""
        self.forget_changed()
        for (name, key), checksum in self._unchanged.items():
            del content["state"][name][key]
            content.setdefault("left_out", {}).setdefault(name, {})[key] = checksum
        return content


def put_back(tracked: TrackedObjects, content: dict[str, Any], path: str) -> None:
    """The reverse of `leave_out`, with the script's own parameters."""
    if not (wanted := _left_out(content)):
        return
    weights = _weights_by_key(tracked)
    in_files = _left_out(content, ["in_files"])
    for sharded in (key for key in in_files if isinstance(weights.get(key), guards.ShardedWeight)):
        del wanted[sharded]  # The members will check their slices.
    held = {key: guards.weight_of(value) for key, value in weights.items() if key in wanted}
    own = {key: value.to(weights[key].dtype) for key, value in held.items() if value is not None}
    found = checksums({key: each for key, each in own.items() if key not in in_files})
    found |= {key: additive_checksum(each, each.dtype) for key, each in own.items() if key in in_files}
    if others := [".".join(key) for key in wanted if key not in found or wanted[key] not in (None, found[key])]:
        raise UsageError(
            Message(
                "other-frozen-weights",
                "cannot resume from {path}: {name} has another value than when the job began",
                "With save_frozen=False the checkpoint holds only its checksum, so the script must load or build the "
                "very same weights before {track}",
                path=path,
                name=some_of(others),
            )
        )
    for (name, key), value in own.items():
        content["state"][name][key] = value.detach()


def describe_left_out(content: dict[str, Any], path: str, only: str | None = None) -> str | None:
    """For a reader without the script. `only` is a tracked name."""
    if not (names := [".".join(key) for key in _left_out(content) if only in (None, key[0])]):
        return None
    return (
        f"{path} was saved with save_frozen=False, so it lacks the parameters that training never changed: "
        f"{some_of(names)}. Build the model as the script did, and load this into it with strict=False"
    )


def _left_out(content: dict[str, Any], tables: Iterable[str] = ("left_out", "in_files")) -> dict[Key, int | None]:
    """A sharded job writes `in_files`, which has additive checksums."""
    modules = (item for table in tables for item in content.get(table, {}).items())
    return {(name, key): value for name, keys in modules for key, value in keys.items()}


@guards.bypassed()
def parameters_by_key(tracked: TrackedObjects) -> dict[Key, Tensor]:
    """Tied weights are there under each of their keys."""
    return {
        (name, plain(key)): value
        for name, module in tracked.of_type(nn.Module).items()
        for key, value in module.state_dict(keep_vars=True).items()
        if isinstance(value, nn.Parameter)
    }


@guards.bypassed()
def _weights_by_key(tracked: TrackedObjects) -> dict[Key, Tensor]:
    """With the scales of quantized weights, which the script supplies along with the weights."""
    weights = parameters_by_key(tracked)
    for name, module in tracked.of_type(nn.Module).items():
        state = module.state_dict(keep_vars=True)
        for layer in extra_entries.find_layers(module, state):
            if any(isinstance(state[key], nn.Parameter) for key in layer):
                extras = [key for key, is_extra in layer.items() if is_extra and type(state[key]) is Tensor]
                weights |= {(name, plain(key)): state[key] for key in extras}
    return weights


def _has_values(parameter: Tensor) -> bool:
    return not (nn.parameter.is_lazy(parameter) or parameter.is_meta or isinstance(parameter, guards.ShardedWeight))
