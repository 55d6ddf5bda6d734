"""The time of an undisturbed step on two workers."""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from bench import systems
from bench.job import Job, NoResult
from bench.rows import Row, Target, paired_ratio
from bench.settings import Settings
from bench.turns import Series, median_ms, time_steps

_DDP, _DDP_BATCH = "DDP", "DDP under SCHED_BATCH"


def step_a(runs: int = 4) -> Iterator[Row]:
    """Step time of the 1M-parameter MLP, against DDP and torchft. A run is a launch, with 8 turns for each system."""
    settings = Settings("A", workers=2)
    launches = {"torchft": lambda: systems.torchft(settings), "reknit": lambda: systems.reknit(settings)}
    return _compare(settings, launches, {"reknit": Target(1.05)}, runs, turns=8)


def step_b(runs: int = 2) -> Iterator[Row]:
    """Step time of the 10M-parameter transformer, against DDP. A run is a launch, with 6 turns for each system."""
    settings = Settings("B", workers=2)
    launches = {
        "reknit": lambda: systems.reknit(settings),
        "reknit exact": lambda: systems.reknit(replace(settings, exact=True)),
    }
    return _compare(settings, launches, {"reknit": Target(1.0), "reknit exact": Target(1.1)}, runs, turns=6)


def step_lstm(runs: int = 1) -> Iterator[Row]:
    """Step time of an LSTM with dropout, against DDP. A run is a launch, with 4 turns for each system."""
    settings = Settings("LSTM", workers=2)
    return _compare(settings, {"reknit": lambda: systems.reknit(settings)}, {}, runs, turns=4)


def tracked_dict(runs: int = 2) -> Iterator[Row]:
    """What an unchanged tracked dict of 10,000 keys adds to a step. A run is a launch, with 6 turns for each kind."""
    settings = Settings("empty", workers=2, gpus=0)
    launches = {
        "reknit, no dict": lambda: systems.reknit_forkserver(settings),
        "reknit": lambda: systems.reknit_forkserver(replace(settings, tracked_keys=10_000)),
    }
    plain, own = (series.map(median_ms) for series in time_launches(launches, runs, turns=6).values())
    added = [value - peer for value, peer in zip(own.values, plain.values, strict=False)]
    yield Row("step of an empty model", plain, "ms")
    yield Row("added by the dict", replace(own, values=added), "ms", target=Target(2, absolute=True))


def _compare(
    settings: Settings, others: Mapping[str, Callable[[], Job]], targets: Mapping[str, Target], runs: int, turns: int
) -> Iterator[Row]:
    launches = {
        _DDP: lambda: systems.torchrun(settings),
        _DDP_BATCH: lambda: systems.torchrun(replace(settings, sched_batch=True)),
        **others,
    }
    timed = time_launches(launches, runs, turns)
    what = f"step {settings.work}" + (" on GPU" if settings.gpus else "")
    yield Row(what, timed[_DDP].map(median_ms), "ms")
    for name in (_DDP_BATCH, *others):
        for peer in (_DDP, _DDP_BATCH) if name in targets else (_DDP,):
            target = targets.get(name) if peer == _DDP_BATCH else None
            note = precision(timed[name], timed[peer], turns)
            yield Row(what, timed[name].map(median_ms), "ms", timed[peer].map(median_ms), target, True, note)


def time_launches(
    launches: Mapping[str, Callable[[], Job]], runs: int, turns: int
) -> dict[str, Series[Sequence[float]]]:
    timed: dict[str, Series[Sequence[float]]] = {name: Series(name) for name in launches}
    names = list(launches)
    for _ in range(runs):
        with contextlib.ExitStack() as stack:
            jobs = {}
            for name in (name for name in names if not timed[name].problem):
                try:
                    jobs[name] = stack.enter_context(launches[name]())
                except NoResult as error:
                    timed[name].give_up(error)
            for name, series in time_steps(jobs, turns).items():
                timed[name].values += series.values
                timed[name].problem = series.problem
        names = names[1:] + names[:1]
    return timed


def precision(own: Series[Sequence[float]], peer: Series[Sequence[float]], turns: int) -> str:
    """How far the ratio differs from launch to launch, and whether a median hides a cost that comes now and then."""
    if not (count := min(len(own.values), len(peer.values))):
        return ""
    medians = own.map(median_ms).values, peer.map(median_ms).values
    ratios = (paired_ratio(*(each[start : start + turns] for each in medians)) for start in range(0, count, turns))
    of_means = paired_ratio(own.map(statistics.fmean).values, peer.map(statistics.fmean).values)
    steps = sum(map(len, own.values))
    return f"{steps} steps; by launch {' '.join(f'{ratio:.3f}' for ratio in ratios)}; by means {of_means:.3f}"
