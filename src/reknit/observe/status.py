"""The status of a job, whether it is running, has ended, or crashed without logging its end."""

import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from reknit.core.events import PaceRow, RosterRow
from reknit.core.membership import WorkerState
from reknit.errors import UsageError
from reknit.observe import text
from reknit.observe.log import RunLog, Writer, is_running
from reknit.observe.state import JobState

_RECENT_S = 120.0
_LISTED_READINGS = 16
_LABEL_WIDTH = 12


class Status(Struct, kw_only=True):
    """What `reknit status --json` prints. Programs read it: add fields, never change one."""

    state: str
    activity: str | None
    reason: str | None
    detail: str | None
    exit_status: int | None
    run_dir: str
    command: list[str]
    started: float
    updated: float
    loop: int
    step: int
    total_steps: int | None
    loss: float | None
    learning_rate: float | None
    metrics: dict[str, float | None]
    samples_per_second: float | None
    seconds_left: float | None
    seconds_stalled: float | None
    version: int
    world_size: int
    faults: int
    seconds_lost: float
    checkpoint: str | None
    workers: list[RosterRow]
    step_seconds: dict[str, float]
    paces: list[dict[str, Any]]


def read_status(run: Path) -> tuple[Status, JobState]:
    status, job = _read(run)
    # The supervisor may have ended normally after its log was read, so read the log again now that it is final.
    return _read(run) if status.state == "crashed" else (status, job)


def _read(run: Path) -> tuple[Status, JobState]:
    log, job = RunLog(run), JobState()
    for event in log:
        job.apply(event)
    return status_of(run, job, log.writers), job


def status_of(run: Path, job: JobState, writers: Collection[Writer]) -> Status:
    if not writers:
        raise UsageError(f"the event log in {run} does not show a job starting")
    latest = max(writers, key=lambda writer: writer.last.time)
    state, reason = _state_and_reason(latest, writers)
    running = state == "running"
    ended = None if running else latest.ended
    is_over = state not in ("running", "unknown")
    return Status(
        state=state,
        activity=job.activity if running else None,
        reason=reason,
        detail=ended.detail if ended else None,
        exit_status=ended.status if ended else None,
        run_dir=str(run.absolute()),
        command=latest.started.start.command if latest.started.start else [],
        started=job.started or latest.started.time,
        updated=latest.last.time,
        loop=job.loop,
        step=job.step,
        total_steps=job.total_steps,
        loss=job.last.loss if job.last else None,
        learning_rate=job.last.learning_rate if job.last else None,
        metrics=job.metrics,
        samples_per_second=job.samples_per_second,
        seconds_left=job.seconds_left if running else None,
        seconds_stalled=job.stalled_for(time.time()) if running else None,
        version=job.version,
        world_size=job.world_size,
        faults=job.faults,
        seconds_lost=job.lost_s,
        checkpoint=job.checkpoint.path if job.checkpoint else None,
        workers=[replace(row, state=WorkerState.REMOVED) for row in job.workers] if is_over else job.workers,
        step_seconds=job.step_parts,
        paces=list(map(asdict, job.paces.values())),
    )


def _state_and_reason(latest: Writer, writers: Collection[Writer]) -> tuple[str, str | None]:
    unended = [(writer, is_running(writer.started)) for writer in writers if not writer.ended]
    if any(running for _, running in unended):
        return "running", None
    if latest.ended:
        return latest.ended.outcome or "unknown", latest.ended.message or None
    now = time.time()
    if any(running is None and now - writer.last.time < _RECENT_S for writer, running in unended):
        return "running", None
    who = f"the supervisor (node {latest.started.node}, pid {latest.started.pid})"
    if is_running(latest.started) is None:
        silence = text.duration(now - latest.last.time)
        return "unknown", f"{who} has logged nothing for {silence}; only its own machine can tell whether it lives"
    return "crashed", f"{who} is gone and logged no end: it was killed, or the machine went down"


def describe(status: Status, job: JobState) -> str:
    state = status.state if status.activity in (None, "running") else f"{status.state} ({status.activity})"
    if status.seconds_stalled:
        state += f", but no step for {text.duration(status.seconds_stalled)}"
    if status.exit_status:
        state += f", exit status {status.exit_status}"
    facts = {
        "state": state,
        "reason": status.reason,
        "run": status.run_dir,
        "command": text.command(status.command),
        "started": _when(status.started),
        "last event": _when(status.updated),
        "progress": job.summary(status.seconds_left),
        "step time": job.breakdown(),
        "checkpoint": status.checkpoint,
    }
    sections = [
        [f"{name:<{_LABEL_WIDTH}}{text.one_line(value)}" for name, value in facts.items() if value] + _readings(job),
        _table(status.workers, job.paces) if status.state == "running" else [],
        [f"{text.date(event.time)}  {text.one_line(event.message)}" for event in job.latest_events],
        text.printable(status.detail or "").splitlines(),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _when(moment: float) -> str:
    return f"{text.date(moment)} ({text.duration(time.time() - moment)} ago)"


def _readings(job: JobState) -> list[str]:
    lines = job.readings()
    if len(lines) > _LISTED_READINGS + 1:
        lines[_LISTED_READINGS:] = [f"and {len(lines) - _LISTED_READINGS:,} more, which --json lists"]
    return [f"{'' if index else 'metrics':<{_LABEL_WIDTH}}{line}" for index, line in enumerate(lines)]


def _table(workers: list[RosterRow], paces: dict[int, PaceRow]) -> list[str]:
    rows = [
        ["-" if cell is None else text.one_line(str(cell)) for cell in (row.id, row.rank, row.node, row.pid)]
        + [f"{row.state}, lead" if row.is_lead else row.state]
        + (_pace_cells(paces.get(row.id)) if paces else [])
        for row in workers
    ]
    if not rows:
        return []
    rows.insert(0, ["worker", "rank", "node", "pid", "state", *(("share", "pace", "waiting") if paces else ())])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _pace_cells(row: PaceRow | None) -> list[str]:
    if row is None:
        return ["-"] * 3
    pace = "-" if row.pace is None else text.duration(row.pace)
    return [str(row.share), f"{pace}, slow" if row.is_slow else pace, text.duration(row.waiting)]
