"""Finds a run folder and reads its event logs as one stream."""

import heapq
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from reknit.core.events import LOG_FORMAT, Event, Kind
from reknit.errors import UsageError

RUNS = Path("reknit-runs")


class _Format(msgspec.Struct):
    format: int


class _Header(msgspec.Struct):
    """The part of a supervisor's first line that every format keeps."""

    start: _Format


_EVENT = msgspec.json.Decoder(Event)
_HEADER = msgspec.json.Decoder(_Header)


def find_run(folder: Path | None) -> Path:
    """`folder` if it is a run folder, or else the newest run in it. The default is ./reknit-runs."""
    where = folder or RUNS
    try:
        if _logs(where):
            return where
        logs = [log for run in [*where.glob("*/"), *where.glob(f"{RUNS}/*/")] for log in _logs(run)]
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
    """The events of every machine that wrote to a run folder, by time, with each decision once."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self.writers: dict[Path, Writer] = {}
        """Complete once the events have been read."""

    def __iter__(self) -> Iterator[Event]:
        decisions: set[tuple[str | None, int]] = set()
        for event in heapq.merge(*map(self._follow, _logs(self._run)), key=lambda event: event.time):
            if event.seq is not None:
                if (event.job, event.seq) in decisions:
                    continue
                decisions.add((event.job, event.seq))
            yield event

    def _follow(self, log: Path) -> Iterator[Event]:
        writer = None
        for event in _read(log):
            if event.kind is Kind.JOB_STARTED:
                writer = self.writers[log] = Writer(event, event)
            elif writer:
                writer.last = event
                if event.kind is Kind.JOB_ENDED:
                    writer.ended = event
            yield event


def _logs(run: Path) -> list[Path]:
    return sorted([*run.glob("events.jsonl"), *run.glob("events.*.jsonl")])


def _read(log: Path) -> Iterator[Event]:
    try:
        with log.open("rb") as lines:
            for line in lines:
                try:
                    event = _EVENT.decode(line)
                except (msgspec.DecodeError, UnicodeDecodeError):
                    # Torn by a crash, or of a kind that a later release added.
                    _refuse_newer_format(log, line)
                    continue
                if event.kind is Kind.JOB_STARTED:
                    _refuse_newer_format(log, line)
                yield event
    except OSError as error:
        raise UsageError(f"cannot read {log}: {error.strerror}") from None


def _refuse_newer_format(log: Path, line: bytes) -> None:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        if (found := _HEADER.decode(line).start.format) > LOG_FORMAT:
            raise UsageError(f"{log} has log format {found}, and this reknit reads up to {LOG_FORMAT}: upgrade reknit")
