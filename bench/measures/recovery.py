"""What a fault costs three workers on the 1M-parameter MLP. Each launch takes many faults."""

import itertools
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter
from typing import Literal, NamedTuple

from bench import systems
from bench.faults import Cost, inject, join_stall_s, watch_a_join
from bench.job import Job
from bench.rows import Row, Target
from bench.settings import GPUS, Settings
from bench.trace import timeline
from bench.turns import Series, in_turn
from reknit.observe.status import read_status

TIMEOUT_S = 5.0 if GPUS else 0.5
"""torchft notices even a death only by its timeout, so it gets this one for every fault. GPUs are slow to start."""

_PATIENT = Settings()
_IMPATIENT = Settings(timeout_s=TIMEOUT_S)
_RESTARTING = Settings(checkpoint_every=50)
_LAUNCHES = 2
_FORKSERVER, _DDP_FORKSERVER = "reknit forkserver", "reknit forkserver, DDP script"

_next_step = attrgetter("next_step_s")


def kill(runs: int = 20) -> Iterator[Row]:
    """From SIGKILL to the next committed step. A run is a kill; torchrun takes a fifth as many."""
    results, restarts = _kills(runs), _restarts(max(1, runs // 5))["torchrun"]
    torchft, torchrun = results["torchft"].map(_next_step), restarts.map(_next_step)
    yield Row("kill to next step", torchrun, "s")
    yield Row("redone after a kill", restarts.map(attrgetter("redone_steps")), "steps")
    yield Row("kill to next step", torchft, "s")
    for name in ("reknit", _FORKSERVER):
        own = results[name].map(_next_step)
        yield Row("kill to next step", own, "s", torchft, Target(0.2))
        yield Row("kill to next step", own, "s", torchrun, Target(0.05))
        worst = replace(own, values=sorted(own.values)[-1:])
        yield Row(f"kill to next step, worst of {len(own.values)}", worst, "s", torchft, Target(0.5))
        yield Row("redone after a kill", results[name].map(attrgetter("redone_steps")), "steps")


def abort(runs: int = 12) -> Iterator[Row]:
    """From a kill until the lead has dropped its group, at 100M parameters. A run is a kill."""

    def aborts_ms(_: int) -> Iterator[float]:
        with systems.reknit_forkserver(Settings("100M")) as job:
            list(inject(job, signal.SIGKILL, runs))
            for earlier, later in itertools.pairwise(job.events("worker_lost", "recovered")):
                if "phases" in later and "phases" not in earlier:
                    yield 1000 * later["phases"]["abort"]

    yield Row("abort", in_turn({"reknit": aborts_ms}, 1)["reknit"], "ms", target=Target(100, absolute=True))


def freeze(runs: int = 10) -> Iterator[Row]:
    """From SIGSTOP to the next committed step, at a timeout of 0.5 s (5 s on GPUs). A run is a freeze."""
    trials = {
        "torchrun": trial(systems.torchrun, replace(_RESTARTING, timeout_s=TIMEOUT_S), signal.SIGSTOP, -(-runs // 5)),
        "torchft": trial(systems.torchft, _IMPATIENT, signal.SIGSTOP, runs),
        _FORKSERVER: trial(systems.reknit_forkserver, _IMPATIENT, signal.SIGSTOP, runs),
    }
    torchrun, torchft, own = (series.map(_next_step) for series in in_turn(trials, 1).values())
    yield Row("freeze to next step", torchrun, "s", note="a restart gives a worker 30 s to exit, whatever the flags")
    yield Row("freeze to next step", torchft, "s")
    yield Row("freeze to next step", own, "s", torchft, Target(TIMEOUT_S + 0.1, absolute=True))


def join(runs: int = 20) -> Iterator[Row]:
    """The survivors' stall as a worker joins. A run is the replacement after a kill; torchrun grows once."""
    torchft, own = (_kills(runs)[name].map(attrgetter("join_stall_s")) for name in ("torchft", "reknit"))
    yield Row("stall on a join", in_turn({"torchrun": _grow_torchrun}, 1)["torchrun"].map(lambda stall: stall), "s")
    yield Row("stall on a join", torchft, "s")
    yield Row("stall on a join", own, "s", torchft, Target(1.0))


def compile_stall(runs: int = 3) -> Iterator[Row]:
    """The survivor's stall as a worker joins that must `torch.compile` workload B. A run is a join."""

    late, early = in_turn(
        {
            "reknit": partial(_compiling, "in the loop", runs),
            "reknit, warmed up": partial(_compiling, "before the loop", runs),
        },
        1,
    ).values()
    stall = late.map(attrgetter("stall_s"))
    yield Row("compile from a warm cache", warm := late.map(attrgetter("warm_s")), "s")
    yield Row("stall on a join", stall, "s", replace(warm, name="that compile"), Target(1.0))
    yield Row("counted by status", late.map(attrgetter("counted_s")), "s", replace(stall, name="the stall"))
    yield Row("stall on a join", early.map(attrgetter("stall_s")), "s")


def full_size(runs: int = 20) -> Iterator[Row]:
    """From SIGKILL to the first step at full size. A run is a kill; torchft's replacement is started at once."""
    results = {name: series.map(attrgetter("full_size_s")) for name, series in _kills(runs).items()}
    yield Row("kill to full size", results["torchft"], "s")
    yield Row("kill to full size", results["reknit"], "s", results["torchft"])
    yield Row("kill to full size", results[_FORKSERVER], "s", results["torchft"], Target(0.15))


def restart(runs: int = 4) -> Iterator[Row]:
    """From SIGKILL to the next step of an unmodified DDP script, which saves every 50 steps. A run is a kill."""
    torchrun, own = (series.map(_next_step) for series in _restarts(runs).values())
    yield Row("restart", torchrun, "s")
    yield Row("restart", own, "s", torchrun, Target(0.1))


@cache
def _kills(count: int) -> dict[str, Series[Cost]]:
    """Kept, since three measures read the same faults."""
    launches = min(_LAUNCHES, count)
    trials = {
        "torchft": trial(systems.torchft, _IMPATIENT, signal.SIGKILL, count, launches),
        "reknit": trial(systems.reknit, _PATIENT, signal.SIGKILL, count, launches),
        _FORKSERVER: trial(systems.reknit_forkserver, _PATIENT, signal.SIGKILL, count, launches),
    }
    return in_turn(trials, launches)


@cache
def _restarts(count: int) -> dict[str, Series[Cost]]:
    trials = {
        "torchrun": trial(systems.torchrun, _RESTARTING, signal.SIGKILL, count),
        _DDP_FORKSERVER: trial(systems.ddp_forkserver, _RESTARTING, signal.SIGKILL, count),
    }
    return in_turn(trials, 1)


def trial(
    system: Callable[[Settings], Job], settings: Settings, number: signal.Signals, count: int, launches: int = 1
) -> Callable[[int], Iterator[Cost]]:
    def run(launch: int) -> Iterator[Cost]:
        with system(settings) as job:
            yield from inject(job, number, len(range(launch, count, launches)))

    return run


def _grow_torchrun(_: int) -> Iterator[float | None]:
    with systems.torchrun_growing(_RESTARTING) as job:
        full = job.full_steps(10, since=0)
        yield join_stall_s(timeline(job.trace.since(0)), full)


class _Compiled(NamedTuple):
    stall_s: float
    counted_s: float
    warm_s: float
    """For the same model in a process of its own, while the job is stopped."""


def _compiling(when: Literal["in the loop", "before the loop"], count: int, _: int) -> Iterator[_Compiled]:
    with systems.reknit(Settings("B", workers=2, micro_batches=2, compile=when)) as job:
        job.full_steps(3, since=0)
        for _ in range(count):
            counted_s = read_status(job.folder / "run")[0].seconds_lost
            stall_s = watch_a_join(job).stall_s
            counted_s = read_status(job.folder / "run")[0].seconds_lost - counted_s
            job.pause()
            job.start(sys.executable, "-m", "bench.workers.time_compile")
            job.children[-1].wait()
            job.resume()
            job.full_steps(3, since=time.monotonic())
            yield _Compiled(stall_s, counted_s, float((job.folder / "compile").read_text()))
