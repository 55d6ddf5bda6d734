"""One self-contained HTML page about a run."""

from collections import deque
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup

from reknit import __version__
from reknit.core.events import PHASES, STEP_PARTS, Event, count
from reknit.observe import text
from reknit.observe.log import RunLog
from reknit.observe.report import chart
from reknit.observe.report.history import History, StepSeries
from reknit.observe.state import JobState
from reknit.observe.status import status_of

_LISTED_EVENTS = 2000


class Loop(NamedTuple):
    """One row of the table of loops."""

    number: int
    steps: int
    samples: int
    seconds: float
    loss: float | None


def render_report(run: Path) -> str:
    log, job, history = RunLog(run), JobState(), History()
    listed: deque[Event] = deque(maxlen=_LISTED_EVENTS)
    for event in log:
        job.apply(event)
        history.apply(event)
        if event.message:
            listed.append(event)
    status = status_of(run, job, log.writers)
    steps, void = history.finish()

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"duration": text.duration, "counted": count, "rate": text.rate, "date": text.date}
    environment.filters |= {"value": text.value, "one_line": text.one_line}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        name=run.resolve().name,
        status=status,
        command=text.command(status.command),
        history=history,
        has_trained=job.has_progress,
        loops=loops_of(steps),
        samples=int(steps.samples.sum()),
        budget=time_budget(history, steps, void),
        chart=Markup(chart.draw(history, steps, void)),
        metrics_chart=Markup(chart.draw_metrics(history, steps)),
        colours=chart.COLOURS,
        phases=PHASES,
        parts=STEP_PARTS,
        paces=job.paces.values(),
        listed=listed,
        version=__version__,
    )


def loops_of(steps: StepSeries) -> list[Loop]:
    loops = []
    for rows in np.split(np.arange(len(steps.loop)), np.flatnonzero(np.diff(steps.loop)) + 1):
        if len(rows):
            loop, number, loss = (column[rows[-1]] for column in (steps.loop, steps.number, steps.loss))
            samples, seconds = int(steps.samples[rows].sum()), float(steps.seconds[rows].sum())
            loops.append(Loop(int(loop), int(number), samples, seconds, None if np.isnan(loss) else float(loss)))
    return loops


def time_budget(history: History, steps: StepSeries, void: StepSeries) -> dict[str, float]:
    """Where the running time went, in seconds."""
    began = min((rows.time[0] - rows.seconds[0] for rows in (steps, void) if len(rows.time)), default=0.0)
    # A node's log lacks the steps made while it had no member. Assume that each took the median time.
    unlogged = (np.diff(steps.number) - 1)[np.diff(steps.loop) == 0].sum()
    committed = steps.seconds.sum() + (unlogged * np.median(steps.seconds) if unlogged > 0 else 0)
    recoveries = [incident.recovery for incident in history.incidents if incident.recovery]
    # A step that a fault made the members repeat is in the rows as well. It counts against the fault.
    redone = sum((recovery.phases or {}).get("redo", 0.0) for recovery in recoveries)
    spent = {
        "committed": max(committed - redone - history.join_delay_s, 0.0),
        "faults": sum(recovery.seconds or 0.0 for recovery in recoveries),
        "void": void.seconds.sum(),
        "regrouping": history.regrouping_s + history.join_delay_s,
        "start": max(began, 0.0),
    }
    spent["other"] = max(history.now - sum(spent.values()), 0.0)
    return {purpose: float(seconds) for purpose, seconds in spent.items()}
