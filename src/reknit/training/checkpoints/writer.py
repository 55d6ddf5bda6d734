"""Writes the checkpoints of one loop, in the background where it can."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from reknit.core.effects import StateInfo
from reknit.core.events import Event, Kind
from reknit.errors import CheckpointError, FolderError
from reknit.training.checkpoints import file_format
from reknit.training.checkpoints.backlog import Backlog, StorageWaits, Unwritten
from reknit.training.checkpoints.file_format import Parts
from reknit.training.checkpoints.folder import UNVERIFIED, CheckpointFolder, CheckpointId
from reknit.training.checkpoints.initial_weights import InitialWeights
from reknit.training.checkpoints.staging import StagingMemory
from reknit.training.state.training_state import TrainingState

_LOOK_S, _LOOK_FOR_PARTS_S = 1.0, 0.025


class SaveRequest(NamedTuple):
    state: TrainingState
    info: StateInfo
    version: int
    names: Sequence[str | None] = ()
    """The checkpoints that the script has asked for, of which None is an ordinary one. Empty if reknit asks."""
    background: bool = False
    is_final: bool = False
    parts: Parts | None = None
    """In a sharded job, what the members write beside the lead's file."""

    @property
    def names_in_order(self) -> list[str | None]:
        """Named ones go first: a resume from the ordinary one would not come by this step again."""
        return sorted(set(self.names), key=lambda name: (name is None, name))

    @property
    def moment(self) -> object:
        """Identifies the state that is to be saved."""
        return self.info.round, self.info.mid_step, self.state.progress.broke_out


class Writer:
    def __init__(
        self,
        folder: CheckpointFolder,
        loop: int,
        keep: int,
        initial_weights: InitialWeights,
        waits: StorageWaits,
        log_event: Callable[[Event], None],
    ) -> None:
        """The job has claimed `folder`."""
        self.folder = folder
        self.waits = waits
        self.is_overdue = False
        """A checkpoint has been put off, or lost, so another is due as soon as it can be written."""
        self._loop = loop
        self._keep = keep
        self._initial_weights = initial_weights
        self._log_event = log_event
        self._in_bucket = folder.storage.is_bucket
        self._backlog = Backlog(self._write, waits)
        self._staging = StagingMemory()
        self._newest: str | None = None
        """The name of the last checkpoint that this worker has written or loaded."""
        self._saved_moment: object = None
        self._problems: dict[str | None, str] = {}
        """For each name, why its last checkpoint was not written."""
        self._has_lost_a_writer = False
        self._looked_at = time.monotonic()

    @property
    def is_uploading(self) -> bool:
        return self._in_bucket and self._backlog.is_busy

    def save(self, request: SaveRequest) -> str | None:
        """Returns why a checkpoint has failed, as far as is known yet.

        In the background it is written from a copy, and training waits only for the copying. On a disk it also waits
        for the write before. In a bucket it does not, and this one falls due again when that has ended.
        """
        if request.names:
            self._save_for_the_script(request)
        elif self.make_ready(request):
            self._save_for_the_job(request)
        return next(iter(self._problems.copy().values()), None)

    def make_ready(self, request: SaveRequest) -> bool:
        """Wait for the write that is under way, or return False if the request is put off in its stead."""
        self.is_overdue = request.background and self._in_bucket and not self._backlog.halt_if_idle()
        if not self.is_overdue:
            self.wait()
        return not self.is_overdue

    def has_saved(self, request: SaveRequest) -> bool:
        """Whether the newest checkpoint holds this very state."""
        is_there = self._newest is not None and (self._in_bucket or not self.folder.storage.unpublished([self._newest]))
        return request.moment == self._saved_moment and is_there and None not in self._problems

    def note_loaded(self, file_name: str, request: SaveRequest) -> None:
        """The job has resumed from this file, so `request` would only write it again."""
        self._newest = file_name
        self._saved_moment = request.moment

    def has_lost_newest(self, step: int) -> bool:
        """This looks at a disk only now and then, and never at a bucket, which may keep it waiting."""
        if self._in_bucket or time.monotonic() - self._looked_at < _LOOK_S or self._backlog.is_busy:
            return False
        self._looked_at = time.monotonic()
        with suppress(FolderError):  # The next checkpoint will report it.
            self.folder.require_claim()
        if self._newest is None or not self.folder.storage.unpublished([self._newest]):
            return False
        self.warn(f"the checkpoint {self.folder}/{self._newest} has been deleted, so another is written now", step)
        self._newest = None
        return True

    def stop_waiting_for_parts(self) -> None:
        """A member has gone. If its part of the newest checkpoint is missing, another falls due."""
        self._has_lost_a_writer = True

    def id_of(self, request: SaveRequest, name: str | None = None) -> CheckpointId:
        return CheckpointId(request.info.step, request.state.progress.version_base + request.version, self._loop, name)

    def set_aside(self, *, after: int) -> None:
        """Hide the checkpoints of later steps, since a wrong gradient may have gone into them."""
        self.wait()
        for name in [name for name, entry in self._backlog.entries.items() if entry.id.step > after]:
            del self._backlog.entries[name]
            self._problems.pop(name, None)
        for path in self.waits.insist(lambda: self.folder.set_aside(self._loop, after, UNVERIFIED)):
            self.warn(f"a wrong gradient may have gone into a checkpoint, which is now set aside: {path}")
        self._backlog.start()

    def wait(self) -> None:
        """Wait for the write that is under way. Retries stop until the next save."""
        self._backlog.halt()

    def close(self) -> None:
        self.wait()
        self._backlog.entries.pop(None, None)
        self._backlog.write_all()
        for name, entry in self._backlog.entries.items():
            self.warn(f"the checkpoint {name!r} of step {entry.id.step} is lost: {self._problems[name]}")
        self._backlog.entries.clear()

    def warn(self, message: str, step: int | None = None) -> None:
        self._log_event(Event(kind=Kind.WARNING, message=message, loop=self._loop, step=step))

    def _save_for_the_job(self, request: SaveRequest) -> None:
        began = time.monotonic()
        entries = self._backlog.entries
        # The script's own initial state is not worth a file, which would bind the folder to a mistaken first try.
        # But shards that have been dealt out are whole nowhere else.
        is_worth_a_file = request.info.round or request.state.progress.broke_out or request.parts
        if is_worth_a_file and not self.has_saved(request):
            self._has_lost_a_writer = False
            content = self._capture(request)
            if request.background:
                content = self._staging.copy(content)
                entries[None] = Unwritten(self.id_of(request), content, time.monotonic() - began, self._in_bucket)
            else:
                entries[None] = Unwritten(self.id_of(request), self._staging.lend(content))
            self._saved_moment = request.moment
        if not request.background:
            self._backlog.write_now(insists=request.is_final)
            entries.pop(None, None)  # It may share its tensors with the live objects.
        self._backlog.start()

    def _save_for_the_script(self, request: SaveRequest) -> None:
        """What still fails after a few tries is retried in the background, from a copy, and at the final save."""
        self.wait()
        entries = self._backlog.entries
        was_failing = bool(entries)
        staging = StagingMemory() if was_failing else self._staging  # An unwritten checkpoint may be in its memory.
        content = staging.lend(self._capture(request))
        for name in request.names_in_order:
            entries.pop(name, None)
            entries[name] = Unwritten(self.id_of(request, name), content)
        if None in request.names:
            self._saved_moment = request.moment
            self.is_overdue = False
        self._backlog.write_now(insists=not was_failing)
        if failed := [name for name in entries if name in request.names]:
            copy = StagingMemory().copy(content)
            entries.update({name: entries[name]._replace(content=copy) for name in failed})
            self.warn(
                f"the checkpoint that the script asked for in step {request.info.step} is not saved yet. "
                "Training goes on, while the lead keeps a copy and keeps trying",
                request.info.step,
            )
        self._backlog.start()

    def _capture(self, request: SaveRequest) -> dict[str, Any]:
        content = self._initial_weights.leave_out(request.state.capture(request.info))
        return request.parts.list_in(content) if request.parts else content

    def _await_parts(self, names: list[str]) -> list[str]:
        """Returns the parts that have not come. This has no deadline, since the next save or regroup ends it."""
        while True:
            is_last_look = self._backlog.is_halting or self._has_lost_a_writer
            if not (missing := self.folder.storage.unpublished(names)) or is_last_look:
                return missing
            self._backlog.pause(_LOOK_S if self._in_bucket else _LOOK_FOR_PARTS_S)

    def _write(self, entry: Unwritten) -> bool:
        began = time.monotonic()
        id = entry.id
        try:
            if (parts := entry.content.get("parts")) and (missing := self._await_parts(parts)):
                if self._has_lost_a_writer and entry.stall_s is not None:
                    self._saved_moment = None
                    self.is_overdue = True
                    return True
                raise CheckpointError(f"the checkpoint of step {id.step} lacks its part {missing[0]}")
            file_name = file_format.write(self.folder, id, entry.content, self._keep)
        except (CheckpointError, FolderError, OSError) as error:
            if self._problems.get(id.name) != str(error):
                self.warn(f"{error}. Earlier checkpoints are kept", id.step)
            self._problems[id.name] = str(error)
            return False
        self._problems.pop(id.name, None)
        if id.name is None:
            self._newest = file_name
            self.folder.has_seen_any = True
        path = self.folder.path_of(file_name)
        seconds = time.monotonic() - began if entry.stall_s is None else entry.stall_s
        where: dict[str, Any] = {"loop": id.loop, "step": id.step, "name": id.name, "path": path}
        self._log_event(
            Event(kind=Kind.CHECKPOINT, message=f"saved step {id.step} to {path}", seconds=seconds, **where)
        )
        return True
