"""How the step time and a recovery grow with the workers and with the model. Fork servers launch DDP here too."""

import itertools
import signal
import statistics
from collections.abc import Iterator
from dataclasses import replace

from bench import systems
from bench.faults import inject
from bench.job import Job
from bench.rows import Row, Target
from bench.settings import Settings
from bench.turns import in_turn, median_ms, time_steps
from reknit.core.events import PHASES


def workers(runs: int = 4) -> Iterator[Row]:
    """Step time and recovery on 2, 4, 8 and 16 CPU workers. A run is a turn of steps, and a kill."""
    for count in (2, 4, 8, 16):
        yield from _case(f"{count} workers", Settings("A", workers=count, gpus=0), runs)


def fixed_costs(runs: int = 4) -> Iterator[Row]:
    """Step time and recovery with one weight, on 2 to 32 CPU workers. A run is a turn of steps, and a kill."""
    for count in (2, 4, 8, 16, 32):
        yield from _case(f"{count} workers, empty model", Settings("empty", workers=count, gpus=0), runs)


def large(runs: int = 2) -> Iterator[Row]:
    """Step time and recovery at 100M parameters, on 3 workers. A run is a turn of steps, and a kill."""
    return _case("100M parameters", Settings("100M", workers=3), runs)


def _case(label: str, settings: Settings, runs: int) -> Iterator[Row]:
    with systems.reknit_forkserver(settings) as job:
        with systems.ddp_forkserver(replace(settings, sched_batch=not settings.gpus)) as peer:
            ddp, own = (series.map(median_ms) for series in time_steps({"DDP": peer, "reknit": job}, runs).values())
        yield Row(f"{label}, step", ddp, "ms")
        yield Row(f"{label}, step", own, "ms", ddp, Target(2) if settings.workers == 32 else None, paired=True)
        job.resume()
        costs = in_turn({"reknit": lambda _: inject(job, signal.SIGKILL, runs)}, 1)["reknit"]
        yield Row(f"{label}, kill to next step", costs.map(lambda cost: cost.next_step_s), "s", note=_phases(job))
        yield Row(f"{label}, kill to full size", costs.map(lambda cost: cost.full_size_s), "s")


def _phases(job: Job) -> str:
    """The median of each phase, over the first recovery after each failure and over those that took a worker in."""
    events = job.events("worker_lost", "recovered")
    firsts = [later for earlier, later in itertools.pairwise(events) if "phases" in later and "phases" not in earlier]
    joins = [event for event in events if event.get("phases", {}).get("transfer") and event not in firsts]
    described = []
    for name, group in (("recovery", firsts), ("join", joins)):
        if group:
            medians = {phase: statistics.median(each["phases"].get(phase, 0) for each in group) for phase in PHASES}
            described.append(f"{name} in ms: " + ", ".join(f"{phase} {1000 * s:.1f}" for phase, s in medians.items()))
    return "; ".join(described)
