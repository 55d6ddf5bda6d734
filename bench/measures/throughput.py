"""How much training three workers get done on the 1M-parameter MLP while they are being killed."""

import random
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter

from bench import systems
from bench.job import Job
from bench.measures.recovery import TIMEOUT_S
from bench.rows import Row, Target
from bench.settings import GPUS, Settings
from bench.trace import timeline
from bench.turns import Series, in_turn

_PERIOD_S = 20.0 if GPUS else 5.0
_KILLS = 2
_CALM_S = 2.0


def throughput(runs: int = 6) -> Iterator[Row]:
    """Samples/s with a kill every 5 s (20 s on GPUs), over the rate just before and after. A run is two kills."""
    trials = {
        "torchft": partial(_rates, systems.torchft, Settings(timeout_s=TIMEOUT_S), runs),
        "reknit forkserver": partial(_rates, systems.reknit_forkserver, Settings(), runs),
    }
    for name, series in in_turn(trials, 1).items():
        calm = series.map(itemgetter(0))
        target = None if name == "torchft" else Target(0.95, at_least=True)
        yield Row("samples undisturbed", calm, "/s")
        peer = Series("undisturbed", calm.values)
        yield Row(f"samples with a kill every {_PERIOD_S:g} s", series.map(itemgetter(1)), "/s", peer, target, True)


def _rates(system: Callable[[Settings], Job], settings: Settings, runs: int, _: int) -> Iterator[tuple[float, float]]:
    with system(settings) as job:
        before = _calm_rate(job)
        for _ in range(runs):
            disturbed, after = _disturbed_rate(job), _calm_rate(job)
            yield (before + after) / 2, disturbed
            before = after


def _calm_rate(job: Job) -> float:
    job.full_steps(10, since=time.monotonic())
    began = time.monotonic()
    time.sleep(_CALM_S)
    return _rate_since(job, began)


def _disturbed_rate(job: Job) -> float:
    began = time.monotonic()
    for count in range(1, _KILLS + 1):
        victim = random.choice(
            job.wait_for("a worker to spare", partial(_members_if_several, job, time.monotonic() - 1))
        )
        job.signal(victim, signal.SIGKILL)
        job.replace(victim)
        time.sleep(max(0, began + count * _PERIOD_S - time.monotonic()))
    return _rate_since(job, began)


def _members_if_several(job: Job, since: float) -> list[int] | None:
    """The last holder of the state is never killed."""
    if len(timeline(job.trace.since(since))) < 2:
        return None
    return members if len(members := job.members()) > 1 else None


def _rate_since(job: Job, began: float) -> float:
    ended = time.monotonic()
    steps = timeline(job.trace.since(0))
    return sum(commit.samples for commit in steps if began < commit.time <= ended) / (ended - began)
