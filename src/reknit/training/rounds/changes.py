"""Compares a checkpoint's recipe with the script's, and with `--allow changes` makes the script's take effect."""

import ast
import copy
import itertools
import warnings
from numbers import Real
from typing import Any

import msgspec
from torch import Tensor, nn
from torch.optim import SGD, Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from reknit.recipe import compare_commands
from reknit.training.data import same_data
from reknit.training.data.plan import Recount
from reknit.training.state.recipe import (
    FIRST_RATE,
    SAMPLES_IN_A_STEP,
    Recipe,
    as_text,
    group_key,
    numbers_in,
    small_buffer_sums,
)
from reknit.training.state.schedulers import is_scheduler_of
from reknit.training.state.training_state import TrainingState
from reknit.training.warn import some_of

_SHOWN = 4
_NO_RATE = ("0", "0.0", "None")
_PROPORTIONAL = (
    *(lr_scheduler.ConstantLR, lr_scheduler.ExponentialLR, lr_scheduler.LambdaLR, lr_scheduler.LinearLR),
    *(lr_scheduler.MultiplicativeLR, lr_scheduler.MultiStepLR, lr_scheduler.PolynomialLR, lr_scheduler.StepLR),
    *(lr_scheduler.CosineAnnealingLR, lr_scheduler.CosineAnnealingWarmRestarts),
)
"""Without an `eta_min`, twice the first rate gives twice the rate in every step."""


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
        self.kept_buffers: list[str] = []
        """The buffers that the script now builds with other values. They may be random, so they stay as they were."""
        self._shifts: dict[str, int] = {}
        """By how many steps each of these schedulers is to be moved."""
        self._replays: list[tuple[LRScheduler, int]] = []
        self._in_charge: list[LambdaLR] = []
        """Those that have set the present rate. Their settings are inside a function, which may have changed."""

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

    def recount(self, recount: Recount, progress: dict[str, Any]) -> None:
        """If the batch has changed, the length and the schedules go on from the same share of the samples."""
        if SAMPLES_IN_A_STEP in self.trainer:
            epoch, offset = progress["cursor"]
            counted = recount.steps_before(epoch, offset + sum(lane[-1] for lane in progress["lanes"].values()))
            self._shifts = dict.fromkeys(recount.schedulers, counted - progress["step"] + progress["extra_steps"])
            progress["extra_steps"] = progress["step"] - counted

    def put_into(self, content: dict[str, Any]) -> list[str]:
        """Edit a checkpoint before it is restored. Returns the settings whose new values have no plain meaning."""
        frozen = set(self._own.frozen).intersection(self.frozen)
        content["frozen"] = sorted(set(content["frozen"]).difference(self.frozen) | frozen)
        unclear = []
        for name, optimizer in self._tracked.of_type(Optimizer).items():
            unclear += self._edit_optimizer(name, optimizer, content["state"])
        self._edit_others(content["state"])
        return unclear

    def replay_schedules(self) -> None:
        """Call this once the checkpoint is restored. The rate is then what the new schedule has at this step."""
        with warnings.catch_warnings(action="ignore"):  # torch warns of a scheduler that steps before its optimizer.
            for done in range(max((steps for _, steps in self._replays), default=0)):
                for scheduler in (scheduler for scheduler, steps in self._replays if done < steps):
                    scheduler.step()
            for scheduler in self._in_charge:
                scheduler.last_epoch -= 1
                scheduler._step_count -= 1
                scheduler.step()

    def _edit_optimizer(self, name: str, optimizer: Optimizer, state: dict[str, Any]) -> list[str]:
        """A new rate scales the old one, which keeps what the loop has done to it. A new schedule is replayed."""
        found = self._tracked.of_type(LRScheduler).items()
        schedulers = {key: each for key, each in found if key in state and is_scheduler_of(each, optimizer)}
        groups = state[name].get("param_groups", [])
        changed = [each for each in self.settings if each.startswith(tuple(f"{key}." for key in schedulers))]
        changed = [each for each in changed if not each.endswith(".base_lrs") or "[" in each]
        changed += [key for key in schedulers if key in self.classes]
        for key, plateau in schedulers.items():
            if isinstance(plateau, ReduceLROnPlateau) and key not in self.classes:
                own = {at: each for at, each in plateau.state_dict().items() if f"{key}.{at}" in changed}
                state[key] |= own
                changed = [each for each in changed if each.removeprefix(f"{key}.") not in own]
        rates = [each for each in self.settings if each.startswith(f"{name}.") and "['lr" in each]
        is_replayed = bool(changed or (rates and not all(map(_is_proportional, schedulers.values()))))
        if is_replayed and not self._plan_replay(schedulers, state, groups):
            return changed or rates
        if not is_replayed:
            self._scale_schedules(schedulers, state, groups)
        pairs = enumerate(zip(optimizer.param_groups, groups, strict=False))
        return [each for at, (own, saved) in pairs for each in self._edit_group(name, at, own, saved, is_replayed)]

    def _plan_replay(self, schedulers: dict[str, LRScheduler], state: dict[str, Any], groups: list[Any]) -> bool:
        """Have the schedulers start again as they were built. Returns False unless they alone have made the rate."""
        steps = {key: _position(state[key]) - _position(each.state_dict()) for key, each in schedulers.items()}
        moved = [key for key in schedulers if steps[key]]
        needs_a_metric = any(isinstance(schedulers[key], ReduceLROnPlateau) for key in moved)
        are_counted = all(type(each) is int and each >= 0 for each in steps.values())
        go_together = are_counted and len({steps[key] for key in moved}) < 2
        has_set_the_rate = not moved or any(_has_set_the_rate(state[key], groups) for key in moved)
        has_kept_its_base = all(
            self.first.get(f"{key}.base_lrs") in (None, as_text(state[key].get("base_lrs"))) for key in moved
        )
        if needs_a_metric or not (go_together and has_set_the_rate and has_kept_its_base):
            return False
        for key, scheduler in schedulers.items():
            state[key] = copy.deepcopy(scheduler.state_dict())
            self._replays.append((scheduler, steps[key] + self._shifts.get(key, 0)))
        return True

    def _scale_schedules(self, schedulers: dict[str, LRScheduler], state: dict[str, Any], groups: list[Any]) -> None:
        for key, scheduler in schedulers.items():
            saved = state[key]
            if isinstance(scheduler, LambdaLR) and _has_set_the_rate(saved, groups):
                self._in_charge.append(scheduler)
                saved["last_epoch"] = max(saved["last_epoch"] + self._shifts.get(key, 0), 0)
            if f"{key}.base_lrs" in self.settings:
                first, built = self._values(f"{key}.base_lrs")
                saved["base_lrs"] = list(map(_scaled, saved["base_lrs"], first, built))

    def _values(self, setting: str) -> tuple[Any, Any]:
        """What a number was built as when the run began, and what it is built as now."""
        return ast.literal_eval(self.first[setting]), ast.literal_eval(self._built[setting])

    def _edit_group(
        self, name: str, number: int, own: dict[str, Any], saved: dict[str, Any], is_replayed: bool
    ) -> list[str]:
        unclear = []
        is_sgd = isinstance(self._tracked.objects[name], SGD)
        for key, value in own.items():
            setting = group_key(name, number, key)
            if is_replayed and (key in ("lr", "initial_lr") or key not in saved):
                saved[key] = copy.deepcopy(value)
            elif key in ("lr", "initial_lr"):
                first_rate = group_key(name, number, FIRST_RATE)
                has_first_rate = key == "lr" and self.first.get(first_rate, "0") not in _NO_RATE
                setting = first_rate if has_first_rate else group_key(name, number, "lr")
                if setting in self.settings and key in saved:
                    saved[key] = _scaled(saved[key], *self._values(setting))
            elif setting not in self.settings:
                continue
            elif not _are_numbers(value) or (key == "momentum" and not saved[key] and not is_sgd):
                unclear.append(setting)  # The optimizer would need other state, as for `amsgrad`.
            elif is_replayed or as_text(saved[key]) == self.first[setting]:
                saved[key] = copy.deepcopy(value)
            else:
                unclear.append(setting)  # The loop has changed it too.
        return unclear

    def _edit_others(self, state: dict[str, Any]) -> None:
        """A number that the loop has left as it was built is a setting, such as an average's decay."""
        first = self.saved.others
        changed = {key: first[key] for key, value in self._own.others.items() if first.get(key, value) != value}
        for name, item in self._tracked.objects.items() if changed else ():
            if isinstance(item, nn.Module):
                saved = {f"{name}.{key}": each for key, each in state[name].items() if f"{name}.{key}" in changed}
                self.kept_buffers += [key for key, each in small_buffer_sums(saved).items() if each == changed[key]]
            elif keys := {key for key, each in numbers_in(name, state.get(name)).items() if each == changed.get(key)}:
                state[name] |= {key: each for key, each in item.state_dict().items() if f"{name}.{key}" in keys}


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


def _is_proportional(scheduler: LRScheduler) -> bool:
    return type(scheduler) in (*_PROPORTIONAL, ReduceLROnPlateau) and not getattr(scheduler, "eta_min", 0)


def _has_set_the_rate(scheduler_state: dict[str, Any], groups: list[Any]) -> bool:
    return as_text(scheduler_state.get("_last_lr")) == as_text([group["lr"] for group in groups])


def _scaled(saved: Any, first: float | None, built: float | None) -> Any:
    """`saved` was `first` when the run began, and the script now begins with `built`."""
    if first and built is not None and (saved != first or isinstance(saved, Tensor)):
        return saved * (built / first)
    return built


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
