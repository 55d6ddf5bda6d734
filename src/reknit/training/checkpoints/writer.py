"""Writes this member's files of one loop's checkpoints, and keeps trying those that fail. `rounds.saving` drives it."""

import math
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from reknit.core.debt import ORDINARY
from reknit.core.events import Event, Kind
from reknit.errors import CheckpointError, FolderError
from reknit.training.checkpoints import file_format
from reknit.training.checkpoints.backlog import Backlog, StorageWaits
from reknit.training.checkpoints.folder import UNVERIFIED, CheckpointFolder, CheckpointId

_LOOK_S = 1.0
_MOMENT_S = 1.0
_LOOK_FOR_PARTS_S = 0.025


@dataclass(eq=False)
class Unwritten:
    """This member's files of one checkpoint. Each becomes None once it is published."""

    id: CheckpointId
    main: dict[str, Any] | None
    part: dict[str, Any] | None
    moment: object
    """Identifies the state that the files hold."""
    stall_s: float | None = None
    """How long training waited for the copy, if it does not wait for the write."""
    may_lack_a_part: bool = False
    """Another member may never write its part, so this one does not wait for that."""
    problem: str | None = None

    @property
    def name(self) -> str:
        return self.id.name or ORDINARY


class Writer:
    def __init__(
        self,
        folder: CheckpointFolder,
        keep: int,
        waits: StorageWaits,
        log_event: Callable[[Event], None],
        shutdown_timeout_s: float | None,
    ) -> None:
        """The job has claimed `folder`."""
        self.folder = folder
        self.keep = keep
        self.published: dict[str, int] = {}
        """For each name, the step of the last checkpoint that this member has published."""
        self.unwritten: dict[str, Unwritten] = {}
        """The newest checkpoint of each name that is not published yet. Change this only after `wait`."""
        self._waits = waits
        self._log_event = log_event
        self._shutdown_timeout_s = shutdown_timeout_s
        self._in_bucket = folder.storage.is_bucket
        self._backlog = Backlog(self._write_in_background, waits)
        self._current: Unwritten | None = None
        """The checkpoint that is being written."""
        self._newest: tuple[str, object] | None = None
        """The file name and the moment of the last ordinary checkpoint that this worker has written or loaded."""
        self._warned: dict[str, str] = {}
        self._looked_at = time.monotonic()
        self._deadline = math.inf
        waits.is_given_up = self._is_given_up

    @property
    def is_uploading(self) -> bool:
        return self._in_bucket and self._backlog.is_busy

    @property
    def step_in_hand(self) -> int | None:
        """The step of the newest ordinary checkpoint that this member has published, or still expects to."""
        entry = self.unwritten.get(ORDINARY)
        return entry.id.step if entry and entry.main and not entry.may_lack_a_part else self.published.get(ORDINARY)

    def has_saved(self, moment: object) -> bool:
        """Whether the newest checkpoint holds this very state."""
        newest = self._newest
        return newest is not None and newest[1] == moment and (self._in_bucket or self._is_there(newest[0]))

    def note_loaded(self, file_name: str, moment: object) -> None:
        """The job has resumed from this file, so it need not save that moment again."""
        self._newest = file_name, moment

    def has_lost_newest(self, step: int) -> bool:
        """This looks at a disk only now and then, and never at a bucket, which may keep it waiting."""
        if self._in_bucket or time.monotonic() - self._looked_at < _LOOK_S or self._backlog.is_busy:
            return False
        self._looked_at = time.monotonic()
        with suppress(FolderError):  # The next checkpoint will report it.
            self.folder.require_claim()
        if self._newest is None or self._is_there(self._newest[0]):
            return False
        self.warn(f"the checkpoint {self.folder}/{self._newest[0]} has been deleted, so another is written now", step)
        self._newest = None
        return True

    def wait(self, *, is_urgent: bool = False) -> None:
        """Wait for the write that is under way. No other begins until `go_on`.

        If it `is_urgent`, an ordinary checkpoint gets only a moment, and then its write fails.
        """
        self._deadline = time.monotonic() + _MOMENT_S if is_urgent else math.inf
        self._backlog.halt()
        self._deadline = math.inf

    def halt_if_idle(self) -> bool:
        return self._backlog.halt_if_idle()

    def go_on(self) -> None:
        """Write what is unwritten in the background."""
        if self.unwritten:
            self._backlog.start()

    def stop_waiting_for_parts(self) -> None:
        if entry := self.unwritten.get(ORDINARY):
            entry.may_lack_a_part = True

    def finish_waiting_for_parts(self) -> None:
        """`wait` has cut short the lead's wait for the parts, and by now every member has tried to write its own."""
        if (entry := self.unwritten.get(ORDINARY)) and entry.main and not entry.problem:
            self._write(entry)

    def write_now(self, *, only_parts: bool, insists: bool, is_last_chance: bool = False) -> str | None:
        """Write all but the ordinary checkpoint that is for the background. Returns why that has failed, if it has."""
        due = [entry for entry in self.unwritten.values() if entry.stall_s is None]
        self._waits.repeat(partial(self._write_all, due, only_parts, is_last_chance), insists=insists)
        left = [entry for entry in due if entry.part or (entry.main and not only_parts)]
        return next((entry.problem for entry in left if entry.problem), None)

    def set_aside(self, loop: int, *, after: int) -> None:
        """Hide the checkpoints of later steps, since a wrong gradient may have gone into them."""
        self.wait()
        self.unwritten = {name: entry for name, entry in self.unwritten.items() if entry.id.step <= after}
        for path in self._waits.insist(lambda: self.folder.set_aside(loop, after, UNVERIFIED)):
            self.warn(f"a wrong gradient may have gone into a checkpoint, which is now set aside: {path}")
        self.go_on()

    def close(self) -> None:
        """A named checkpoint gets one more try. What is still unwritten is the job's debt, and not this worker's."""
        self.wait()
        self.unwritten.pop(ORDINARY, None)
        self.write_now(only_parts=False, insists=False)
        self.unwritten.clear()

    def warn(self, message: str, step: int | None = None) -> None:
        self._log_event(Event(kind=Kind.WARNING, message=message, step=step))

    def _is_given_up(self) -> bool:
        return self._current is not None and not self._current.id.name and time.monotonic() > self._deadline

    def _is_there(self, file_name: str) -> bool:
        return not self.folder.storage.unpublished([file_name])

    def _write_in_background(self) -> bool:
        try:
            return self._write_all(list(self.unwritten.values()), only_parts=False, is_last_chance=False)
        finally:
            self._current = None

    def _write_all(self, entries: Iterable[Unwritten], only_parts: bool, is_last_chance: bool) -> bool:
        """A resume from an ordinary checkpoint would not come by a named one's step again, so it waits behind that."""
        is_done = True
        for entry in sorted(entries, key=lambda entry: (entry.id.step, not entry.id.name, entry.name)):
            if not self._write(entry, only_part=only_parts):
                is_done = False
                if entry.id.name and not is_last_chance:
                    break
        return is_done

    def _write(self, entry: Unwritten, *, only_part: bool = False) -> bool:
        """Returns whether there is no need to try again."""
        self._current = entry
        began = time.monotonic()
        try:
            if entry.part:
                file_format.write_part(self.folder, entry.part)
                entry.part = None
            if entry.main and not only_part:
                if missing := self._await_parts(entry, entry.main.get("parts", ())):
                    entry.problem = entry.problem if entry.stall_s else f"the part {missing[0]} is missing"
                    if not entry.may_lack_a_part:
                        return False
                else:
                    self._note_published(entry, file_format.write(self.folder, entry.id, entry.main, self.keep), began)
                entry.main = None
        except (CheckpointError, FolderError, OSError) as error:
            entry.problem = str(error)
            if self._warned.get(entry.name) != entry.problem and not self._is_given_up():
                self._warned[entry.name] = entry.problem
                self.warn(f"{error}. Earlier checkpoints are kept", entry.id.step)
            return False
        if not entry.main:
            self.unwritten.pop(entry.name, None)
        return True

    def _await_parts(self, entry: Unwritten, names: Collection[str]) -> list[str]:
        """Returns the parts that have not come. This has no deadline, since the next save or regroup ends it."""
        while names:
            is_last_look = self._backlog.is_halting or entry.may_lack_a_part
            if not (missing := self.folder.storage.unpublished(names)) or is_last_look:
                return missing
            self._backlog.pause(_LOOK_S if self._in_bucket else _LOOK_FOR_PARTS_S)
        return []

    def _note_published(self, entry: Unwritten, file_name: str, began: float) -> None:
        write_s = time.monotonic() - began
        self.published[entry.name] = entry.id.step
        self._warned.pop(entry.name, None)
        if not entry.id.name:
            self._newest = file_name, entry.moment
            self.folder.has_seen_any = True
        self._log_event(
            saved_event(self.folder, entry.id, file_name, write_s if entry.stall_s is None else entry.stall_s)
        )
        if self._shutdown_timeout_s and (total_s := write_s + (entry.stall_s or 0)) > self._shutdown_timeout_s:
            self.warn(
                f"a checkpoint takes {total_s:.1f} s to save, but a job that is stopped is killed after "
                f"{self._shutdown_timeout_s:g} s, and would lose the steps since its last checkpoint. Raise "
                "--shutdown-timeout, and the notice that the scheduler gives. If that is fixed, use a faster "
                "checkpoint_dir, save less with save_frozen=False, or lower checkpoint_every",
                entry.id.step,
            )
            self._shutdown_timeout_s = None


def saved_event(folder: CheckpointFolder, id: CheckpointId, file_name: str, seconds: float) -> Event:
    path = folder.path_of(file_name)
    message = f"saved step {id.step} to {path}"
    return Event(
        kind=Kind.CHECKPOINT, message=message, seconds=seconds, loop=id.loop, step=id.step, name=id.name, path=path
    )
