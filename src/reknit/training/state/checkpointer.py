"""When a checkpoint is due, writing it in the background, and resuming from one. `checkpoint` has the file format."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from reknit.core.effects import StateInfo
from reknit.core.events import Event, Kind
from reknit.errors import CheckpointError, UsageError
from reknit.training.checks import same_data
from reknit.training.state import checkpoint
from reknit.training.state.checkpoint import CheckpointFile, CheckpointId
from reknit.training.state.checksums import checksums
from reknit.training.state.compatibility import first_difference
from reknit.training.state.manager import StateManager
from reknit.training.state.staging import StagingMemory
from reknit.training.tensors import map_distinct
from reknit.training.warn import some_of


class Checkpointer:
    def __init__(
        self, state: StateManager, every: int | timedelta, keep: int, log_event: Callable[[Event], None]
    ) -> None:
        self._state, self._folder, self._every, self._keep = state, state.folder, every, keep
        self._log_event = log_event
        self._found: CheckpointFile | None = None
        self._on_disk: object = None
        """Identifies the state that the newest checkpoint holds."""
        self._problem: str | None = None
        """Why the last checkpoint was not written."""
        self._writer: threading.Thread | None = None
        self._staging = StagingMemory()
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.monotonic()

    def is_due(self, step: int) -> bool:
        if self._folder is None:
            return False
        if isinstance(self._every, timedelta):
            return time.monotonic() - self._since >= self._every.total_seconds()
        return step % self._every == 0

    def save(self, info: StateInfo, version: int, *, background: bool) -> str | None:
        """Write a checkpoint unless the newest holds this very state. Return why it failed, as far as is known yet.

        In the background it is written from a copy, and training waits only for the copying.
        """
        self.wait()
        state, began = self._state, time.monotonic()
        # The script's own initial state is not worth a file, which would bind the folder to a mistaken first try.
        is_initial = not info.round and not state.progress.broke_out
        if self._folder is None or is_initial or (self._identify(info) == self._on_disk and not self._problem):
            return self._problem
        content, name = state.capture(info), CheckpointId(info.step, state.progress.version_base + version)
        if background:
            arguments = (self._folder, name, self._staging.copy(content), time.monotonic() - began)
            self._writer = threading.Thread(target=self._write, args=arguments, name="reknit-checkpoint")
            self._writer.start()
        else:
            self._write(self._folder, name, map_distinct(lambda tensor: tensor.detach().cpu(), content), None)
        self._on_disk = self._identify(info)
        return self._problem

    def wait(self) -> None:
        if self._writer is not None:
            self._writer.join()
            self._writer = None

    def find(self) -> tuple[int | None, str | None]:
        """The step of the newest valid checkpoint, or why there is none although there should be."""
        try:
            self._found = checkpoint.find_newest(self._folder, self._warn) if self._folder else None
        except CheckpointError as error:
            return None, str(error)
        return self._found.id.step if self._found else None, None

    def load(self) -> StateInfo:
        """Resume from the checkpoint that `find` found."""
        state, found = self._state, self._found
        if found is None:
            raise CheckpointError("told to resume, but no checkpoint was found")
        content = checkpoint.read(found.path)
        if difference := first_difference(state.fixed_settings, content["fixed"], "in the checkpoint"):
            raise UsageError(
                f"cannot resume from {found.path}: {difference}. "
                "Use the same as before, or another folder to start a new job"
            )
        if "data_fingerprint" in content:
            same_data.warn_if_changed(state.data_fingerprint, content["data_fingerprint"], state.warn)
        saved = checksums(content["state"])  # First, since a `load_state_dict` may take its argument apart.
        info = state.restore(content, same_threads=state.exact)
        if unequal := state.tracked.find_unequal(saved):
            state.warn(
                f"after the resume, {some_of(unequal)} does not have the state that was saved. Its load_state_dict() "
                "must put back all that its state_dict() gives, or training goes on from other values"
            )
        state.progress.version_base, self._on_disk = found.id.version, self._identify(info)
        return info

    def warn_if_ahead(self, step: int) -> None:
        """For a worker that has joined a job at `step`."""
        if self._folder and (ahead := checkpoint.find_later(self._folder, step)):
            self._warn(
                f"the job is at step {step}, but this node has {ahead.path}. It came too late to offer that: "
                "to resume from it, start the job again with a minimum of nodes that makes it wait for this one"
            )

    def _write(self, folder: Path, name: CheckpointId, content: dict[str, Any], stall_s: float | None) -> None:
        began = time.monotonic()
        try:
            path = checkpoint.write(folder, name, content, self._keep)
        except CheckpointError as error:
            self._problem = str(error)
            self._warn(f"{error}. Earlier checkpoints are kept", name.step)
            return
        self._problem = None
        seconds = time.monotonic() - began if stall_s is None else stall_s
        message = f"saved step {name.step} to {path}"
        self._log_event(Event(kind=Kind.CHECKPOINT, message=message, step=name.step, path=str(path), seconds=seconds))

    def _identify(self, info: StateInfo) -> object:
        return info.round, info.mid_step, self._state.progress.broke_out

    def _warn(self, message: str, step: int | None = None) -> None:
        self._log_event(Event(kind=Kind.WARNING, message=message, step=step))
