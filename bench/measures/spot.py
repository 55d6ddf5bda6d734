"""Useful samples for each GPU-hour, on machines that come and go as EC2's spot machines did. It is emulated.

`SPOT_TRACE` names the trace that Bamboo published, with rows of `milliseconds,add or remove,node`. So that two cores
can replay it, only every fourth machine counts, and a minute takes a second. Each machine has one worker, and is lost
with no notice. The first has the store, and is never lost.
"""

import csv
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench import systems
from bench.job import Job
from bench.rows import Row, Target
from bench.settings import Settings
from bench.trace import Commit, timeline
from bench.turns import Series, in_turn

_SPEED_UP, _EVERY = 60, 4
_SAMPLES_PER_S = 16 / (0.5 * 1.03)
"""What one device of work C-even computes if it never waits."""
_SETTINGS = Settings("C-even", workers=8, micro_batches=8, gpus=0, sched_batch=True, timeout_s=1.0)
_TIMEOUTS_S = (0.5, 1.0)


class _Change(NamedTuple):
    at_s: float
    is_added: bool
    node: int


def spot(runs: int = 120) -> Iterator[Row]:
    """Emulated: useful samples for each GPU-hour over the spot trace in SPOT_TRACE. A run is a minute of the trace."""
    limit = Series("the limit", [3600 * _SAMPLES_PER_S])
    if not (path := os.environ.get("SPOT_TRACE")):
        yield Row("useful samples", Series("the trace", problem="SPOT_TRACE is not set"), "/h")
        return
    replay = partial(_replay, _read(Path(path), runs), runs)
    trials = {
        "reknit, timeout 0.5 s": partial(replay, systems.reknit_nodes, replace(_SETTINGS, rebatch=True, timeout_s=0.5)),
        # This state is saved in a few milliseconds, so no longer interval could be better.
        "torchrun, saving every step": partial(replay, systems.torchrun_nodes, replace(_SETTINGS, checkpoint_every=1)),
    }
    for timeout_s in _TIMEOUTS_S:
        settings = replace(_SETTINGS, timeout_s=timeout_s)
        trials[f"torchft, timeout {timeout_s:g} s"] = partial(replay, partial(systems.torchft, replicas=1), settings)
    for name, series in in_turn(trials, 1).items():
        yield Row("useful samples", series, "/h", limit, Target(0.92, at_least=True) if "reknit" in name else None)


def _read(path: Path, length_s: float) -> list[_Change]:
    with path.open(newline="") as file:
        rows = [
            _Change(int(at) / 1000 / _SPEED_UP, kind == "add", int(node[4:])) for at, kind, node in csv.reader(file)
        ]
    return [each for each in rows if each.node % _EVERY == 1 and each.node != 1 and each.at_s < length_s]


def _replay(
    changes: list[_Change], length_s: float, system: Callable[[Settings], Job], settings: Settings, _: int
) -> Iterator[float]:
    """The clock starts once the first machines train. A later machine is paid for from the moment that it is added."""
    with system(settings) as job:
        job.wait_for("the first step", lambda: job.trace.since(0))
        pids = {each.node: job.add() for each in changes if not each.at_s}
        job.wait_for("the first machines", lambda: any(each.world_size > len(pids) for each in job.trace.since(0)))
        began = time.monotonic()
        paid_s = length_s * (1 + len(pids))
        for change in (each for each in changes if each.at_s):
            time.sleep(max(began + change.at_s - time.monotonic(), 0))
            if change.is_added:
                pids[change.node] = job.add()
            else:
                job.kill_with_children(pids.pop(change.node))
            paid_s += (length_s - change.at_s) * (1 if change.is_added else -1)
        time.sleep(max(began + length_s - time.monotonic(), 0))
        yield 3600 * _useful_samples(job.trace.since(began)) / paid_s


def _useful_samples(commits: list[Commit]) -> int:
    """A step that is trained again counts once."""
    return sum({commit.step: commit.samples for commit in timeline(commits)}.values())
