"""Sharded state at 101M parameters, beside DDP, `ZeroRedundancyOptimizer` and FSDP2.

Two such jobs do not fit in memory together, so here the systems take turns by whole launches.
"""

import random
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch

from bench import systems
from bench.job import Job
from bench.linux import peak_memory_mb
from bench.rows import Row, Target
from bench.settings import Settings
from bench.trace import gaps, timeline
from bench.turns import Series, in_turn
from bench.workers.work import WORK

_SIZES = (4, 8)
_WARM_UP_STEPS, _STEPS = 3, 3


class _System(NamedTuple):
    launch: Callable[[Settings], Job]
    shard: str | None
    formula: Callable[[int], float]
    """Bytes for each parameter on each of so many workers, with AdamW in float32."""
    peer: str | None = None
    bound: float | None = None
    """Of its step over the peer's."""


_SYSTEMS = {
    "DDP": _System(systems.torchrun, None, lambda workers: 16),
    "ZeRO": _System(systems.torchrun, "optimizer", lambda workers: 8 + 8 / workers),
    "reknit optimizer": _System(systems.reknit, "optimizer", lambda workers: 8 + 16 / workers, "ZeRO", 1.1),
    "FSDP2": _System(systems.torchrun, "model", lambda workers: 16 / workers),
    "reknit model": _System(systems.reknit, "model", lambda workers: 40 / workers, "FSDP2", 1.25),
}


class _Launch(NamedTuple):
    step_s: float
    held_mb: float
    peak_mb: float


def sharding(runs: int = 2) -> Iterator[Row]:
    """Memory and step time with sharded state, on 4 and 8 workers. A run is a launch of each system."""
    with torch.device("meta"):
        millions = sum(each.numel() for each in WORK["S"].model().parameters()) / 1e6
    for workers in _SIZES:
        settings = Settings("S", workers, counts_bytes=True, sched_batch=True)
        results = in_turn({name: partial(_train, each, settings) for name, each in _SYSTEMS.items()}, runs)
        for name, system in _SYSTEMS.items():
            formula, result = Series("the formula", [system.formula(workers) * millions]), results[name]
            target = Target(1.15) if system.peer else None
            yield Row(
                f"tensors between steps, {workers} workers", result.map(attrgetter("held_mb")), "MB", formula, target
            )
            yield Row(f"peak memory, {workers} workers", result.map(attrgetter("peak_mb")), "MB")
            peer = results[system.peer].map(attrgetter("step_s")) if system.peer else None
            target = Target(system.bound) if system.bound else None
            yield Row(f"step, {workers} workers", result.map(attrgetter("step_s")), "s", peer, target, paired=True)


def kill(runs: int = 2) -> Iterator[Row]:
    """The time that a SIGKILL loses with sharded state. FSDP2 saves in every step, and restarts. A run is a kill."""
    for workers in _SIZES:
        settings = Settings("S", workers, sched_batch=True)
        trials = {
            name: partial(_kill, _SYSTEMS[name], replace(settings, checkpoint_every=every), runs)
            for name, every in (("FSDP2", 1), ("reknit optimizer", None), ("reknit model", None))
        }
        stock, *own = in_turn(trials, 1).values()
        yield Row(f"lost to a kill, {workers} workers", stock, "s")
        for each in own:
            yield Row(f"lost to a kill, {workers} workers", each, "s", stock, Target(0.2))


def _train(system: _System, settings: Settings, _: int) -> Iterator[_Launch]:
    with system.launch(replace(settings, shard=system.shard)) as job:
        for count in range(1, _WARM_UP_STEPS + _STEPS + 1):  # Each wait has a deadline of its own.
            steps = job.full_steps(count, since=0)
        held = max(int(file.read_text()) for file in job.folder.glob("bytes-*"))
        step_s = statistics.median(gaps(steps[_WARM_UP_STEPS - 1 :]))
        yield _Launch(step_s, held / 1e6, max(map(peak_memory_mb, job.members())))


def _kill(system: _System, settings: Settings, count: int, _: int) -> Iterator[float]:
    with system.launch(replace(settings, shard=system.shard)) as job:
        since = 0.0
        for _ in range(count):
            for number in range(1, _WARM_UP_STEPS + 1):
                steps = job.full_steps(number, since)
            since = time.monotonic()
            yield lose_a_worker(job, gaps(steps)[-1])


def lose_a_worker(job: Job, step_s: float) -> float:
    """By how much the second step after a kill comes later than it would have."""
    time.sleep(random.uniform(0, step_s))
    moment = job.signal(random.choice(job.members()), signal.SIGKILL)
    last = timeline([each for each in job.trace.since(0) if each.time < moment])[-1]
    for ahead in (1, 2):  # The victim may have done its part in the first.
        later = job.wait_for("a new step", partial(_first_commit, job, last.step + ahead))
    return later - last.time - 2 * step_s


def _first_commit(job: Job, step: int) -> float | None:
    return next((each.time for each in job.trace.since(0) if each.step == step), None)
