"""Compares a checkpoint's recipe with the script's, and with `--allow changes` makes the script's take effect."""

import copy
import itertools
import warnings
from numbers import Real
from typing import Any

import msgspec
from torch import Tensor
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from reknit.recipe import compare_commands
from reknit.training.data import same_data
from reknit.training.state.recipe import Recipe, as_text, group_key
from reknit.training.state.training_state import TrainingState
from reknit.training.warn import some_of

_SHOWN = 4


class Changes:
    """How the script, as it has built its objects, differs from the run that wrote a checkpoint."""

    def __init__(self, state: TrainingState, content: dict[str, Any]) -> None:
        """A checkpoint from before format 3 has no recipe, and differs only in the settings that it does have."""
        self._tracked = state.tracked
        self._own = own = state.recipe
        self.has_recipe = "recipe" in content
        self.saved = saved = msgspec.convert(content["recipe"], Recipe) if self.has_recipe else own
        self._built = state.built_with
        self.first: dict[str, str] = content.get("built_with", {})
        """The optimizers' and schedulers' settings as the checkpoint's run had built them."""
        self.regrouped: list[str] = []
        self.classes = [name for name, kind in own.classes.items() if saved.classes.get(name, kind) != kind]
        self.trainer = [key for key, value in own.trainer.items() if saved.trainer.get(key, value) != value]
        self.frozen = sorted(set(own.frozen) ^ set(saved.frozen))
        self.command = compare_commands(own.command, saved.command) if own.command and saved.command else ""
        fingerprints = state.terms.data_fingerprint, content.get("data_fingerprint", {})
        self.data = same_data.find_change(*fingerprints) if self.has_recipe else None
        self._replays: list[tuple[LRScheduler, int]] = []

    @property
    def settings(self) -> list[str]:
        return [key for key, value in self._built.items() if self.first.get(key, value) != value]

    def describe(self, *, command: bool = True, data: bool = True, settings: bool = True) -> str:
        """It is empty if nothing that is asked for has changed."""
        own, saved = self._own, self.saved
        found = [f"the command has {self.command}"] if command and self.command else []
        found += [f"the data has changed: {self.data}"] if data and self.data else []
        found += [f"{name} is {own.classes[name]}, and was {saved.classes[name]}" for name in self.classes]
        found += [f"{key} is {own.trainer[key]}, and was {saved.trainer[key]}" for key in self.trainer]
        if self.frozen:
            found.append(f"{some_of(self.frozen)} is {'now' if self.frozen[0] in own.frozen else 'no longer'} frozen")
        found += [f"{name} updates other parameters" for name in self.regrouped]
        return _joined(found + (self.show(self.settings) if settings else []))

    def show(self, settings: list[str]) -> list[str]:
        return [f"{key} is {self._built[key]}, and was {self.first[key]}" for key in settings]

    def find_other_optimizer(self, content: dict[str, Any]) -> str | None:
        """One kind of optimizer cannot go on from another's state."""
        for name, optimizer in self._tracked.of_type(Optimizer).items():
            if name in self.classes:
                return f"{name} is {self._own.classes[name]}, and was {self.saved.classes[name]}"
            saved = next(iter(content["state"].get(name, {}).get("param_groups", ())), None)
            if saved and not self.has_recipe and ("betas" in saved) != ("betas" in optimizer.param_groups[0]):
                settings = ", ".join(key for key in saved if key != "params")
                return f"{name} is {type(optimizer).__name__}, and was of another class, with the settings {settings}"
        return None

    def put_into(self, content: dict[str, Any]) -> list[str]:
        """Edit a checkpoint before it is restored. Returns the settings whose new values have no plain meaning."""
        frozen = set(self._own.frozen).intersection(self.frozen)
        content["frozen"] = sorted(set(content["frozen"]).difference(self.frozen) | frozen)
        unclear = []
        for name, optimizer in self._tracked.of_type(Optimizer).items():
            schedulers = {
                key: each
                for key, each in self._tracked.of_type(LRScheduler).items()
                if getattr(each, "optimizer", None) is optimizer
            }
            groups = content["state"][name].get("param_groups", [])
            is_replayed = self._plan_replay(name, schedulers, content["state"])
            for number, (own, saved) in enumerate(zip(optimizer.param_groups, groups, strict=False)):
                unclear += self._edit_group(name, number, own, saved, is_replayed=is_replayed)
            for key, scheduler in () if is_replayed else schedulers.items():
                changed = [each for each in self.settings if each.startswith(f"{key}.")]
                if isinstance(scheduler, ReduceLROnPlateau) and key not in self.classes:
                    own_state = scheduler.state_dict()
                    content["state"][key] |= {at: own_state[at] for at in own_state if f"{key}.{at}" in changed}
                else:
                    unclear += changed + [key] * (key in self.classes)
        return unclear

    def replay_schedules(self) -> None:
        """Call this once the checkpoint is restored. The rate is then what the new schedule has at this step."""
        with warnings.catch_warnings(action="ignore"):  # torch warns of a scheduler that steps before its optimizer.
            for done in range(max((steps for _, steps in self._replays), default=0)):
                for scheduler in (scheduler for scheduler, steps in self._replays if done < steps):
                    scheduler.step()

    def _plan_replay(self, name: str, schedulers: dict[str, LRScheduler], state: dict[str, Any]) -> bool:
        """Returns whether this optimizer's schedulers start again as they were built, and step up to the present."""
        prefixes = tuple(f"{key}." for key in schedulers)
        has_changed = (
            any(key.startswith(prefixes) or (key.startswith(f"{name}.") and "['lr']" in key) for key in self.settings)
            or any(key in self.classes for key in schedulers)
            or any(isinstance(each, LambdaLR) for each in schedulers.values())  # Its settings are inside a function.
        )
        steps = {key: _position(state[key]) - _position(each.state_dict()) for key, each in schedulers.items()}
        needs_a_metric = any(isinstance(each, ReduceLROnPlateau) for each in schedulers.values())
        is_plain = not needs_a_metric and all(type(each) is int and each >= 0 for each in steps.values())
        if not (schedulers and has_changed and is_plain):
            return False
        for key, scheduler in schedulers.items():
            state[key] = copy.deepcopy(scheduler.state_dict())
            self._replays.append((scheduler, steps[key]))
        return True

    def _edit_group(
        self, name: str, number: int, own: dict[str, Any], saved: dict[str, Any], *, is_replayed: bool
    ) -> list[str]:
        unclear = []
        is_sgd = isinstance(self._tracked.objects[name], SGD)
        for key, value in own.items():
            setting = group_key(name, number, key)
            if is_replayed and (key in ("lr", "initial_lr") or key not in saved):
                saved[key] = copy.deepcopy(value)
            elif setting not in self.settings:
                continue
            elif not _are_numbers(value) or (key == "momentum" and not saved[key] and not is_sgd):
                unclear.append(setting)  # The optimizer would need other state, as for `amsgrad`.
            elif is_replayed or as_text(saved[key]) == self.first[setting]:
                saved[key] = copy.deepcopy(value)
            elif key == "lr" and self.first[setting] not in ("0", "0.0", "None"):
                saved[key] = saved[key] * float(self._built[setting]) / float(self.first[setting])
            else:
                unclear.append(setting)  # The loop has changed it too.
        return unclear


def regroup(state: TrainingState, content: dict[str, Any]) -> list[str]:
    """Edit a checkpoint for a script that gives its optimizers other parameters, as after unfreezing a layer.

    Each parameter keeps its state. Returns the names of the optimizers that were edited.
    """
    edited = []
    for name, groups in state.tracked.parameter_groups().items():
        old = content["parameter_groups"].get(name, groups)
        first = [content["fixed"].get(f"param_group/{number}/{name}") for number in range(len(old))]
        saved = content["state"].get(name, {})
        has_loop_changed_them = first != list(map(", ".join, old))
        if (
            old == groups
            or has_loop_changed_them
            or len(old) != len(groups)
            or saved.keys() != {"state", "param_groups"}
        ):
            continue
        numbers = {key: number for number, key in enumerate(key for group in groups for key in group)}
        was = zip((at for group in saved["param_groups"] for at in group["params"]), itertools.chain(*old), strict=True)
        saved["state"] = {
            numbers[key]: saved["state"][at] for at, key in was if key in numbers and at in saved["state"]
        }
        own_groups = state.tracked.objects[name].param_groups
        for number, (own, group) in enumerate(zip(own_groups, saved["param_groups"], strict=True)):
            group |= {"params": [numbers[key] for key in groups[number]]}
            group |= {"param_names": own["param_names"]} if "param_names" in own else {}
            content["fixed"][f"param_group/{number}/{name}"] = ", ".join(groups[number])
        content["parameter_groups"][name] = groups
        content.get("structure", {}).get("before_step", {}).get("groups", {})[name] = groups
        edited.append(name)
    return edited


def _position(state: dict[str, Any]) -> Any:
    """How often a scheduler has stepped. A `ChainedScheduler` leaves the counting to those that it holds."""
    return (
        state["last_epoch"] if "last_epoch" in state else _position(state.get("_schedulers", [{"last_epoch": 0.5}])[0])
    )


def _are_numbers(value: Any) -> bool:
    items = value if isinstance(value, tuple | list) else [value]
    return all(isinstance(each, Real | Tensor) and not isinstance(each, bool) for each in items)


def _joined(found: list[str]) -> str:
    return "; ".join(found[:_SHOWN] + ["and more"] * bool(found[_SHOWN:]))
