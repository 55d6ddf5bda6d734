"""When a checkpoint is due, writing it in the background, and resuming from one. `checkpoint` has the file format."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from reknit.core.effects import StateInfo
from reknit.core.events import Event, Kind
from reknit.errors import CheckpointError, FolderError, UsageError
from reknit.training.checkpoints import file_format
from reknit.training.checkpoints.backlog import Backlog, Unwritten
from reknit.training.checkpoints.file_format import Parts
from reknit.training.checkpoints.folder import (
    UNVERIFIED,
    WRITING,
    CheckpointFile,
    CheckpointFolder,
    CheckpointId,
    root_cause,
)
from reknit.training.checkpoints.initial_weights import InitialWeights, put_back
from reknit.training.checkpoints.staging import StagingMemory
from reknit.training.data import same_data
from reknit.training.state.checksums import checksums
from reknit.training.state.compatibility import first_difference
from reknit.training.state.training_state import StateManager
from reknit.training.tensors import map_distinct
from reknit.training.warn import some_of

T = TypeVar("T")

_FINAL_PAUSES_S = (1.0, 2.0, 4.0, 8.0)
"""Between the tries at what a job cannot do without. Together they fit in the default shutdown timeout."""
_GLANCE_S = 3.0
_LOOK_S = 1.0
_TICK_S = 0.1


class Checkpointer:
    def __init__(
        self,
        state: StateManager,
        folder: CheckpointFolder | None,
        every: int | timedelta,
        keep: int,
        log_event: Callable[[Event], None],
        *,
        save_frozen: bool,
    ) -> None:
        """The job has claimed `folder`."""
        self.on_progress: Callable[[], None] = lambda: None
        """Is called while the script waits for a disk that is getting somewhere, or for a store within a deadline."""
        self.folder = folder
        self._state, self._every, self._keep, self._log_event = state, every, keep, log_event
        self._in_bucket = folder is not None and folder.storage.is_bucket
        self._backlog, self._staging = Backlog(self._write), StagingMemory()
        self.backlogs = [self._backlog]
        """With that of this worker's parts, in a sharded loop."""
        self._has_seen_any = self._has_lost_a_writer = False
        self.initial_weights = InitialWeights(state.tracked)
        if folder is not None and not save_frozen:
            state.tracked.on_add = self.initial_weights.note_new
        state.has_checkpoint = self.has_any
        if folder is not None:
            folder.storage.on_progress = self._note_progress
        self.open(1)

    def open(self, loop: int) -> None:
        """Call this when a loop starts. All else then concerns that loop alone."""
        self.wait()
        self._loop, self._training_thread = loop, threading.current_thread()
        self._newest: str | None = None
        """The name of the last checkpoint that this worker has written or loaded."""
        self._found: list[CheckpointFile] = []
        """What `load` is to try."""
        self._on_disk: object = None
        """Identifies the state that the newest checkpoint holds."""
        self._problems: dict[str | None, str] = {}
        """For each name, why its last checkpoint was not written."""
        self._is_overdue = False
        self._looked_at = time.monotonic()
        self.initial_weights.forget_changed()
        self.restart_clock()
        if self.folder is not None:
            self.folder.reclaim()

    def close(self) -> None:
        """Call this when a loop ends."""
        self.wait()
        self._backlog.entries.pop(None, None)
        self._backlog.write_all()
        for name, entry in self._backlog.entries.items():
            self._warn(f"the checkpoint {name!r} of step {entry.id.step} is lost: {self._problems[name]}")
        self._backlog.entries.clear()
        if self.folder is not None:
            self.folder.release()

    def restart_clock(self) -> None:
        self._since = time.monotonic()

    def is_due(self, step: int) -> bool:
        if self.folder is None:
            return False
        if self._has_lost_newest(self.folder):
            self._warn(f"the checkpoint {self.folder}/{self._newest} has been deleted, so another is written now", step)
            self._newest = None
            return True
        if isinstance(self._every, timedelta):
            is_due = time.monotonic() - self._since >= self._every.total_seconds()
        else:
            is_due = step % self._every == 0
        if self._in_bucket and self._backlog.is_busy:
            self._is_overdue |= is_due
            return False
        return is_due or self._is_overdue

    def wants(self, info: StateInfo, *, may_skip: bool) -> bool:
        """For a sharded job: whether `save` would write a checkpoint, so that the members should write their parts."""
        self._is_overdue = may_skip and not self._backlog.halt_if_idle()
        if not self._is_overdue:
            self.wait()
        return not self._is_overdue and self._is_worth_saving(info)

    def postpone(self) -> None:
        self._is_overdue = True

    def stop_waiting_for_parts(self) -> None:
        """A member has gone. If its part of the newest checkpoint is missing, another falls due."""
        self._has_lost_a_writer = True

    def save(
        self, info: StateInfo, version: int, *, background: bool, is_final: bool = False, parts: Parts | None = None
    ) -> str | None:
        """Write a checkpoint unless the newest holds this very state. Return why it failed, as far as is known yet.

        In the background it is written from a copy, and training waits only for the copying. On a disk it also waits
        for the write before. In a bucket it does not, and this one falls due again when that has ended.
        """
        self._is_overdue = background and self._in_bucket and not self._backlog.halt_if_idle()
        if self._is_overdue:
            return self._problem()
        self.wait()
        state, began = self._state, time.monotonic()
        state.finite_weights.require(state.progress)
        if is_final and (verified := state.progress.verified) is not None and verified < info.step:
            self._warn(f"the job ends with steps {verified + 1} to {info.step} not verified by verify_every")
        if self._is_worth_saving(info):
            id, content, self._has_lost_a_writer = self.id_of(info, version), self._capture(info, parts), False
            if background:
                content = self._staging.copy(content)
                self._backlog.entries[None] = Unwritten(id, content, time.monotonic() - began, self._in_bucket)
            else:
                self._backlog.entries[None] = Unwritten(id, self._staging.lend(content))
            self._on_disk = self._identify(info)
        if not background:
            self.write_now(self._backlog, insists=is_final)
            self._backlog.entries.pop(None, None)  # It may share its tensors with the live objects.
        self._backlog.start()
        return self._problem()

    def save_requested(
        self, info: StateInfo, version: int, names: Sequence[str | None], parts: Parts | None = None
    ) -> None:
        """Publish the state under each name, of which None is an ordinary checkpoint.

        What still fails after a few tries is retried in the background, from a copy, and at the loop's final save.
        """
        if self.folder is None:
            return
        self.wait()
        self._state.finite_weights.require(self._state.progress)
        entries = self._backlog.entries
        was_failing = bool(entries)
        staging = StagingMemory() if was_failing else self._staging  # An unwritten checkpoint may be in its memory.
        content = staging.lend(self._capture(info, parts))
        # Named ones go first: a resume from the ordinary one would not come by this step again.
        for name in sorted(set(names), key=lambda name: (name is None, name)):
            entries.pop(name, None)
            entries[name] = Unwritten(self.id_of(info, version, name), content)
        if None in names:
            self._on_disk, self._is_overdue = self._identify(info), False
        self.write_now(self._backlog, insists=not was_failing)
        if failed := [name for name in entries if name in names]:
            copy = StagingMemory().copy(content)
            entries.update({name: entries[name]._replace(content=copy) for name in failed})
            self._warn(
                f"the checkpoint that the script asked for in step {info.step} is not saved yet. "
                "Training goes on, while the lead keeps a copy and keeps trying",
                info.step,
            )
        self._backlog.start()

    def wait(self) -> None:
        """For the write that is under way. Retries stop until the next save."""
        self._backlog.halt(self.on_progress)

    def id_of(self, info: StateInfo, version: int, name: str | None = None) -> CheckpointId:
        return CheckpointId(info.step, self._state.progress.version_base + version, self._loop, name)

    def write_now(self, backlog: Backlog, *, insists: bool) -> None:
        backlog.write_all()
        for pause_s in _FINAL_PAUSES_S if insists else ():
            if backlog.entries:
                self._pause(pause_s)
                backlog.write_all()

    def set_aside(self, *, after: int) -> None:
        self.wait()
        for name in [name for name, entry in self._backlog.entries.items() if entry.id.step > after]:
            del self._backlog.entries[name]
            self._problems.pop(name, None)
        for path in self._insist(lambda folder: folder.set_aside(self._loop, after, UNVERIFIED)) or ():
            self._warn(f"a wrong gradient may have gone into a checkpoint, which is now set aside: {path}")
        self._backlog.start()

    def has_any(self) -> bool:
        """Whether any loop has a checkpoint without a name. One that is still being written counts."""
        if self.folder is not None and not (self._in_bucket and self._has_seen_any):
            with suppress(OSError):
                files = self.folder.files(_GLANCE_S)
                self._has_seen_any = any(not file.id.name and file.status in (None, WRITING) for file in files)
        return self._has_seen_any

    def has_later_loop(self) -> bool:
        return any(file.id.loop > self._loop for file in self._insist(lambda folder: folder.published()) or ())

    def find(self) -> tuple[int | None, str | None]:
        """The step of the newest valid checkpoint, or why there is none although there should be.

        Every worker asks, so in a bucket this goes by the names alone, and `load` may fall back to an older one.
        """
        try:
            self._choose(self._insist(lambda folder: folder.published(loop=self._loop)) or [])
            self._raise_version_base()  # For a job that starts afresh beside named checkpoints.
        except CheckpointError as error:
            return None, str(error)
        return self._found[0].id.step if self._found else None, None

    def find_final(self, loop: int, step: int) -> bool:
        """Look for a loop's checkpoint of `step`, which `load` then loads."""
        files = self._insist(lambda folder: folder.published(loop=loop)) or []
        try:
            self._choose([file for file in files if file.id.step == step])
        except CheckpointError as error:
            self._warn(str(error))
        return bool(self._found)

    def load(self) -> StateInfo:
        """Resume from the checkpoint that `find` or `find_final` found."""
        state = self._state
        if not self._found or (read := self._insist(partial(self._read_found, is_mapped=bool(state.holdings)))) is None:
            raise CheckpointError("told to resume, but no checkpoint was found")
        found, content = read
        path = f"{self.folder}/{found.file_name}"
        if difference := first_difference(state.fixed_settings, content["fixed"], "in the checkpoint"):
            raise UsageError(
                f"cannot resume from {path}: {difference}. Use the same as before, or another folder to start a new job"
            )
        put_back(state.tracked, content, path)
        if "data_fingerprint" in content:
            same_data.warn_if_changed(state.data_fingerprint, content["data_fingerprint"], state.warn)
        if state.holdings:
            state.holdings.take_from(content, range(len(state.holdings.parameters)))
        elif "parts" in content:
            content = map_distinct(torch.clone, content)  # An optimizer would keep the files open for good.
        saved = checksums(content["state"])  # First, since a `load_state_dict` may take its argument apart.
        info = state.restore(content, same_threads=state.exact)
        if unequal := state.tracked.find_unequal(saved):
            state.warn(
                f"after the resume, {some_of(unequal)} does not have the state that was saved. Its load_state_dict() "
                "must put back all that its state_dict() gives, or training goes on from other values"
            )
        self._raise_version_base()
        self._newest, self._on_disk, self._has_seen_any = found.file_name, self._identify(info), True
        return info

    def read_final(self, loop: int, step: int) -> dict[str, Any] | None:
        """A loop's checkpoint of `step`, mapped into memory."""
        files = self._insist(lambda folder: folder.published(loop=loop)) or []
        self._found = [file for file in files if file.id.step == step]
        read = self._insist(partial(self._read_found, is_mapped=True)) if self._found else None
        return read[1] if read else None

    def find_later(self, step: int) -> int | None:
        """For a worker that has joined a job at `step`: the step of a valid checkpoint beyond that."""
        if self.folder is None or self._in_bucket:  # All nodes see the same bucket.
            return None
        with suppress(OSError, CheckpointError):
            later = [file for file in self.folder.published(loop=self._loop) if file.id.step > step]
            ahead, content = file_format.read_newest(self.folder, later, lambda _: None, is_mapped=True)
            found = f"the job is at step {step}, but this node has {self.folder.path_of(ahead.file_name)}"
            if difference := first_difference(self._state.fixed_settings, content["fixed"], "in the checkpoint"):
                self._warn(f"{found}, which is another job's: {difference}. Move it away before the next resume")
                return None
            self._warn(f"{found}. The job goes on from there only if it was launched less than --join-timeout ago")
            return ahead.id.step
        return None

    def _choose(self, files: list[CheckpointFile]) -> None:
        self._found = []
        if files and self.folder is not None and not self._in_bucket:
            files = files[files.index(file_format.find_newest(self.folder, files, self._warn)) :]
        self._found = files

    def _read_found(self, folder: CheckpointFolder, *, is_mapped: bool) -> tuple[CheckpointFile, dict[str, Any]]:
        if not (self._in_bucket or is_mapped):
            content = file_format.read(Path(folder.path_of(self._found[0].file_name)), self.on_progress)
            if "parts" not in content:
                return self._found[0], content
        spool = self._state.folder if self._in_bucket else None
        return file_format.read_newest(folder, self._found, self._warn, spool, is_mapped=is_mapped)

    def _raise_version_base(self) -> None:
        progress = self._state.progress
        progress.version_base = max(progress.version_base, self._insist(CheckpointFolder.next_version) or 0)

    def _insist(self, action: Callable[[CheckpointFolder], T]) -> T | None:
        """Give a store a few tries. None means that the job has no folder."""
        pauses_s = list(_FINAL_PAUSES_S if self._in_bucket else ())
        while self.folder is not None:
            try:
                return action(self.folder)
            except OSError as error:
                if not pauses_s:
                    raise CheckpointError(f"cannot use the checkpoints in {self.folder}: {root_cause(error)}") from None
            self._pause(pauses_s.pop(0))
        return None

    def _is_worth_saving(self, info: StateInfo) -> bool:
        # The script's own initial state is not worth a file, which would bind the folder to a mistaken first try.
        # But shards that have been dealt out are whole nowhere else.
        if self.folder is None or not (info.round or self._state.progress.broke_out or self._state.holdings):
            return False
        is_there = self._newest is not None and (self._in_bucket or Path(self.folder.path_of(self._newest)).exists())
        return self._identify(info) != self._on_disk or not is_there or None in self._problems

    def _has_lost_newest(self, folder: CheckpointFolder) -> bool:
        """This looks at a disk only now and then, and never at a bucket, which may keep it waiting."""
        if self._in_bucket or time.monotonic() - self._looked_at < _LOOK_S or self._backlog.is_busy:
            return False
        self._looked_at = time.monotonic()
        with suppress(FolderError):  # The next checkpoint will report it.
            folder.require_claim()
        return self._newest is not None and not Path(folder.path_of(self._newest)).exists()

    def _capture(self, info: StateInfo, parts: Parts | None) -> dict[str, Any]:
        content = self.initial_weights.leave_out(self._state.capture(info))
        return parts.list_in(content) if parts else content

    def _await_parts(self, folder: CheckpointFolder, names: list[str]) -> list[str]:
        """Returns those that have not come. This has no deadline, since the next save or regroup ends it."""
        while True:
            is_last_look = self._backlog.is_halting or self._has_lost_a_writer
            if not (missing := folder.missing_parts(names)) or is_last_look:
                return missing
            self._backlog.pause(_LOOK_S if self._in_bucket else _TICK_S / 4)

    def _write(self, entry: Unwritten) -> bool:
        began, id = time.monotonic(), entry.id
        if self.folder is None:
            return True
        try:
            if (parts := entry.content.get("parts")) and (missing := self._await_parts(self.folder, parts)):
                if self._has_lost_a_writer and entry.stall_s is not None:
                    self._on_disk, self._is_overdue = None, True
                    return True
                raise CheckpointError(f"the checkpoint of step {id.step} lacks its part {missing[0]}")
            file_name = file_format.write(self.folder, id, entry.content, self._keep)
        except (CheckpointError, FolderError, OSError) as error:
            if self._problems.get(id.name) != str(error):
                self._warn(f"{error}. Earlier checkpoints are kept", id.step)
            self._problems[id.name] = str(error)
            return False
        self._problems.pop(id.name, None)
        path = self.folder.path_of(file_name)
        if id.name is None:
            self._newest, self._has_seen_any = file_name, True
        seconds = time.monotonic() - began if entry.stall_s is None else entry.stall_s
        message = f"saved step {id.step} to {path}"
        self._log_event(
            Event(
                kind=Kind.CHECKPOINT,
                message=message,
                loop=id.loop,
                step=id.step,
                name=id.name,
                path=path,
                seconds=seconds,
            )
        )
        return True

    def _problem(self) -> str | None:
        return next(iter(self._problems.copy().values()), None)

    def _pause(self, seconds: float) -> None:
        for _ in range(round(seconds / _TICK_S)):
            time.sleep(_TICK_S)
            self.on_progress()

    def _note_progress(self) -> None:
        if threading.current_thread() is self._training_thread:
            self.on_progress()
        else:
            for backlog in self.backlogs:
                backlog.has_advanced.set()

    def _identify(self, info: StateInfo) -> object:
        return info.round, info.mid_step, self._state.progress.broke_out

    def _warn(self, message: str, step: int | None = None) -> None:
        self._log_event(Event(kind=Kind.WARNING, message=message, loop=self._loop, step=step))
