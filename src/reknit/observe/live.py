"""The view on a terminal: a panel about the job, with the script's own output scrolling above it."""

import itertools
import os
import re
import sys
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from typing import TextIO

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.rule import Rule
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from reknit.core.events import Event, Kind, PaceRow, RosterRow, count
from reknit.observe import text
from reknit.observe.state import JobState

_FRAME_S = 0.25
_BACKLOG_BYTES = 4 << 20
"""Beyond this, the oldest lines that the terminal has not taken are dropped."""
_LINE_OVERHEAD_BYTES = 48
_CLOSE_TIMEOUT_S = 5.0
_NAMED_WORKERS = 8
"""Beyond this many, each worker is one mark."""
_READINGS_WIDTH = 140
"""With the note on how many more there are, about two lines of a narrow terminal."""
_SEPARATOR = "  ·  "

_COLOUR = re.compile(r"(\x1b\[[0-9;:]*m)")
_OTHER_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-ln-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)")

_ACTIVITY_STYLES = {"training": "green", "running": "green", "finished": "green", "failed": "red", "ending": "red"}
_WORKER_MARKS = {"active": ("●", "green"), "pending": ("○", "yellow"), "leaving": ("◐", "yellow")}
_LEAD_MARK = "◆"
_PROBLEMS = (
    Kind.WORKER_LOST,
    Kind.NODE_LOST,
    Kind.WORKER_STUCK,
    Kind.WORKER_STALLED,
    Kind.WORKER_SLOW,
    Kind.STOP_REFUSED,
    Kind.SLOT_RETIRED,
    Kind.WARNING,
)
_EVENT_STYLES = dict.fromkeys(_PROBLEMS, "red") | {
    Kind.WARNING: "yellow",
    Kind.WORKER_SLOW: "yellow",
    Kind.WAITING: "yellow",
    Kind.CHAOS: "magenta",
    Kind.RECOVERED: "green",
    Kind.WORKER_JOINED: "green",
}


class LiveView:
    """Only its own thread writes to the terminal, so `event` and `output` never wait for one that is slow."""

    def __init__(self, terminal: TextIO | None = None) -> None:
        # Use a separate file object, because a thread blocked in `sys.stdout` would delay the interpreter's exit.
        self._file = terminal or os.fdopen(
            os.dup(sys.stdout.fileno()), "w", encoding=sys.stdout.encoding, errors="replace"
        )
        self._console = Console(file=self._file, markup=False, highlight=False, emoji=False)
        self._lock = threading.Lock()
        self._state = JobState()
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._dropped = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="reknit-live-view", daemon=True)
        self._thread.start()

    def event(self, event: Event) -> None:
        with self._lock:
            self._state.apply(event)
        if event.kind in _PROBLEMS:  # The panel shows only the latest events, so problems also go to the scrollback.
            self.output(f"reknit: {text.clock(event.time)} {text.one_line(event.message)}".encode(errors="replace"))

    def output(self, line: bytes) -> None:
        """Show a line of stdout or stderr above the panel."""
        with self._lock:
            self._backlog.append(line)
            self._backlog_bytes += len(line) + _LINE_OVERHEAD_BYTES
            while self._backlog_bytes > _BACKLOG_BYTES:
                self._backlog_bytes -= len(self._backlog.popleft()) + _LINE_OVERHEAD_BYTES
                self._dropped += 1

    def close(self) -> None:
        """Write what is waiting, and leave the last frame on the screen."""
        self._closing.set()
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        live = Live(console=self._console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
        with suppress(OSError), live:  # The terminal may hang up, and the job goes on.
            self._console.show_cursor(True)  # A hidden cursor would stay hidden if the supervisor were killed.
            while not self._closing.wait(_FRAME_S):
                self._draw(live)
            self._draw(live)

    def _draw(self, live: Live) -> None:
        with self._lock:
            lines, dropped = self._backlog, self._dropped
            self._backlog, self._backlog_bytes, self._dropped = deque(), 0, 0
            frame = panel(self._state, time.time())
        scrolled = [_scrolled(line, colour=not self._console.no_color) for line in lines]
        if dropped:
            scrolled.insert(0, f"reknit: {count(dropped, 'line')} came too fast for the terminal\n")
        live.update(frame, refresh=not scrolled)
        if scrolled:
            self._console.print(Segments([Segment("".join(scrolled))]), crop=False, end="")


def _scrolled(line: bytes, *, colour: bool) -> str:
    """Return what the line would leave on a screen. Only colour codes are kept, as cursor moves break the panel."""
    shown = line.decode(errors="replace").rstrip("\r\n").rpartition("\r")[2]
    if "\x1b" not in shown:
        return text.printable(shown) + "\n"
    parts = _COLOUR.split(_OTHER_ESCAPE.sub("", shown))
    parts[::2] = map(text.printable, parts[::2])
    return "".join([*parts, "\x1b[0m\n"] if colour else [*parts[::2], "\n"])


def panel(state: JobState, now: float) -> RenderableType:
    style = _ACTIVITY_STYLES.get(state.activity, "yellow")
    title = Text.assemble(("reknit ", "bold"), (state.activity, f"bold {style}"))
    figures = state.figures()
    if saved := state.checkpoint:
        of_loop = "" if saved.loop == state.loop else f" of loop {saved.loop}"
        figures.append(f"checkpoint at step {saved.step}{of_loop}")
    rows: list[RenderableType] = [Rule(title, align="left", style="dim")]
    if state.has_progress:
        rows.append(_progress(state, now, style))
    rows.append(Text(_SEPARATOR.join(figures)))
    if readings := state.readings():
        rows.append(_readings(readings))
    if breakdown := state.breakdown():
        rows.append(Text(breakdown))
    if state.workers:
        rows.append(_workers(state.workers, state.paces))
    rows += map(_event_line, state.latest_events)
    return Group(*rows)


def _progress(state: JobState, now: float, style: str) -> RenderableType:
    estimate = Text()
    if silence := state.stalled_for(now):
        estimate = Text(f"no step for {text.duration(silence)}", "yellow")
    elif state.activity == "training" and (left := state.seconds_left):
        estimate = Text(f"{text.duration(left)} left")
    row = Table.grid(padding=(0, 2), expand=True)
    row.add_column(no_wrap=True)
    row.add_column(ratio=1)
    row.add_column(no_wrap=True, justify="right", min_width=12)
    bar = ProgressBar(state.total_steps, state.step, complete_style=style, finished_style=style)
    row.add_row(Text(state.progress(), "bold"), bar if state.total_steps else "", estimate)
    return row


def _readings(readings: list[str]) -> Text:
    ends = itertools.accumulate(len(reading) + len(_SEPARATOR) for reading in readings)
    shown = [reading for reading, end in zip(readings, ends, strict=True) if end <= _READINGS_WIDTH]
    line = Text(_SEPARATOR.join(shown))
    if hidden := len(readings) - len(shown):
        line.append(f"{_SEPARATOR}{hidden:,} more", "dim")
    return line


def _workers(workers: list[RosterRow], paces: dict[int, PaceRow]) -> Text:
    def mark(worker: RosterRow) -> tuple[str, str]:
        symbol, style = _WORKER_MARKS.get(worker.state, ("✕", "red"))
        is_slow = worker.id in paces and paces[worker.id].is_slow
        return _LEAD_MARK if worker.is_lead else symbol, "yellow" if is_slow else style

    if len(workers) > _NAMED_WORKERS:
        states = Counter(worker.state for worker in workers)
        counts = ", ".join(f"{number} {state}" for state, number in states.items())
        return Text.assemble(*map(mark, workers), f"  {counts}", overflow="fold")
    many_nodes = len({worker.node for worker in workers}) > 1
    cells = []
    for worker in workers:
        role = "lead" if worker.is_lead and worker.state == "active" else worker.state
        where = f"@{text.one_line(worker.node)}" if many_nodes else ""
        if (row := paces.get(worker.id)) and row.pace is not None:
            role += f" {row.share} x {text.duration(row.pace)}"
        cells.append(Text.assemble(mark(worker), f" {worker.id}{where} ", (role, "dim")))
    return Text("   ").join(cells)


def _event_line(event: Event) -> Text:
    return Text.assemble(
        (f"{text.clock(event.time)} ", "dim"),
        (text.one_line(event.message), _EVENT_STYLES.get(event.kind, "")),
        no_wrap=True,
        overflow="ellipsis",
    )
