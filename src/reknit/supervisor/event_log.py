"""The run folder and its event log."""

import fcntl
import itertools
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from reknit.core.events import Event, Kind, RosterRow
from reknit.core.membership import WorkerState
from reknit.core.record import DesiredState, Record
from reknit.errors import UsageError
from reknit.masking import Masker
from reknit.observe.log import RUNS
from reknit.observe.steps import RESTARTS, FindingDeduplicator, StepDeduplicator
from reknit.system.locks import FolderLock, LockRequest, is_same_file

Sinks = Sequence[Callable[[Event], None]]


def new_run_dir() -> Path:
    return RUNS / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def log_name(node: str | None) -> str:
    return "events.jsonl" if node is None else f"events.{node}.jsonl"


def make_run_dir(folder: Path, *, is_needed: bool = True) -> Path:
    """A folder that is not needed may be replaced by a temporary one."""
    try:
        folder = folder.absolute()
        str(folder).encode()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, UnicodeError) as error:
        if not is_needed:
            # torchrun runs from a read-only folder, and such a script keeps nothing of value in ours.
            return Path(tempfile.mkdtemp(prefix="reknit-run-"))
        reason = error.strerror if isinstance(error, OSError) else "its name is not UTF-8"
        raise UsageError(f"cannot use {folder} as the run folder (--run-dir): {reason}") from None
    return folder


class EventLog:
    """Timestamps and masks events, passes them to the sinks, and logs them once the job has locked the folder."""

    def __init__(self, run_dir: Path, node: str | None, sinks: Sinks, mask: Masker | None = None) -> None:
        """`node` is this machine's name where several may share the folder."""
        self.run_dir, self._node, self._sinks = run_dir, node, sinks
        self._mask = mask or Masker()
        self._request: LockRequest | None = None
        self._lock: FolderLock | None = None
        self._file: BinaryIO | None = None
        self._unwritten = bytearray()
        self._failing = False
        self._steps, self._findings = StepDeduplicator(), FindingDeduplicator()
        self.has_trained = False
        """A step has been logged since the job entered `loop`, or last resumed."""
        self._saved = (1, 0)
        """The loop and the step of the checkpoint that a resume would load."""
        self._checkpoint: str | None = None
        self._warnings: set[str] = set()
        self._roster: tuple[list[RosterRow], int] = ([], 0)
        self._unnoticed_s: float | None = None
        self._noticed_at = 0.0

    @property
    def is_open(self) -> bool:
        return self._file is not None

    @property
    def loop(self) -> int:
        return self._steps.loop

    def open(self, job: str) -> bool:
        """Lock the run folder for `job`. Returns False while a dead machine's lock is being waited out.

        A node that has not launched workers yet may switch to another job.
        """
        if self._request is None or job != self._request.job:
            if self._lock:
                self._lock.close()
            self._lock, self._request = None, LockRequest(self.run_dir, job, self.warn)
        self._lock = self._lock or self._request.attempt()
        if self._file or self._lock is None:
            return self._lock is not None
        try:
            self._file = self._open_log()
            if self._file.tell() and os.pread(self._file.fileno(), 1, self._file.tell() - 1) != b"\n":
                self._unwritten[:0] = b"\n"  # A crash left the last line unfinished.
        except OSError as error:
            raise UsageError(f"cannot write the event log in {self.run_dir}: {error.strerror}") from None
        return True

    def mend(self) -> bool:
        """Put the lock and the whole log back if they were deleted, and return whether they were."""
        if self._lock is None or self._file is None:
            return False
        was_unlocked = self._lock.renew()
        if is_same_file(self._file, Path(self._file.name)):
            return was_unlocked
        old, self._file = self._file, self._open_log()
        with old:
            if not self._file.tell():
                old.seek(0)
                shutil.copyfileobj(old, self._file)
        return True

    def log(self, event: Event, *, is_news: bool = True) -> None:
        event = replace(event.masked(self._mask), time=time.time(), steps=self._steps.new_steps(event) or None)
        if (event.kind is Kind.STEPS and not event.steps) or self._findings.is_repeat(event):
            return
        if event.kind in RESTARTS:
            self.has_trained = False
        elif event.steps and event.loop == self._steps.loop:
            self.has_trained = True
        if event.kind is Kind.RESUMED:
            self._saved = event.loop, event.step or 0
        elif event.kind is Kind.CHECKPOINT and event.name is None:
            self._saved, self._checkpoint = (event.loop, event.step or 0), event.path
        elif event.kind is Kind.WORKER_LOST and self._unnoticed_s is None and self._was_member(event.worker):
            self._unnoticed_s, self._noticed_at = event.seconds or 0.0, time.monotonic()
        elif event.kind is Kind.GROUPED and not self._is_here(event.worker):
            self._unnoticed_s = None  # The lead's node logs this recovery.
        self._unwritten += msgspec.json.encode(event) + b"\n"
        for sink in self._sinks if is_news else ():
            sink(event)

    def warn(self, message: str, node: str | None = None) -> None:
        self.log(Event(kind=Kind.WARNING, message=message, node=node))

    def log_from_worker(self, event: Event, worker: int) -> None:
        """Log what a worker sent."""
        if event.kind is Kind.WARNING:
            if event.message in self._warnings:  # Every member runs the same script, and finds the same fault.
                return
            self._warnings.add(event.message)
        elif event.kind is Kind.RECOVERED:
            detect_s, self._unnoticed_s = self._unnoticed_s or 0.0, None
            phases = {"detect": detect_s, **(event.phases or {})}
            if "agree" in phases:  # A member whose connection broke was waiting there before the loss was noticed.
                early_s = (event.seconds or 0.0) - (time.monotonic() - self._noticed_at)
                phases["agree"] -= max(0.0, min(early_s, detect_s, phases["agree"]))
            delay = f" (the fault had gone unnoticed for {detect_s:.1f} s)" if detect_s >= 0.1 else ""
            event = replace(event, message=event.message + delay, phases=phases, seconds=sum(phases.values()))
        elif event.kind is Kind.WORKER_SLOW:
            node = next((row.node for row in self._roster[0] if row.id == event.worker), None)
            where = f" (node {node})" if node else ""
            event = replace(event, node=node, message=f"worker {event.worker}{where} {event.message}")
        self.log(replace(event, worker=worker) if event.worker is None and event.kind is not Kind.PACE else event)

    def log_roster(self, record: Record) -> None:
        """Log the roster if it has changed, but not the final, empty one: the log should end with who took part."""
        roster = rows, version = _roster_rows(record), record.membership.version
        if rows and record.result is None and roster != self._roster:
            self._roster = roster
            members = sum(row.rank is not None for row in rows)
            self.log(Event(kind=Kind.ROSTER, workers=rows, version=version, world_size=members))

    @property
    def unsaved(self) -> str | None:
        """Describe the steps that would be lost if the job ended now, as far as this node knows."""
        loop = self._steps.loop
        saved = self._saved[1] if self._saved[0] == loop else 0
        if self._steps.newest <= saved:
            return None
        of_loop = f" of loop {loop}" if loop > 1 else ""
        return f"the steps after step {saved}{of_loop} were not saved" if saved else f"no step{of_loop} was saved"

    @property
    def has_checkpoint_in_run_dir(self) -> bool:
        return self._checkpoint is not None and Path(self._checkpoint).is_relative_to(self.run_dir)

    def flush(self) -> None:
        if not self._file:
            return
        try:
            while self._unwritten:
                del self._unwritten[: self._file.write(self._unwritten)]
        except OSError as error:
            self._unwritten[:] = b"\n"  # The next event must not be appended to a line that was only partly written.
            if not self._failing:
                self._failing = True
                self.warn(f"the event log is losing events: {error.strerror}")

    def close(self) -> None:
        self.flush()
        if self._file:
            with suppress(OSError):
                self._file.close()
        if self._lock:
            self._lock.close()

    def _open_log(self) -> BinaryIO:
        if self._node is None:
            return (self.run_dir / log_name(None)).open("a+b", buffering=0)
        name = re.sub(r"[^\w.-]", "-", self._node)
        for number in itertools.count(1):  # Two nodes can have one name.
            file = (self.run_dir / log_name(name + f"-{number}" * (number > 1))).open("a+b", buffering=0)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                continue
            except OSError:
                pass  # This file system has no locks.
            break
        return file

    def _is_here(self, worker: int | None) -> bool:
        return self._node is None or any(row.id == worker and row.node == self._node for row in self._roster[0])

    def _was_member(self, worker: int | None) -> bool:
        return any(row.id == worker and row.rank is not None for row in self._roster[0])


def _roster_rows(record: Record) -> list[RosterRow]:
    if record.healing or record.settings.expects_init:
        ranks = {worker: rank for rank, worker in enumerate(record.membership.members)}
        states = record.membership.states
    else:
        ranks = {worker: spec.rank for worker, spec in record.workers.items()}
        states = dict.fromkeys(record.workers, WorkerState.ACTIVE)
    return [
        RosterRow(
            worker, ranks.get(worker), record.nodes[spec.node].name, spec.pid, states[worker], worker == record.lead
        )
        for worker, spec in sorted(record.workers.items())
        if worker in states and spec.desired is not DesiredState.DISMISSED
    ]
