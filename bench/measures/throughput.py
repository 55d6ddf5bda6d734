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
from bench.trace import gaps, timeline
from bench.turns import Series, in_turn

_PERIOD_S = 20.0 if GPUS else 5.0
_KILLS = 2
_CALM_S, _CALM_STEPS = 2.0, 5


def throughput(runs: int = 6) -> Iterator[Row]:
    """Samples/s with a kill every 5 s (20 s on GPUs), over the rate just before and after. A run is two kills."""
    trials = {
        "torchft": partial(_rates, systems.torchft, Settings(timeout_s=TIMEOUT_S), runs, _PERIOD_S),
        "reknit forkserver": partial(_rates, systems.reknit_forkserver, Settings(), runs, _PERIOD_S),
    }
    for name, series in in_turn(trials, 1).items():
        calm = series.map(itemgetter(0))
        target = None if name == "torchft" else Target(0.95, at_least=True)
        yield Row("samples undisturbed", calm, "/s")
        peer = Series("undisturbed", calm.values)
        yield Row(f"samples with a kill every {_PERIOD_S:g} s", series.map(itemgetter(1)), "/s", peer, target, True)


def _rates(
    system: Callable[[Settings], Job], settings: Settings, runs: int, period_s: float, _: int
) -> Iterator[tuple[float, float]]:
    """Samples a second without kills, and with one in each period."""
    with system(settings) as job:
        before = _calm_rate(job)
        for _ in range(runs):
            disturbed, after = _disturbed_rate(job, period_s), _calm_rate(job)
            yield (before + after) / 2, disturbed
            before = after


def _calm_rate(job: Job) -> float:
    began = job.full_steps(_CALM_STEPS, since=time.monotonic())[-1].time
    time.sleep(_CALM_S)
    job.full_steps(_CALM_STEPS, since=began)
    return _rate_since(job, began)


def _disturbed_rate(job: Job, period_s: float) -> float:
    last = timeline(job.trace.since(0))[-2:]
    time.sleep(random.uniform(0, *gaps(last)))  # Or every first kill would come at the start of a step.
    began = time.monotonic()
    for count in range(1, _KILLS + 1):
        victim = random.choice(
            job.wait_for("a worker to spare", partial(_members_if_several, job, time.monotonic() - period_s / 5))
        )
        job.signal(victim, signal.SIGKILL)
        job.replace(victim)
        time.sleep(max(0, began + count * period_s - time.monotonic()))
    return _rate_since(job, began)


def _members_if_several(job: Job, since: float) -> list[int] | None:
    """The last holder of the state is never killed."""
    if len(timeline(job.trace.since(since))) < 2:
        return None
    return members if len(members := job.members()) > 1 else None


def _rate_since(job: Job, began: float) -> float:
    """From the last commit before that moment to the newest, so that no step counts in part."""
    steps = timeline(job.trace.since(0))
    start = max(commit.time for commit in steps if commit.time <= began)
    return sum(commit.samples for commit in steps if commit.time > start) / (steps[-1].time - start)
