"""Work C on a limited link: what a GPU cluster would see. Every figure here is emulated.

A sleep goes on while its process is stopped, so here the systems take turns by whole launches.
"""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import attrgetter

from bench import systems
from bench.faults import Join, watch_a_join
from bench.job import Job, NoResult
from bench.linux import is_isolated, limited_link
from bench.rows import Row, Target
from bench.settings import Settings
from bench.trace import gaps
from bench.turns import Series, in_turn

_RATE = 2e9 / 8
"""Bytes a second."""
_C = Settings("C", workers=2, gpus=0, sched_batch=True)
_BUCKETS_MB = (1, 2, 4, 8, 25)
_BYTES_PER_PARAMETER = 12
"""With AdamW."""
_LONG_STEP_S = 0.96


def link(runs: int = 2) -> Iterator[Row]:
    """Emulated: a step of 8M parameters on 2 workers that share 2 Gbit/s. A run is a launch of each system."""
    trials = {
        f"DDP, {size} MB buckets": partial(_step_s, systems.ddp_forkserver, replace(_C, bucket_mb=size), 3)
        for size in _BUCKETS_MB
    }
    trials["reknit"] = partial(_step_s, systems.reknit_forkserver, _C, 6)
    trials["reknit exact"] = partial(_step_s, systems.reknit_forkserver, replace(_C, exact=True), 6)
    *peers, own, exact = in_turn(trials, runs).values()
    yield from (Row("emulated step", peer, "s") for peer in peers)
    best = min(peers, key=lambda peer: statistics.median(peer.values or [float("inf")]))
    yield Row("emulated step", own, "s", best, Target(1.02))
    yield Row("emulated step", exact, "s", best, Target(1.08))


def slow_worker(runs: int = 1) -> Iterator[Row]:
    """Emulated: a step of 16 micro-batches when one of 4 workers is 4 times slower. A run is a launch of each kind."""
    healthy = replace(_C, work="C-small", workers=4)
    slow = replace(healthy, slowness=4)
    trials = {
        "reknit, all healthy": partial(_step_s, systems.reknit_forkserver, healthy, 3),
        "DDP": partial(_step_s, systems.ddp_forkserver, slow, 1),
        "reknit": partial(_step_s, systems.reknit_forkserver, slow, 12),
        "reknit exact": partial(_step_s, systems.reknit_forkserver, replace(slow, exact=True), 12),
    }
    peer, *others = in_turn(trials, runs).values()
    yield Row("emulated step", peer, "s")
    for each in others:
        yield Row("emulated step, one slow", each, "s", peer, None if each.name == "DDP" else Target(1.35))


def joins(runs: int = 3) -> Iterator[Row]:
    """Emulated: the others' stall as a worker joins, and the bytes that it is sent. A run is a join."""
    # With a hot spare, a step computes for as long without the joiner as with it.
    small = _joins(replace(_C, micro_batches=1, work="C-long"), runs)
    yield Row("emulated step, 8M", step := small.map(attrgetter("step_s")), "s")
    yield Row("emulated stall on a join, 8M", small.map(attrgetter("stall_s")), "s", step, Target(0.15))

    large = _joins(replace(_C, micro_batches=1, work="C-large"), runs)
    allowed = Series("bytes / rate - compute", [_BYTES_PER_PARAMETER * 24 * 2048**2 / _RATE - _LONG_STEP_S])
    yield Row("emulated stall on a join, 101M", large.map(attrgetter("stall_s")), "s", allowed, Target(1.1))

    lora = _joins(replace(_C, micro_batches=1, work="C-LoRA"), runs)
    differing = Series("what differs", [_BYTES_PER_PARAMETER * 24 * 16 * 2048 / 1e6])
    yield Row("sent to a joiner of a LoRA job", lora.map(attrgetter("sent_mb")), "MB", differing, Target(1.1))
    yield Row("emulated stall on a join, LoRA", lora.map(attrgetter("stall_s")), "s")


def _link() -> contextlib.AbstractContextManager[None]:
    if not is_isolated():
        raise NoResult("`unshare -n` could not make a private network, whose link could be limited")
    return limited_link(_RATE)


def _step_s(system: Callable[[Settings], Job], settings: Settings, warm_up: int, _: int) -> Iterator[float]:
    with _link(), system(settings) as job:
        yield from gaps(job.full_steps(warm_up + 9, since=0)[warm_up:])


def _joins(settings: Settings, count: int) -> Series[Join]:
    return in_turn({"reknit": lambda _: _replace_the_spare(settings, count)}, 1)["reknit"]


def _replace_the_spare(settings: Settings, count: int) -> Iterator[Join]:
    with _link(), systems.reknit(settings) as job:
        job.full_steps(6, since=0)
        for _ in range(count):
            yield watch_a_join(job)
