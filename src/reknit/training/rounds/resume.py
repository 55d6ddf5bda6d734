"""Loads a checkpoint into the training state, if it is of this run, and calls the script's `on_resume` functions."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import torch

from reknit.core.effects import Found, StateInfo
from reknit.core.member import Member
from reknit.errors import CheckpointError, UsageError
from reknit.masking import mask
from reknit.recipe import UNTRACKED, unless_allowed
from reknit.training.checkpoints import untracked_mark
from reknit.training.checkpoints.folder import CheckpointId
from reknit.training.checkpoints.initial_weights import put_back
from reknit.training.checkpoints.reader import Checkpoint, Reader
from reknit.training.data import same_data
from reknit.training.data.plan import BatchPlan
from reknit.training.rounds import logged_steps
from reknit.training.rounds.changes import Changes, regroup
from reknit.training.rounds.placement import Placement
from reknit.training.rounds.saving import Saver
from reknit.training.state.checksums import checksums
from reknit.training.state.compatibility import first_difference
from reknit.training.state.progress import Progress
from reknit.training.state.recipe import OLDER_RUN, optimizer_settings
from reknit.training.state.tracked import Bookkeeping
from reknit.training.state.training_state import TrainingState
from reknit.training.warn import WarnOnce, some_of
from reknit.wording import Message

_EVERY_LOOP = "Every launch must begin every loop, even one that is finished"


class Hook(NamedTuple):
    """A function that was given to `job.on_resume`."""

    fn: Callable[[], object]
    loop: int
    """The loop before which it was given."""


class Resume:
    def __init__(
        self,
        member: Member,
        reader: Reader,
        saver: Saver,
        state: TrainingState,
        placement: Placement,
        hooks: list[Hook],
        plan: BatchPlan,
        warn: WarnOnce,
        *,
        run_dir: str,
        exact: bool,
        is_on_cpu: bool,
    ) -> None:
        """Make it when the loop starts, before any state is restored."""
        self.logged: dict[int, logged_steps.Logged] = {}
        """What the steps must give that a resume does again."""
        self._run_dir = run_dir
        self._is_on_cpu = is_on_cpu
        self._has_marked = False
        self.reader = reader
        self.folder = reader.folder
        self._member = member
        self._saver = saver
        self._state = state
        self._placement = placement
        self._hooks = hooks
        self._plan = plan
        self._warn = warn
        self._exact = exact
        self._allows_changes = state.terms.allows_changes

    def find(self, run: str) -> Found:
        """`run` is the id of the job's run, if that is known yet."""
        reader = self.reader
        try:
            reader.set_aside_other_runs(run)
            step = reader.find()
            self._raise_version_base()  # A job may start afresh beside named checkpoints.
            if step is None:
                return Found(problem=self._find_obstacle())
        except CheckpointError as error:
            return Found(problem=str(error))
        newest = reader.peek_at_found()
        return Found(step, has_other_command=bool(newest and Changes(self._state, newest).command))

    def load(self, checkpoint: Checkpoint | None = None) -> StateInfo:
        """Resume from the checkpoint that `find` has found. One worker does this, and sends the others its state."""
        state = self._state
        file, content = checkpoint or self.reader.read(is_mapped=self._placement.is_sharded)
        path = self.folder.path_of(file.file_name)
        self._member.last_loop = self.reader.last_loop()
        is_past = self._member.last_loop > self.reader.loop
        changes = Changes(state, content)
        own = state.recipe, state.built_with
        self._require_nothing_lost(msgspec.convert(content["progress"], Progress, str_keys=True), changes, path)
        self._read_log(changes, file.id, path, content["threads"])
        if changes.has_recipe and changes.saved.job == state.recipe.job:  # This launch has written it.
            info = self._restore(file.file_name, content)
            self._run_hooks(info, is_past=is_past)
            return info
        may_change = self._allows_changes or (changes.has_recipe and bool(self._hooks))
        if (self._allows_changes or changes.has_recipe) and not is_past:
            changes.regrouped = regroup(state, content)
        self._require_same_run(changes, content, path, is_past=is_past)
        takes_effect = may_change and not is_past and bool(changes.describe())
        if takes_effect and self._plan.recount:
            changes.recount(self._plan.recount, content["progress"])
        unclear = changes.put_into(content) if takes_effect else changes.settings
        if takes_effect and unclear and not self._hooks:
            raise _cannot_change(path, f"{some_of(unclear)} has changed in a way that has no plain meaning half way")
        info = self._restore(file.file_name, content)
        state.recipe, state.built_with = own
        if "built_with" not in content:  # Format 1 does not have them.
            changes.first = optimizer_settings(state.tracked, as_built=True)
            unclear = changes.settings
        self._replay(changes, path)
        if changes.kept_buffers:
            self._warn(
                f"the script now builds the buffer {some_of(changes.kept_buffers)} with other values, and the "
                "checkpoint's are used. If the new ones are meant, set them once the job has resumed"
            )
        self._go_past_a_break(changes, is_past=is_past)
        self._require_steps_left(changes, path, is_past=is_past)
        if not is_past and (takes_effect or changes.saved.limits != self._plan.limits):
            self._saver.writer.note_loaded(file.file_name, None)  # Even a finished loop is saved with its new recipe.
        loaded = optimizer_settings(state.tracked, as_built=False)
        self._run_hooks(info, is_past=is_past, has_changed=takes_effect)
        if not is_past:
            self._review_lost(changes, unclear, loaded, path)
        return info

    def peek_at_progress(self) -> Progress | None:
        """Of the newest checkpoint, if that is quick to find out."""
        content = self.reader.peek_at_newest()
        return msgspec.convert(content["progress"], Progress, str_keys=True) if content else None

    def mark_untracked(self, reason: str) -> None:
        """From now on, a resume from any of this run's checkpoints needs `--allow untracked`."""
        mark = untracked_mark.Mark(self._state.progress.run, self._state.recipe.code, mask(reason))
        self._has_marked = self._has_marked or untracked_mark.write(self.folder, mark)

    def load_final(self, step: int, run: str) -> bool:
        """Take on the state in which this loop has ended. Returns False if this worker cannot read that."""
        try:
            self.reader.set_aside_other_runs(run)
            if self.reader.find(step) is None:
                return False
        except CheckpointError as error:
            self._warn.each_time(str(error))
            return False
        file, content = self.reader.read(is_mapped=self._placement.is_sharded)
        self._restore(file.file_name, content)
        return True

    def review_folder(self) -> int | None:
        """For a worker that has brought a disk into a running job. Returns the step of a checkpoint that is ahead.

        A job that this launch began afresh may have done so only because the node with its checkpoints was late.
        """
        state, reader = self._state, self.reader
        step = state.progress.step
        if later := reader.read_later(step):
            file, content = later
            run = content["progress"].get("run", OLDER_RUN)
            is_alike = not first_difference(state.terms.fixed, content["fixed"], "")
            is_afresh = state.progress.run == state.recipe.job
            if is_alike and (run == state.progress.run or (is_afresh and not Changes(state, content).describe())):
                self._warn.each_time(
                    f"the job is at step {step}, but this node has {self.folder.path_of(file.file_name)}. The job goes "
                    "on from there only if it was launched less than --join-timeout ago"
                )
                return file.id.step
        with suppress(CheckpointError):  # The next checkpoint will report it.
            reader.set_aside_other_runs(state.progress.run)
        return None

    def _require_nothing_lost(self, saved: Progress, changes: Changes, path: str) -> None:
        """A script that has been edited since may be mended, so it gets to prove itself anew."""
        own, allows_untracked = self._state.recipe, self._state.terms.allows_untracked
        is_mended = changes.saved.code != own.code and self._allows_changes
        if saved.lost_counters and not (allows_untracked or is_mended or self._plan.is_finished(saved)):
            problem = "cannot resume from {path}: the script trains with the untracked {names}, which would start over"
            remedy = "Compute it from step.number, and launch with `--allow changes`"
            message = Message("lost-counters", problem, remedy, path=path, names=saved.lost_counters)
            raise UsageError(unless_allowed(UNTRACKED, message))
        mark = self.reader.waits.insist(lambda: untracked_mark.read(self.folder, saved.run))
        if mark and mark.code != own.code and (allows_untracked or self._allows_changes):
            untracked_mark.remove(self.folder)
        elif mark and not allows_untracked:
            problem = "cannot resume from {path} without `--allow untracked`, since it lacks state. Earlier, {reason}"
            remedy = "If you have mended the script, launch with `--allow changes`"
            raise UsageError(Message("marked-untracked", problem, remedy, path=path, reason=mark.reason))

    def _read_log(self, changes: Changes, id: CheckpointId, path: str, threads: int) -> None:
        """Another launch may have other hardware. A script that has changed may well compute something else."""
        own, saved = self._state.recipe, changes.saved
        is_this_launch = changes.has_recipe and saved.job == own.job
        is_unchanged = changes.has_recipe and (saved.code, saved.limits) == (own.code, own.limits)
        is_comparable = is_this_launch or (is_unchanged and not self._allows_changes)
        if is_comparable and not (self._hooks or self._state.terms.allows_untracked):
            is_alike = self._is_on_cpu and (self._exact or threads == torch.get_num_threads())
            tolerance = logged_steps.SAME_KERNELS if is_alike else logged_steps.OTHER_KERNELS
            is_exact = self._exact and is_this_launch
            self.logged.update(logged_steps.read(self._run_dir, path, id, saved.job, 0.0 if is_exact else tolerance))

    def _find_obstacle(self) -> str | None:
        """Why a loop that has no checkpoint must not start from its beginning."""
        reader = self.reader
        if (last := reader.last_loop()) > reader.loop:
            return self._describe_missing(last)
        if reader.loop == 1 and not self._allows_changes and (named := reader.read_named()):
            file, content = named
            if difference := Changes(self._state, content).describe():
                return self._warn.wording(_another_run(self.folder.path_of(file.file_name), difference))
        return None

    def _describe_missing(self, last_loop: int) -> str:
        return (
            f"the final checkpoint of loop {self.reader.loop} is missing from {self.folder}, or damaged. The job needs "
            f"it to run the code between the loops, before it resumes loop {last_loop}. Put that file back"
        )

    def _require_same_run(self, changes: Changes, content: dict[str, Any], path: str, *, is_past: bool) -> None:
        self._require_loadable(content, path)
        if other := changes.find_other_optimizer(content):
            raise UsageError(
                f"cannot resume from {path}: {other}. One kind of optimizer cannot go on from another's state. Use the "
                "same as before, or another folder to start a new run"
            )
        # The command is compared with the newest loop's, since an earlier loop keeps the one that it ran under.
        difference = changes.describe(command=not is_past, settings=not self._hooks) if changes.has_recipe else ""
        if difference and not self._allows_changes:
            raise UsageError(_another_run(path, difference + f". {_EVERY_LOOP}" * is_past))

    def _require_loadable(self, content: dict[str, Any], path: str) -> None:
        if difference := first_difference(self._state.terms.fixed, content["fixed"], "in the checkpoint"):
            raise UsageError(
                f"cannot resume from {path}: {difference}. Use the same as before, or another folder to start a new job"
            )

    def _restore(self, file_name: str, content: dict[str, Any]) -> StateInfo:
        state = self._state
        path = self.folder.path_of(file_name)
        self._require_loadable(content, path)
        put_back(state.tracked, content, path)
        if "data_fingerprint" in content and "recipe" not in content and "stream_readers" not in state.terms.fixed:
            same_data.warn_if_changed(state.terms.data_fingerprint, content["data_fingerprint"], self._warn)
        content = self._placement.take_shards(content)
        saved = checksums(content["state"])  # This comes first, since a `load_state_dict` may take its argument apart.
        info = state.restore(content, same_threads=self._exact)
        of_adapters = state.tracked.of_type(Bookkeeping)
        if unequal := [name for name in state.tracked.find_unequal(saved) if name not in of_adapters]:
            self._warn(
                f"after the resume, {some_of(unequal)} does not have the state that was saved. Its load_state_dict() "
                "must put back all that its state_dict() gives, or training goes on from other values"
            )
        state.progress.lost_counters = ""
        epochs, max_steps = self._plan.limits
        is_older_trainer = "recipe" not in content and self._plan.has_epochs and not epochs
        if is_older_trainer and (state.progress.broke_out or (0, 0))[1] == max_steps:
            state.progress.broke_out = self._plan.limits  # Format 2 has the Trainer's epochs beside its steps.
        self._raise_version_base()
        self._saver.writer.note_loaded(file_name, self._saver.moment(info))
        self.folder.has_seen_any = True
        return info

    def _raise_version_base(self) -> None:
        progress = self._state.progress
        progress.version_base = max(progress.version_base, self.reader.next_version())

    def _replay(self, changes: Changes, path: str) -> None:
        try:
            changes.replay_schedules()
        except (TypeError, ValueError) as error:
            raise _cannot_change(
                path, f"the new schedule cannot be stepped up to where the job is ({error})"
            ) from error

    def _go_past_a_break(self, changes: Changes, *, is_past: bool) -> None:
        """Nothing shows whether a script that has changed would still `break` where it did."""
        progress = self._state.progress
        has_changed = changes.describe() or changes.saved.code != self._state.recipe.code or not changes.has_recipe
        if is_past or progress.broke_out != self._plan.limits or not has_changed:
            return
        if self._allows_changes:
            progress.broke_out = None
        elif changes.has_recipe:
            self._warn(
                f"the script ended this loop after step {progress.step}, and has been edited since. The loop counts as "
                "finished. To train on from there, pass --allow changes"
            )

    def _require_steps_left(self, changes: Changes, path: str, *, is_past: bool) -> None:
        """A change cannot take effect in a loop that is finished."""
        loop, step = self.reader.loop, self._state.progress.step
        is_finished = self._plan.is_finished(self._state.progress)
        has_same_limits = changes.saved.limits == self._plan.limits
        if is_past and not is_finished and has_same_limits and changes.has_recipe:
            raise CheckpointError(self._describe_missing(self._member.last_loop))
        if is_past and not (is_finished and has_same_limits):
            raise UsageError(
                f"loop {loop} has its newest checkpoint at step {step}, and a later loop has trained on, so it "
                "cannot be extended or shortened. Give it the epochs and max_steps that it had. "
                f"{_EVERY_LOOP}. If its final checkpoint is missing, put that back. Or set the later loops aside, with "
                f"`reknit checkpoint rollback DIR {step} --loop {loop}`"
            )
        difference = changes.describe(command=False, data=not is_past, settings=not self._hooks)
        if is_finished and difference and changes.has_recipe:
            raise UsageError(
                f"cannot resume from {path}: {difference}. That cannot take effect, since loop {loop} was complete "
                f"after step {step}. Use the same as before, or another folder to start a new run"
                + ". Or give the loop more steps"
                * (not is_past)
            )
        if is_finished and changes.command and not is_past:
            self._warn(f"training was complete after step {step}, so the new command changes only the code after it")

    def _review_lost(self, changes: Changes, unclear: list[str], loaded: dict[str, str], path: str) -> None:
        """These are the changed settings that neither reknit nor an `on_resume` function has put into effect."""
        state = self._state
        now = optimizer_settings(state.tracked, as_built=False)
        if lost := [key for key in unclear if key in now and loaded.get(key) == now[key] != state.built_with[key]]:
            if changes.has_recipe:
                raise _cannot_change(path, f"{'; '.join(changes.show(lost))}, and no on_resume function has set that")
            self._warn(
                Message(
                    "changed-settings",
                    "the script's settings have changed since the job began: {shown}. The checkpoint's are used",
                    "To change them, set them in a function that you give to job.on_resume",
                    shown="; ".join(changes.show(lost)),
                )
            )
            state.built_with = state.built_with | {key: changes.first[key] for key in lost}

    def _run_hooks(self, info: StateInfo, *, is_past: bool, has_changed: bool = False) -> None:
        if self._hooks and not is_past:
            with self._state.changing_settings():
                once = self._run_once()
            twice = self._run_once()
            if names := [name for name in once | twice if once.get(name) != twice.get(name)]:
                raise UsageError(
                    f"a function given to job.on_resume changes {some_of(names)} again when it is called a second "
                    "time. It also runs whenever the job resumes by itself, so it must set values and not adjust "
                    "them: write group['lr'] = 1e-4, and not group['lr'] *= 0.1"
                )
        if info.mid_step and (self._hooks or has_changed):
            self._state.keep_for_inner_loop(self._state.capture(info))

    def _run_once(self) -> dict[str, int]:
        state = self._state
        for hook in self._hooks:
            before = optimizer_settings(state.tracked, as_built=False)
            hook.fn()
            after = optimizer_settings(state.tracked, as_built=False)
            if hook.loop < self.reader.loop and (changed := [key for key in after if after[key] != before.get(key)]):
                self._warn(
                    f"a function that was given to job.on_resume before loop {hook.loop} has set {some_of(changed)} "
                    f"in loop {self.reader.loop}. If it was meant for the earlier loop alone, give each loop's "
                    "optimizer a variable of its own"
                )
        self._placement.require_intact()
        state.structure.review()
        return checksums(state.tracked.capture()["state"] | state.carried_settings())


def _another_run(path: str, difference: str) -> Message:
    return Message(
        "another-run",
        "{path} is of a run with another recipe: {difference}",
        "To start a new run, give it another folder. To go on from there with these changes, launch with "
        "`--allow changes`, or give {init} allow={{'changes'}}",
        path=path,
        difference=difference,
    )


def _cannot_change(path: str, problem: str) -> UsageError:
    return UsageError(
        Message(
            "changed-settings",
            "cannot resume from {path}: {problem}",
            "Set it as it was, or say what you mean in a function that you give to job.on_resume",
            path=path,
            problem=problem,
        )
    )
