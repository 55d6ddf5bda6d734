"""The report's pictures: a lane for each worker above the loss, world size and learning rate, and the metrics."""

import io
import re
import warnings
from collections.abc import Callable
from itertools import groupby

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FuncFormatter, MaxNLocator, MultipleLocator

from reknit.observe import text
from reknit.observe.report.history import Curve, Floats, History, StepSeries, WorkerSpan

COLOURS = {
    "active": "#8fb8e8",
    "lead": "#2563b8",
    "pending": "#dde3ea",
    "leaving": "#f2c879",
    "fault": "#d6333f",
    "join": "#15935a",
    "muted": "#697586",
}

_POINTS = 900
"""About one for each pixel. Longer series are drawn as a mean within a band from minimum to maximum."""
_METRIC_COLUMNS = 3
_VOID_COLOUR = "#b8c0cc"
_LARGEST = 1e100
"""Values are drawn no further out than this, because matplotlib overflows near the limit of a float."""
_OWN_LANES = 32
"""With more workers than this, a newcomer takes over a lane that has fallen free on its node."""
_NUMBERED_INCIDENTS = 30
_MARKED_LOOPS = 30
_TIME_TICKS = 12
_TICKS_S = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "reknit",
    "text.parse_math": False,
    "font.size": 9,
    "text.color": COLOURS["muted"],
    "axes.edgecolor": "#cdd5df",
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlecolor": "#202939",
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "grid.color": "#eef1f5",
    "xtick.color": "#cdd5df",
    "xtick.labelcolor": COLOURS["muted"],
    "ytick.labelcolor": COLOURS["muted"],
    "ytick.major.size": 0,
    "ytick.minor.size": 0,
}


def draw(history: History, steps: StepSeries, void: StepSeries) -> str:
    return _svg(lambda: _figure(history, steps, void))


def draw_metrics(history: History, steps: StepSeries) -> str:
    return _svg(lambda: _metrics_figure(history, steps)) if history.metrics else ""


def _svg(make_figure: Callable[[], Figure]) -> str:
    """An <svg> element, in which matplotlib has escaped all text."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text, not matplotlib's.
        svg = io.StringIO()
        make_figure().savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return re.sub(r"^.*?(?=<svg)", "", svg.getvalue(), count=1, flags=re.DOTALL)


def _figure(history: History, steps: StepSeries, void: StepSeries) -> Figure:
    lanes = pack(history.spans)
    heights = {"Workers": min(0.3 + 0.2 * len(lanes), max(5.0, 0.03 * len(lanes)), 12.0)}
    if np.isfinite(steps.loss).any():
        heights["Loss"] = 1.6
    heights["World size"] = 0.7
    if np.isfinite(steps.learning_rate).any():
        heights["Learning rate"] = 0.7
    figure = Figure(figsize=(11.5, sum(heights.values()) + 0.4 * len(heights) + 0.3), layout="constrained")
    grid = figure.subplots(len(heights), sharex=True, height_ratios=list(heights.values()))
    axes = dict(zip(heights, grid, strict=True))

    _draw_lanes(axes["Workers"], lanes, history)
    _draw_sizes(axes["World size"], history, steps)
    if "Loss" in axes:
        _draw_series(axes["Loss"], Curve(void.loop, void.time, void.loss), _VOID_COLOUR, history)
        _draw_series(axes["Loss"], Curve(steps.loop, steps.time, steps.loss), COLOURS["lead"], history)
        saves = [moment for moment, _ in history.checkpoints]
        saves = saves[:: len(saves) // _POINTS + 1]
        along_bottom = axes["Loss"].get_xaxis_transform()
        axes["Loss"].plot(saves, [0.03] * len(saves), "^", ms=4, color=COLOURS["muted"], transform=along_bottom)
        _choose_scale(axes["Loss"], steps.loss, np.nanmin(steps.loss))
    if "Learning rate" in axes:
        _draw_series(axes["Learning rate"], Curve(steps.loop, steps.time, steps.learning_rate), "#7c4dcc", history)
        axes["Learning rate"].set_ylim(0, 1.15 * np.nanmax(steps.learning_rate) or 1)
        axes["Learning rate"].yaxis.set_major_locator(MaxNLocator(3))

    for title, ax in axes.items():
        ax.set_title(title, pad=14 if title == "Workers" else 5)
        _draw_moments(ax, history, steps)
        if title != "Workers":
            _draw_value_axis(ax)
    _name_loops(grid[1], history, steps)
    _draw_time_axis(grid[-1], max(history.now, 0.1))
    return figure


def _metrics_figure(history: History, steps: StepSeries) -> Figure:
    columns = min(len(history.metrics), _METRIC_COLUMNS)
    rows = -(-len(history.metrics) // columns)
    figure = Figure(figsize=(11.5, 1.8 * rows), layout=ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.08))
    for place, (name, (counted, void)) in enumerate(history.metrics.items(), 1):
        ax = figure.add_subplot(rows, columns, place)
        ax.set_title(text.short(name), pad=5)
        _draw_series(ax, void, _VOID_COLOUR, history, _POINTS // columns)
        _draw_series(ax, counted, COLOURS["lead"], history, _POINTS // columns)
        if np.isfinite(counted.value).any():
            # An accuracy that begins near zero is no reason for a logarithmic axis.
            _choose_scale(ax, counted.value, np.nanquantile(counted.value, 0.25, method="lower"))
        elif not np.isfinite(void.value).any():
            ax.text(0.5, 0.5, "no finite value", ha="center", transform=ax.transAxes)
            ax.set_yticks([])
        _draw_moments(ax, history, steps)
        _draw_value_axis(ax)
        _draw_time_axis(ax, max(history.now, 0.1), _TIME_TICKS if columns == 1 else _TIME_TICKS // 2)
    return figure


def pack(spans: list[WorkerSpan]) -> list[list[WorkerSpan]]:
    """The workers of each lane, with the lanes of a node side by side."""
    lanes: list[list[WorkerSpan]] = []
    for _, of_node in groupby(sorted(spans, key=lambda span: _natural(span.node)), key=lambda span: span.node):
        first = len(lanes)
        for span in of_node:
            free = (lane for lane in lanes[first:] if lane[-1].intervals[-1].end <= span.intervals[0].start)
            if len(spans) > _OWN_LANES and (lane := next(free, None)):
                lane.append(span)
            else:
                lanes.append([span])
    return lanes


def _natural(name: str) -> tuple[str, str]:
    """Sorts node2 before node10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), name), name


def _draw_lanes(ax: Axes, lanes: list[list[WorkerSpan]], history: History) -> None:
    placed = [(y, span) for y, lane in enumerate(lanes) for span in lane]
    crowded = len(lanes) > _OWN_LANES
    half = 0.5 if len(lanes) > 2 * _OWN_LANES else 0.33  # Thin gaps would shimmer.
    for state in ("pending", "active", "leaving", "lead"):
        bars = [
            [(interval.start, y - half), (interval.end, y - half), (interval.end, y + half), (interval.start, y + half)]
            for y, span in placed
            for interval in span.intervals
            if interval.state == state
        ]
        ax.add_collection(PolyCollection(bars, facecolors=COLOURS[state], linewidths=0))
    if crowded:
        borders = [y - 0.5 for y in range(1, len(lanes)) if lanes[y][0].node != lanes[y - 1][0].node]
        ax.hlines(borders, 0, history.now, colors="white", linewidth=1.2)
    for moment, marker, colour in (("joined", "o", "join"), ("left", "s", "muted"), ("lost", "X", "fault")):
        marks = [(at, y) for y, span in placed if (at := getattr(span, moment)) is not None]
        size = (5 if crowded or len(marks) > _NUMBERED_INCIDENTS else 7) * (1.3 if moment == "lost" else 0.9)
        style = {"ms": size, "mfc": COLOURS[colour], "mec": "white", "mew": 0.6, "clip_on": False}
        if marks:
            ax.plot(*zip(*marks, strict=True), marker, **style)  # type: ignore[arg-type]
    free_from = 0.0
    for number, incident in enumerate(history.incidents, 1):
        if len(history.incidents) <= _NUMBERED_INCIDENTS and incident.time >= free_from:
            free_from = incident.time + history.now / 50  # The width of a number.
            ax.annotate(
                str(number),
                (incident.time, 1),
                (0, 2),
                xycoords=ax.get_xaxis_transform(),
                textcoords="offset points",
                ha="center",
                color=COLOURS["fault"],
                weight="bold",
                url=f"#incident-{number}",
            )
    labels = _lane_labels(lanes)
    ax.set_yticks(list(labels), list(labels.values()))
    ax.set_ylim(max(len(lanes), 1) - 0.4, -0.6)


def _lane_labels(lanes: list[list[WorkerSpan]]) -> dict[int, str]:
    nodes: dict[str, int] = {}
    for y, lane in enumerate(lanes):
        nodes.setdefault(lane[0].node, y)

    def short(node: str) -> str:
        return text.short(node, 20)

    if len(nodes) == 1 or sum(map(len, lanes)) <= _OWN_LANES:
        labels = {
            y: (f"{short(lane[0].node)} · " if len(nodes) > 1 else "") + f"worker {lane[0].id}" + "…" * (len(lane) > 1)
            for y, lane in enumerate(lanes)
        }
    else:
        labels = {y: short(node) for node, y in nodes.items()}
    spaced: dict[int, str] = {}
    for y, label in labels.items():
        if not spaced or y - next(reversed(spaced)) >= len(lanes) / _OWN_LANES:
            spaced[y] = label
    return spaced


def _draw_sizes(ax: Axes, history: History, steps: StepSeries) -> None:
    times, sizes = zip((0.0, 0), *history.sizes, strict=True)
    times, sizes = (*times, history.now), (*sizes, sizes[-1])
    ax.fill_between(times, sizes, step="post", color=COLOURS["join"], alpha=0.1, linewidth=0)
    ax.step(times, sizes, where="post", color=COLOURS["join"], linewidth=1.2)
    # In a large world, one worker would not show on an axis that began at zero.
    most = max(*sizes, 1)
    least = max(int(steps.world_size.min()) - 2, 0) if most > _OWN_LANES and len(steps.time) else 0
    ax.set_ylim(least, most + 0.15 * (most - least))
    ax.yaxis.set_major_locator(MaxNLocator(3, integer=True))


def _draw_series(ax: Axes, curve: Curve, colour: str, history: History, points: int = _POINTS) -> None:
    times, values = curve.time, np.clip(curve.value, -_LARGEST, _LARGEST)
    if len(times) <= points:
        marker = "." if np.isfinite(values).sum() < 30 else ""
        breaks = [*np.searchsorted(times, history.relaunches), *np.flatnonzero(np.diff(curve.loop)) + 1]
        ax.plot(np.insert(times, breaks, np.nan), np.insert(values, breaks, np.nan), c=colour, lw=1.1, marker=marker)
        return
    middles, low, mean, high = downsample(times, values, history.now, points)
    ax.fill_between(middles, low, high, color=colour, alpha=0.18, linewidth=0)
    ax.plot(middles, mean, color=colour, linewidth=1.1, marker="." if np.isfinite(mean).sum() < 30 else "")


def _choose_scale(ax: Axes, values: Floats, small: float) -> None:
    """Make the axis logarithmic if `small` could not be told from zero on a linear one."""
    if np.nanmin(values) > 0 and np.nanmax(values) / 100 > small:
        ax.set_yscale("log")
        ax.minorticks_off()


def _draw_value_axis(ax: Axes) -> None:
    ax.grid(axis="y")
    ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def downsample(
    times: Floats, values: Floats, end: float, points: int = _POINTS
) -> tuple[Floats, Floats, Floats, Floats]:
    """The middle, minimum, mean and maximum of each slice of time. One spike in a million steps still shows."""
    known = np.isfinite(values)
    times, values = times[known], values[known]
    # A slice must be long enough to hold a few steps, or the line would break between them.
    slices = int(np.clip(end / max(3 * float(np.median(np.diff(times))), 1e-9), 1, points)) if len(times) > 1 else 1
    width = max(end, 1e-9) / slices
    index = np.clip(times / width, 0, slices - 1).astype(int)
    low, high = np.full(slices, np.nan), np.full(slices, np.nan)
    np.fmin.at(low, index, values)
    np.fmax.at(high, index, values)
    with np.errstate(invalid="ignore"):
        mean = np.bincount(index, values, slices) / np.bincount(index, minlength=slices)
    return (np.arange(slices) + 0.5) * width, low, mean, high


def _draw_moments(ax: Axes, history: History, steps: StepSeries) -> None:
    full_height = ax.get_xaxis_transform()
    if len(history.incidents) <= _NUMBERED_INCIDENTS:
        faults = [incident.time for incident in history.incidents]
        ax.vlines(faults, 0, 1, colors=COLOURS["fault"], linewidth=0.7, alpha=0.35, transform=full_height)
    ax.vlines(history.relaunches, 0, 1, colors="#202939", linewidth=0.9, linestyles="dashed", transform=full_height)
    if 1 < len(starts := _loop_starts(steps)) <= _MARKED_LOOPS:
        later = list(starts.values())[1:]
        ax.vlines(later, 0, 1, colors=COLOURS["muted"], linewidth=0.9, linestyles="dotted", transform=full_height)


def _loop_starts(steps: StepSeries) -> dict[int, float]:
    firsts = np.flatnonzero(np.diff(steps.loop, prepend=0))
    return {int(steps.loop[row]): steps.time[row] - steps.seconds[row] for row in firsts}


def _name_loops(ax: Axes, history: History, steps: StepSeries) -> None:
    starts, free_from = _loop_starts(steps), history.now / 12  # The title is in the way before that.
    for loop, start in starts.items():
        if loop > 1 and len(starts) <= _MARKED_LOOPS and start >= free_from:
            free_from = start + history.now / 20  # The width of a name.
            above = {"xycoords": ax.get_xaxis_transform(), "textcoords": "offset points", "ha": "center"}
            ax.annotate(f"loop {loop}", (start, 1), (0, 4), **above)  # type: ignore[arg-type]


def _draw_time_axis(ax: Axes, end: float, ticks: int = _TIME_TICKS) -> None:
    spacing = next((tick for tick in _TICKS_S if end / tick <= ticks), 86400 * np.ceil(end / 86400 / ticks))
    unit_s, unit = next(
        pair for pair in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s")) if pair[0] <= max(spacing, 1)
    )
    ax.set_xlim(0, end)
    ax.xaxis.set_major_locator(MultipleLocator(spacing))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value / unit_s:g} {unit}"))
