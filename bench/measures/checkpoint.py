"""How long a checkpoint holds up two workers on a 10M-parameter MLP."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from bench import systems
from bench.job import Job
from bench.rows import Row, Target
from bench.settings import Settings
from bench.turns import in_turn

_EVERY = 15
"""Steps enough for one checkpoint to be written before the next is due."""
_SETTINGS = Settings("10M", workers=2, gpus=0, checkpoint_every=_EVERY)


def checkpoint(runs: int = 6) -> Iterator[Row]:
    """The pause for a checkpoint on the CPU, against one in-memory copy of the state. A run is a checkpoint."""
    trials = {
        "one copy": partial(_stalls_ms, systems.copying, replace(_SETTINGS, workers=1), runs),
        "reknit": partial(_stalls_ms, systems.reknit, _SETTINGS, runs),
    }
    copy, own = in_turn(trials, 1).values()
    yield Row("checkpoint stall", copy, "ms")
    yield Row("checkpoint stall", own, "ms", copy, Target(1.0))


def _stalls_ms(system: Callable[[Settings], Job], settings: Settings, count: int, _: int) -> Iterator[float]:
    with system(settings) as job:
        for done in range(1, count + 1):
            job.full_steps(done * _EVERY + 2, since=0)
        commits = sorted(job.trace.since(0))
    pauses: dict[int, float] = defaultdict(float)  # After each step, the longest that any worker paused.
    for earlier, later in itertools.pairwise(commits):
        if earlier.pid == later.pid:
            pauses[earlier.step] = max(pauses[earlier.step], later.began - earlier.time)
    usual = statistics.median(pauses.values())
    return (1000 * (pauses[done * _EVERY] - usual) for done in range(1, count + 1))
