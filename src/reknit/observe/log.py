"""Finds a run folder, reads its event logs as one stream, and tells whether their writers are still running."""

import heapq
import itertools
import mmap
import os
import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from reknit.core.events import LOG_FORMAT, Event, Kind
from reknit.errors import UsageError
from reknit.masking import Masker
from reknit.observe.steps import RESTARTS, FindingDeduplicator
from reknit.system import linux

RUNS = Path("reknit-runs")

_NOT_STEPS = re.compile(rb'\n(?!\{"kind":"steps")')
_KEPT_LINES = 4
_EVENT = msgspec.json.Decoder(Event)


def find_run(folder: Path | None, *, must_be_unique: bool = False) -> Path:
    """Return `folder` if it is a run folder, or else the newest run in it. A running job is preferred."""
    where = folder or (Path() if _logs(Path()) else RUNS)
    try:
        if _logs(where):
            return where
        logs = [log for run in [*where.glob("*/"), *where.glob(f"{RUNS}/*/")] for log in _logs(run)]
        live = {log.parent: began for log in logs if (began := _live_since(log))}
        if must_be_unique and len(live) > 1:
            raise UsageError(f"several jobs are running, so name one: {', '.join(map(str, sorted(live)))}")
        if live:
            return max(live, key=live.__getitem__)
        if logs:
            return max(logs, key=lambda log: log.stat().st_mtime_ns).parent
        if folder:
            next(folder.iterdir(), None)  # Unlike `glob`, this raises the reason why the folder cannot be read.
    except OSError as error:
        raise UsageError(f"cannot read the run folder {where}: {error.strerror}") from None
    if folder:
        raise UsageError(f"{folder} is not a run folder: it has no events.jsonl")
    raise UsageError(f"there is no run in ./{RUNS}: name a run folder")


def _logs(run: Path) -> list[Path]:
    return sorted([*run.glob("events.jsonl"), *run.glob("events.*.jsonl")])


def _live_since(log: Path) -> float | None:
    """Return the start time of the supervisor that is writing `log`, if it is running on this machine."""
    with suppress(UsageError, ValueError, msgspec.DecodeError):
        if (data := _Reader(log).data) and b'{"kind":"job_ended"' not in data[data.rfind(b"\n", 0, -1) + 1 :]:
            data.seek(data.rfind(b'{"kind":"job_started"'))
            started = _EVENT.decode(data.readline())
            return started.time if is_running(started) else None
    return None


def is_running(started: Event) -> bool | None:
    """Whether the supervisor that logged this JOB_STARTED event is running. None if it is on another machine."""
    if not (started.start and started.pid and started.start.host == socket.gethostname()):
        return None
    return identity(started.pid) in (started.start.process, "")


def identity(pid: int) -> str | None:
    """Text that no later process with this pid will share. None if it is not running, and empty if /proc cannot say."""
    with suppress(OSError):  # /proc can be absent, or be mounted to hide other users' processes.
        if stat := linux.stat(pid):
            return None if stat.state in "ZX" else f"{linux.boot_id()}/{stat.start_ticks}"
    try:
        with suppress(PermissionError):
            os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return None
    return ""


@dataclass
class Writer:
    """The most recent supervisor that wrote to one log."""

    started: Event
    last: Event
    ended: Event | None = None


class RunLog:
    """The events of every machine that wrote to a run folder, sorted by time, with each decision once.

    Every node logs every step. For speed, most of those copies are skipped without being decoded. A
    `StepDeduplicator` removes the rest.
    """

    def __init__(self, run: Path) -> None:
        self._run = run
        self.writers: list[Writer] = []
        """Filled in once all the events have been read."""

    def __iter__(self) -> Iterator[Event]:
        decisions: set[tuple[str | None, int]] = set()
        roster, newest, source, findings = None, (0, 0), None, FindingDeduplicator()
        readers = [_Reader(log) for log in _logs(self._run)]
        streams = (zip(itertools.repeat(reader), reader) for reader in readers)
        for reader, event in heapq.merge(*streams, key=lambda pair: pair[1].time):
            # A late batch of an earlier loop says nothing about whose log has the steps of this one.
            if event.steps and event.loop >= newest[0]:
                if reader is not source and (event.loop, event.steps[0].number) <= newest:
                    reader.skip_steps()
                else:
                    newest, source = (event.loop, event.steps[-1].number), reader
            elif event.seq is not None:
                if (event.job, event.seq) in decisions:
                    continue
                decisions.add((event.job, event.seq))
                if event.kind in RESTARTS:
                    roster, newest, source = None, (event.loop, 0), None
            elif event.kind is Kind.ROSTER:
                if roster == (event.version, event.workers):
                    continue
                roster = event.version, event.workers
            if not findings.is_repeat(event):
                yield event
        self.writers = [reader.writer for reader in readers if reader.writer]


def read_writers(run: Path, host: str | None = None) -> Iterator[Writer]:
    """This is quicker than reading every event. With `host`, it leaves out the logs that another host began."""
    for reader in map(_Reader, _logs(run)):
        for number, event in enumerate(reader):
            if number == 0 and event.start and host not in (None, event.start.host):
                break
            if event.steps:
                reader.skip_steps()
        else:
            if reader.writer:
                yield reader.writer


class _Reader:
    """Reads one log, and keeps track of who wrote it."""

    def __init__(self, log: Path) -> None:
        self.writer: Writer | None = None
        self._log = log
        try:
            with log.open("rb") as file:
                self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.peek(1) else None
        except OSError as error:
            raise UsageError(f"cannot read {log}: {error.strerror}") from None

    def __iter__(self) -> Iterator[Event]:
        mask = Masker()
        for line in iter(self.data.readline, b"") if self.data else ():
            try:
                event = _EVENT.decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError):
                # A crash cut the line short, or a later release wrote it.
                self._refuse_newer_format(line)
                continue
            if event.start:  # An earlier release logged secrets as they were.
                mask = Masker(event.start.command)
            event = event.masked(mask)
            if event.kind is Kind.JOB_STARTED:
                self._refuse_newer_format(line)
                self.writer = Writer(event, event)
            elif self.writer:
                self.writer.last = event
                if event.kind is Kind.JOB_ENDED:
                    self.writer.ended = event
            yield event

    def skip_steps(self) -> None:
        """Skip ahead to the last few lines of steps before an event of another kind.

        If the node whose steps are being read drops out, that is such an event, and those lines hold what it missed.
        """
        if self.data:
            here = self.data.tell()
            other = _NOT_STEPS.search(self.data, here - 1)
            end = other.start() if other else len(self.data)
            for _ in range(_KEPT_LINES):
                end = max(self.data.rfind(b"\n", here, end), here - 1)
            self.data.seek(end + 1)

    def _refuse_newer_format(self, line: bytes) -> None:
        """Every format has `start.format` in a supervisor's first line, whatever else changes."""
        with suppress(msgspec.DecodeError, UnicodeDecodeError, LookupError, TypeError, RecursionError):
            if (found := msgspec.json.decode(line)["start"]["format"]) > LOG_FORMAT:
                raise UsageError(
                    f"{self._log} has log format {found}, and this reknit reads up to {LOG_FORMAT}: upgrade reknit"
                )
