"""Finds a run folder, reads its event logs as one stream, and tells whether their writers are still running."""

import heapq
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

RUNS = Path("reknit-runs")

_NOT_STEPS = re.compile(rb'\n(?!\{"kind":"steps")')
_KEPT_LINES = 4


class _Format(msgspec.Struct):
    format: int


class _Header(msgspec.Struct):
    """The part of a supervisor's first line that every format keeps."""

    start: _Format


_EVENT = msgspec.json.Decoder(Event)
_HEADER = msgspec.json.Decoder(_Header)


def find_run(folder: Path | None, *, to_steer: bool = False) -> Path:
    """`folder` if it is a run folder, or else the newest run in it: a live one if there is any."""
    where = folder or (Path() if _logs(Path()) else RUNS)
    try:
        if _logs(where):
            return where
        logs = [log for run in [*where.glob("*/"), *where.glob(f"{RUNS}/*/")] for log in _logs(run)]
        live = {log.parent: began for log in logs if (began := _live_since(log))}
        if to_steer and len(live) > 1:
            raise UsageError(f"several jobs are running, so name one: {', '.join(map(str, sorted(live)))}")
        if live:
            return max(live, key=live.__getitem__)
        if logs:
            return max(logs, key=lambda log: log.stat().st_mtime_ns).parent
        if folder:
            next(folder.iterdir(), None)  # `glob` is silent about why it found nothing.
    except OSError as error:
        raise UsageError(f"cannot read the run folder {where}: {error.strerror}") from None
    if folder:
        raise UsageError(f"{folder} is not a run folder: it has no events.jsonl")
    raise UsageError(f"there is no run in ./{RUNS}: name a run folder")


@dataclass
class Writer:
    """The latest supervisor to write to one log."""

    started: Event
    last: Event
    ended: Event | None = None


class RunLog:
    """The events of every machine that wrote to a run folder, by time, with each decision once.

    Every node logs every step. Most of those copies are passed over unread, but some steps come more than once.
    """

    def __init__(self, run: Path) -> None:
        self._run = run
        self.writers: dict[Path, Writer] = {}
        """Complete once the events have been read."""

    def __iter__(self) -> Iterator[Event]:
        decisions: set[tuple[str | None, int]] = set()
        roster, newest_step, source = None, 0, None
        readers = map(_Reader, _logs(self._run))
        for reader, event in heapq.merge(*map(self._follow, readers), key=lambda pair: pair[1].time):
            if event.steps:
                if reader is not source and event.steps[0].number <= newest_step:
                    reader.skip_steps()
                else:
                    newest_step, source = event.steps[-1].number, reader
            elif event.seq is not None:
                if (event.job, event.seq) in decisions:
                    continue
                decisions.add((event.job, event.seq))
                if event.kind in (Kind.LAUNCHED, Kind.RESUMED):
                    roster, newest_step, source = None, 0, None
            elif event.kind is Kind.ROSTER:
                if roster == (event.version, event.workers):
                    continue
                roster = event.version, event.workers
            yield event

    def read_writers(self, begun_on: str | None = None) -> list[Writer]:
        """Quicker than reading every event. `begun_on` leaves out the logs that another host began."""
        for log in _logs(self._run):
            for number, (reader, event) in enumerate(self._follow(_Reader(log))):
                if number == 0 and event.start and begun_on not in (None, event.start.host):
                    del self.writers[log]
                    break
                if event.steps:
                    reader.skip_steps()
        return list(self.writers.values())

    def _follow(self, reader: "_Reader") -> Iterator[tuple["_Reader", Event]]:
        writer = None
        for event in reader:
            if event.kind is Kind.JOB_STARTED:
                writer = self.writers[reader.log] = Writer(event, event)
            elif writer:
                writer.last = event
                if event.kind is Kind.JOB_ENDED:
                    writer.ended = event
            yield reader, event


def _live_since(log: Path) -> float | None:
    """When the supervisor that is writing `log` began, if it runs on this machine."""
    with (
        suppress(OSError, ValueError),
        log.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
    ):
        if b'{"kind":"job_ended"' not in data[data.rfind(b"\n", 0, len(data) - 1) + 1 :]:
            data.seek(data.rfind(b'{"kind":"job_started"'))
            started = _EVENT.decode(data.readline())
            return started.time if is_running(started) else None
    return None


def _logs(run: Path) -> list[Path]:
    return sorted([*run.glob("events.jsonl"), *run.glob("events.*.jsonl")])


class _Reader:
    def __init__(self, log: Path) -> None:
        self.log = log
        try:
            with log.open("rb") as file:
                self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.peek(1) else None
        except OSError as error:
            raise UsageError(f"cannot read {log}: {error.strerror}") from None

    def __iter__(self) -> Iterator[Event]:
        for line in iter(self._bytes.readline, b"") if self._bytes else ():
            try:
                event = _EVENT.decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError):
                # Torn by a crash, or of a kind that a later release added.
                _refuse_newer_format(self.log, line)
                continue
            if event.start:
                _refuse_newer_format(self.log, line)
            yield event

    def skip_steps(self) -> None:
        """Go on to the last few lines of steps before another kind of event.

        If the node whose steps are being read drops out, that is such an event, and those lines hold what it missed.
        """
        if self._bytes:
            here = self._bytes.tell()
            other = _NOT_STEPS.search(self._bytes, here - 1)
            end = other.start() if other else len(self._bytes)
            for _ in range(_KEPT_LINES):
                end = max(self._bytes.rfind(b"\n", here, end), here - 1)
            self._bytes.seek(end + 1)


def _refuse_newer_format(log: Path, line: bytes) -> None:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        if (found := _HEADER.decode(line).start.format) > LOG_FORMAT:
            raise UsageError(f"{log} has log format {found}, and this reknit reads up to {LOG_FORMAT}: upgrade reknit")


def identity(pid: int) -> str | None:
    """What no other process with this pid will ever share; empty where there is no /proc. None if it is not running."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return "" if _exists(pid) else None
    try:
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return "" if _exists(pid) else None  # /proc can be mounted to hide other users' processes.
    # The name, in brackets, may hold anything. After it come the state and, 19 fields on, the start time.
    fields = stat.rpartition(b")")[2].decode().split()
    return None if fields[0] in "ZX" else f"{boot}/{fields[19]}"


def is_running(started: Event) -> bool | None:
    """For a JOB_STARTED event. None if that supervisor is on another machine, where we cannot look."""
    if not (started.start and started.pid and started.start.host == socket.gethostname()):
        return None
    return identity(started.pid) in (started.start.process, "")


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (ProcessLookupError, OverflowError):
        return False
    return True
