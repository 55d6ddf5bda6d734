"""Loads a checkpoint into the training state, calls the script's `on_resume` functions, and names lost settings."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from reknit.core.effects import StateInfo
from reknit.errors import CheckpointError, UsageError
from reknit.training.checkpoints.initial_weights import put_back
from reknit.training.checkpoints.reader import Reader
from reknit.training.checkpoints.writer import SaveRequest, Writer
from reknit.training.data import same_data
from reknit.training.data.plan import BatchPlan
from reknit.training.rounds.placement import Placement
from reknit.training.state.checksums import checksums
from reknit.training.state.compatibility import first_difference
from reknit.training.state.serialize import as_python
from reknit.training.state.tracked import Bookkeeping, TrackedObjects
from reknit.training.state.training_state import TrainingState
from reknit.training.tensors import pytree
from reknit.training.warn import WarnOnce, some_of
from reknit.wording import Message

_NO_SETTING = re.compile(
    r"\b(params|param_names|initial_lr|_?last_(lr|epoch)|_step_count|_is_initial|_get_lr_called_within_step"
    r"|best|num_bad_epochs|cooldown_counter|T_cur|T_i)\b"
)
_SHOWN = 4


class Hook(NamedTuple):
    """A function that was given to `job.on_resume`."""

    fn: Callable[[], object]
    loop: int
    """The loop before which it was given."""


class Resume:
    def __init__(
        self,
        reader: Reader,
        writer: Writer,
        state: TrainingState,
        placement: Placement,
        hooks: list[Hook],
        plan: BatchPlan,
        warn: WarnOnce,
        *,
        exact: bool,
    ) -> None:
        """Make it when the loop starts, before any state is restored."""
        self.folder = reader.folder
        self._reader = reader
        self._writer = writer
        self._state = state
        self._placement = placement
        self._hooks = hooks
        self._plan = plan
        self._warn = warn
        self._exact = exact
        self._built = _settings(state.tracked, as_built=True)
        state.built_with = dict(self._built)

    def find(self) -> tuple[int | None, str | None]:
        """The step of the newest valid checkpoint, or why there is none although there should be."""
        try:
            step = self._reader.find()
            self._raise_version_base()  # A job may start afresh beside named checkpoints.
        except CheckpointError as error:
            return None, str(error)
        return step, None

    def load(self) -> StateInfo:
        """Resume from the checkpoint that `find` has found. One worker does this, and sends the others its state."""
        info = self._load_found()
        if not self._reader.has_later_loop():
            self._apply_the_scripts_changes(info)
        elif not self._plan.is_finished(self._state.progress):
            loop = self._reader.loop
            raise UsageError(
                f"loop {loop} ended after step {info.step}, and a later loop has trained on from there, so it cannot "
                "be extended. Give it the epochs and max_steps that it had, or first set the later loops aside with "
                f"`reknit checkpoint rollback DIR {info.step} --loop {loop}`"
            )
        return info

    def load_final(self, step: int) -> bool:
        """Take on the state in which this loop has ended. Returns False if this worker cannot read that."""
        try:
            if self._reader.find(step) is None:
                return False
        except CheckpointError as error:
            self._warn.each_time(str(error))
            return False
        self._load_found()
        return True

    def find_later(self, step: int) -> int | None:
        """For a worker that has joined a job at `step`: the step of a valid checkpoint beyond that."""
        if (later := self._reader.read_later(step)) is None:
            return None
        file, content = later
        found = f"the job is at step {step}, but this node has {self.folder.path_of(file.file_name)}"
        if difference := first_difference(self._state.settings.fixed, content["fixed"], "in the checkpoint"):
            self._warn.each_time(f"{found}, which is another job's: {difference}. Move it away before the next resume")
            return None
        self._warn.each_time(
            f"{found}. The job goes on from there only if it was launched less than --join-timeout ago"
        )
        return file.id.step

    def _load_found(self) -> StateInfo:
        state = self._state
        file, content = self._reader.read(is_mapped=self._placement.is_sharded)
        path = self.folder.path_of(file.file_name)
        if difference := first_difference(state.settings.fixed, content["fixed"], "in the checkpoint"):
            raise UsageError(
                f"cannot resume from {path}: {difference}. Use the same as before, or another folder to start a new job"
            )
        put_back(state.tracked, content, path)
        if "data_fingerprint" in content:
            same_data.warn_if_changed(state.settings.data_fingerprint, content["data_fingerprint"], self._warn)
        content = self._placement.take_shards(content)
        saved = checksums(content["state"])  # This comes first, since a `load_state_dict` may take its argument apart.
        info = state.restore(content, same_threads=self._exact)
        of_adapters = state.tracked.of_type(Bookkeeping)
        if unequal := [name for name in state.tracked.find_unequal(saved) if name not in of_adapters]:
            self._warn(
                f"after the resume, {some_of(unequal)} does not have the state that was saved. Its load_state_dict() "
                "must put back all that its state_dict() gives, or training goes on from other values"
            )
        self._raise_version_base()
        self._writer.note_loaded(file.file_name, SaveRequest(state, info, version=0))
        self.folder.has_seen_any = True
        return info

    def _raise_version_base(self) -> None:
        progress = self._state.progress
        progress.version_base = max(progress.version_base, self._reader.next_version())

    def _apply_the_scripts_changes(self, info: StateInfo) -> None:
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
            self._warn(
                Message(
                    "changed-settings",
                    "the script's settings have changed since the job began: {shown}. The checkpoint's are used",
                    "To change them, set them in a function that you give to job.on_resume",
                    shown=shown + "; and more" * bool(lost[_SHOWN:]),
                )
            )
        if self._hooks and info.mid_step:
            state.keep_for_inner_loop(state.capture(info))

    def _run_hooks(self) -> None:
        once = self._run_once()
        twice = self._run_once()
        if names := [name for name in once | twice if once.get(name) != twice.get(name)]:
            raise UsageError(
                f"a function given to job.on_resume changes {some_of(names)} again when it is called a second time. "
                "It also runs whenever the job resumes by itself, so it must set values and not adjust them: "
                "write group['lr'] = 1e-4, and not group['lr'] *= 0.1"
            )

    def _run_once(self) -> dict[str, int]:
        state = self._state
        for hook in self._hooks:
            before = _settings(state.tracked, as_built=False)
            hook.fn()
            after = _settings(state.tracked, as_built=False)
            if hook.loop < self._reader.loop and (changed := [key for key in after if after[key] != before.get(key)]):
                self._warn(
                    f"a function that was given to job.on_resume before loop {hook.loop} has set {some_of(changed)} "
                    f"in loop {self._reader.loop}. If it was meant for the earlier loop alone, give each loop's "
                    "optimizer a variable of its own"
                )
        self._placement.require_intact()
        state.structure.review()
        return checksums(state.tracked.capture()["state"] | state.carried_settings())


def _settings(tracked: TrackedObjects, *, as_built: bool) -> dict[str, str]:
    """The settings of optimizers and schedulers. A scheduler has already changed its optimizer's first rate."""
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
