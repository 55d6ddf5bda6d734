"""When a checkpoint is due, writing it in the background, and resuming from one. `checkpoint` has the file format."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from reknit.core.effects import StateInfo
from reknit.core.events import Event, Kind
from reknit.errors import CheckpointError, FolderError, UsageError
from reknit.system.locks import FolderLock
from reknit.training.checks import same_data
from reknit.training.state import checkpoint
from reknit.training.state.checkpoint import CheckpointFile, CheckpointId
from reknit.training.state.checksums import checksums
from reknit.training.state.compatibility import first_difference
from reknit.training.state.manager import StateManager
from reknit.training.state.staging import StagingMemory
from reknit.training.tensors import map_distinct
from reknit.training.warn import some_of

_FINAL_PAUSES_S = (1.0, 2.0, 4.0, 8.0)
"""Between the tries at a job's last checkpoint. Together they fit in the default shutdown timeout."""
_LOOK_S = 1.0
_TICK_S = 0.1


class Checkpointer:
    def __init__(
        self,
        state: StateManager,
        lock: FolderLock | None,
        every: int | timedelta,
        keep: int,
        log_event: Callable[[Event], None],
    ) -> None:
        """`lock` is that of the state's folder, and is closed with this."""
        self.on_progress: checkpoint.OnProgress = lambda: None
        """Is called while the script waits for a disk that is getting somewhere."""
        self._state, self._folder, self._every, self._keep = state, state.folder, every, keep
        self._lock, self._log_event = lock, log_event
        self._newest: Path | None = None
        """The last checkpoint that this worker has written or loaded."""
        self._looked_at = time.monotonic()
        self._found: CheckpointFile | None = None
        self._on_disk: object = None
        """Identifies the state that the newest checkpoint holds."""
        self._problem: str | None = None
        """Why the last checkpoint was not written."""
        self._writer: threading.Thread | None = None
        self._written = threading.Event()
        """The writer sets this whenever it gets further."""
        self._staging = StagingMemory()
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.monotonic()

    def is_due(self, step: int) -> bool:
        if self._folder is None:
            return False
        if self._has_lost_newest():
            self._warn(f"the checkpoint {self._newest} has been deleted, so another is written now", step)
            self._newest = None
            return True
        if isinstance(self._every, timedelta):
            return time.monotonic() - self._since >= self._every.total_seconds()
        return step % self._every == 0

    def save(self, info: StateInfo, version: int, *, background: bool, is_final: bool = False) -> str | None:
        """Write a checkpoint unless the newest holds this very state. Return why it failed, as far as is known yet.

        In the background it is written from a copy, and training waits only for the copying.
        """
        self.wait()
        state, began = self._state, time.monotonic()
        state.finite_weights.require(state.progress)
        if is_final and (verified := state.progress.verified) is not None and verified < info.step:
            self._warn(f"the job ends with steps {verified + 1} to {info.step} not verified by verify_every")
        # The script's own initial state is not worth a file, which would bind the folder to a mistaken first try.
        is_initial = not info.round and not state.progress.broke_out
        is_saved = self._identify(info) == self._on_disk and self._newest is not None and self._newest.exists()
        if self._folder is None or is_initial or (is_saved and not self._problem):
            return self._problem
        content, name = state.capture(info), CheckpointId(info.step, state.progress.version_base + version)
        if background:
            arguments = (self._folder, name, self._staging.copy(content), self._written.set, time.monotonic() - began)
            self._writer = threading.Thread(target=self._write, args=arguments, name="reknit-checkpoint")
            self._writer.start()
        else:
            content = map_distinct(lambda tensor: tensor.detach().cpu(), content)
            self._write(self._folder, name, content, self.on_progress)
            for pause_s in _FINAL_PAUSES_S if is_final else ():
                if self._problem:
                    self._pause(pause_s)
                    self._write(self._folder, name, content, self.on_progress)
        self._on_disk = self._identify(info)
        return self._problem

    def wait(self) -> None:
        while self._writer is not None and self._writer.is_alive():
            self._writer.join(_TICK_S)
            if self._written.is_set():
                self._written.clear()
                self.on_progress()
        self._writer = None

    def set_aside(self, *, after: int) -> None:
        self.wait()
        for path in checkpoint.set_aside(self._folder, after) if self._folder else ():
            self._warn(f"a wrong gradient may have gone into a checkpoint, which is now {path}")

    def close(self) -> None:
        self.wait()
        if self._lock is not None:
            self._lock.close()

    def find(self) -> tuple[int | None, str | None]:
        """The step of the newest valid checkpoint, or why there is none although there should be."""
        try:
            self._found = checkpoint.find_newest(self._folder, self._warn, self.on_progress) if self._folder else None
        except CheckpointError as error:
            return None, str(error)
        return self._found.id.step if self._found else None, None

    def load(self) -> StateInfo:
        """Resume from the checkpoint that `find` found."""
        state, found = self._state, self._found
        if found is None:
            raise CheckpointError("told to resume, but no checkpoint was found")
        content = checkpoint.read(found.path, self.on_progress)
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
        self._newest = found.path
        return info

    def warn_if_ahead(self, step: int) -> None:
        """For a worker that has joined a job at `step`."""
        if self._folder and (ahead := checkpoint.find_later(self._folder, step)):
            self._warn(
                f"the job is at step {step}, but this node has {ahead.path}. It came too late to offer that: "
                "to resume from it, start the job again with a minimum of nodes that makes it wait for this one"
            )

    def _has_lost_newest(self) -> bool:
        """This looks at the disk only now and then."""
        if time.monotonic() - self._looked_at < _LOOK_S or (self._writer is not None and self._writer.is_alive()):
            return False
        self._looked_at = time.monotonic()
        with suppress(FolderError):  # The next checkpoint will report it.
            if self._lock is not None:
                self._lock.renew()
        return self._newest is not None and not self._newest.exists()

    def _pause(self, seconds: float) -> None:
        for _ in range(round(seconds / _TICK_S)):
            time.sleep(_TICK_S)
            self.on_progress()

    def _write(
        self,
        folder: Path,
        name: CheckpointId,
        content: dict[str, Any],
        on_progress: checkpoint.OnProgress,
        stall_s: float | None = None,
    ) -> None:
        began = time.monotonic()
        try:
            if self._lock is not None:
                self._lock.renew()
            path = checkpoint.write(folder, name, content, self._keep, on_progress)
        except (CheckpointError, FolderError) as error:
            if self._problem != str(error):
                self._warn(f"{error}. Earlier checkpoints are kept", name.step)
            self._problem = str(error)
            return
        self._problem, self._newest = None, path
        seconds = time.monotonic() - began if stall_s is None else stall_s
        message = f"saved step {name.step} to {path}"
        self._log_event(Event(kind=Kind.CHECKPOINT, message=message, step=name.step, path=str(path), seconds=seconds))

    def _identify(self, info: StateInfo) -> object:
        return info.round, info.mid_step, self._state.progress.broke_out

    def _warn(self, message: str, step: int | None = None) -> None:
        self._log_event(Event(kind=Kind.WARNING, message=message, step=step))
