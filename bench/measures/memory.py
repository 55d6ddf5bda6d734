"""The peak resident memory of the largest of two workers.

The model has 100M parameters: with a small one, torch's own libraries would hide a copy of the state.
"""

import signal
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from operator import itemgetter

from bench import systems
from bench.job import Job
from bench.linux import peak_memory_mb
from bench.rows import Row, Target
from bench.settings import Settings
from bench.turns import in_turn

_SETTINGS = Settings("100M", workers=2, gpus=0)
_STEPS = 3
_ROWS = (
    ("reknit", "training", Target(1.1)),
    ("reknit", "sending state", Target(1.1)),
    ("reknit", "receiving state", None),
    ("reknit", "final checkpoint", None),
    ("reknit exact", "training", None),
    ("reknit saving", "background checkpoint", None),
)

Peaks = Iterator[tuple[str, float]]


def memory(runs: int = 1) -> Iterator[Row]:
    """A worker's peak memory against DDP's, at 100M parameters on the CPU. A run is a launch of each kind."""
    results = in_turn({"DDP": _ddp, "reknit": _reknit, "reknit exact": _exact, "reknit saving": _saving}, runs)
    ddp = results["DDP"].map(lambda peak: peak[1])
    yield Row("peak memory, training", ddp, "MB")
    for name, phase, target in _ROWS:
        series = results[name].map(lambda peak, phase=phase: peak[1] if peak[0] == phase else None)
        yield Row(f"peak memory, {phase}", series, "MB", ddp, target)


def sharded(runs: int = 1) -> Iterator[Row]:
    """The same on 4 workers, for a sharded optimizer that saves in the background. A run is a launch of each kind."""
    settings = replace(_SETTINGS, workers=4)
    trials = {
        "DDP": partial(_ddp, settings=settings),
        "reknit": partial(_saving, settings=replace(settings, shard="optimizer")),
    }
    ddp, own = (series.map(itemgetter(1)) for series in in_turn(trials, runs).values())
    yield Row("peak memory, training", ddp, "MB")
    yield Row("peak memory, sharded, background checkpoint", own, "MB", ddp, Target(1.0))


def _ddp(_: int, settings: Settings = _SETTINGS) -> Peaks:
    with systems.torchrun(settings) as job:
        yield "training", _peak_in_training(job)


def _exact(_: int) -> Peaks:
    with systems.reknit(replace(_SETTINGS, exact=True)) as job:
        yield "training", _peak_in_training(job)


def _saving(_: int, settings: Settings = _SETTINGS) -> Peaks:
    with systems.reknit(replace(settings, checkpoint_every=_STEPS)) as job:
        job.wait_for("a checkpoint", lambda: job.trace.since(0) and job.events("checkpoint"))
        job.wait_for("another", lambda: job.events("checkpoint")[1:])
        yield "background checkpoint", _peak_in_training(job)


def _reknit(_: int) -> Peaks:
    """A peak is that of the process's whole life so far, so each figure includes those before it."""
    with systems.reknit(_SETTINGS) as job:
        yield "training", _peak_in_training(job)
        sender, victim = job.members()
        killed = job.signal(victim, signal.SIGKILL)
        job.wait_for("a replacement", lambda: {commit.pid for commit in job.trace.since(killed)} - {sender, victim})
        job.full_steps(2, since=killed)
        (receiver,) = set(job.members()) - {sender, victim}
        yield "sending state", peak_memory_mb(sender)
        yield "receiving state", peak_memory_mb(receiver)

        job.signal(job.children[0].pid, signal.SIGTERM)
        peaks = []

        def is_saved() -> bool:
            peaks.append(peak_memory_mb(sender))  # The lead by now. It exits soon after it has saved.
            return bool(job.events("checkpoint"))

        job.wait_for("the final checkpoint", is_saved)
        yield "final checkpoint", max(peaks)


def _peak_in_training(job: Job) -> float:
    job.full_steps(_STEPS, since=0)
    return max(map(peak_memory_mb, job.members()))
