"""What follows the load of a checkpoint: the script's `on_resume` functions, and a word on settings that were lost."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from reknit.core.effects import StateInfo
from reknit.errors import UsageError
from reknit.training.state.checksums import checksums
from reknit.training.state.serialize import as_python
from reknit.training.state.tracked import TrackedObjects
from reknit.training.state.training_state import StateManager
from reknit.training.tensors import pytree
from reknit.training.warn import some_of

_NO_SETTING = re.compile(
    r"\b(params|param_names|initial_lr|_?last_(lr|epoch)|_step_count|_is_initial|_get_lr_called_within_step"
    r"|best|num_bad_epochs|cooldown_counter|T_cur|T_i)\b"
)
_SHOWN = 4


class Resume:
    def __init__(self, state: StateManager, hooks: list[tuple[int, Callable[[], object]]], loop: int) -> None:
        """Make it when the loop starts, before any state is restored."""
        self._state, self._hooks, self._loop = state, hooks, loop
        self._built = _settings(state.tracked, as_built=True)
        state.built_with = dict(self._built)

    def after_load(self, info: StateInfo) -> None:
        state = self._state
        first = state.built_with or _settings(state.tracked, as_built=True)  # Format 1 does not have them.
        loaded = _settings(state.tracked, as_built=False)
        if self._hooks:
            self._run_hooks()
        now = _settings(state.tracked, as_built=False)
        changed = [key for key, value in self._built.items() if first.get(key, value) != value]
        lost = [key for key in changed if key in now and loaded.get(key) == now[key] != self._built[key]]
        state.built_with = self._built | {key: first[key] for key in lost}
        if lost:
            shown = "; ".join(f"{key} is {self._built[key]}, and was {first[key]}" for key in lost[:_SHOWN])
            state.warn(
                f"the script's settings have changed since the job began: {shown}{'; and more' * bool(lost[_SHOWN:])}. "
                "The checkpoint's are used. To change them, set them in a function that you give to job.on_resume"
            )
        if self._hooks and info.mid_step:
            state.keep_for_inner_loop(state.capture(info))

    def _run_hooks(self) -> None:
        once, twice = self._run_once(), self._run_once()
        if names := [name for name in once | twice if once.get(name) != twice.get(name)]:
            raise UsageError(
                f"a function given to job.on_resume changes {some_of(names)} again when it is called a second time. "
                "It also runs whenever the job resumes by itself, so it must set values and not adjust them: "
                "write group['lr'] = 1e-4, and not group['lr'] *= 0.1"
            )

    def _run_once(self) -> dict[str, int]:
        state = self._state
        for loops_before, hook in self._hooks:
            before = _settings(state.tracked, as_built=False)
            hook()
            after = _settings(state.tracked, as_built=False)
            if loops_before + 1 < self._loop and (changed := [key for key in after if after[key] != before.get(key)]):
                state.warn(
                    f"a function that was given to job.on_resume before loop {loops_before + 1} has set "
                    f"{some_of(changed)} in loop {self._loop}. If it was meant for the earlier loop alone, give each "
                    "loop's optimizer a variable of its own"
                )
        if state.holdings:
            state.holdings.require_guarded_states()
        state.structure.review()
        attributes = state.attributes.settings() | state.dataset.settings()
        return checksums(state.tracked.capture()["state"] | attributes)


def _settings(tracked: TrackedObjects, *, as_built: bool) -> dict[str, str]:
    """Of optimizers and schedulers. A scheduler has already changed the rate with which its optimizer was built."""
    roots: dict[str, Any] = {}
    for name, optimizer in tracked.of_type(Optimizer).items():
        for number, group in enumerate(optimizer.param_groups):
            rate = {"lr": group["initial_lr"]} if as_built and "initial_lr" in group else {}
            roots |= {f"{name}.param_groups[{number}][{key!r}]": each for key, each in (group | rate).items()}
    for name, scheduler in tracked.of_type(LRScheduler).items():
        roots |= {f"{name}.{key}": each for key, each in scheduler.state_dict().items()}
    leaves = (
        (root + pytree.keystr(path), leaf)
        for root, value in roots.items()
        if not _NO_SETTING.search(root.partition(".")[2])
        for path, leaf in pytree.tree_leaves_with_path(value, lambda part: not _has_dicts(part))
    )
    return {
        key: repr(pytree.tree_map(_plain, leaf))
        for key, leaf in leaves
        if not _NO_SETTING.search(key.partition(".")[2])
    }


def _has_dicts(value: Any) -> bool:
    """As the state of a scheduler that holds others does."""
    return type(value) is dict or (type(value) is list and any(type(each) is dict for each in value))


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor) else as_python(value)
