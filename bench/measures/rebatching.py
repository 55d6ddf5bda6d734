"""What `rebatch` gains on texts of unequal lengths, and on a number of workers that does not divide the batch."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from bench import systems
from bench.job import Job
from bench.rows import Row, Target
from bench.settings import Settings
from bench.trace import gaps, timeline
from bench.turns import Series, in_turn, time_same_steps

_EMULATED = Settings(workers=8, gpus=0, sched_batch=True, micro_batches=8)
_WARM_UP_STEPS = 3


def sft(runs: int = 8) -> Iterator[Row]:
    """SFT of distilgpt2 on 2 workers, against stock DDP on the same samples. A run is a step."""
    launch = partial(systems.framework, Settings("SFT", workers=2), module="with_sft")
    for strategy, bound in (("random", 0.65), ("batch_rebalance", 1.03)):
        with ExitStack() as stack:
            jobs = {name: stack.enter_context(launch(strategy, heals=name == "reknit")) for name in ("DDP", "reknit")}
            stock, own = time_same_steps(jobs, runs).values()
        yield from _rows(f"SFT with {strategy}", stock, own, bound)


def lengths(runs: int = 16) -> Iterator[Row]:
    """Emulated: 8 workers on samples with the lengths of those texts, against DDP on the same. A run is a step."""
    settings = replace(_EMULATED, work="C-text")
    trials = {
        "DDP": partial(_steps_s, systems.ddp_forkserver, settings, runs),
        "reknit": partial(_steps_s, systems.reknit_forkserver, replace(settings, rebatch=True), runs),
        "reknit exact": partial(_steps_s, systems.reknit_forkserver, replace(settings, rebatch=True, exact=True), runs),
    }
    stock, own, exact = in_turn(trials, 1).values()
    yield from _rows("emulated, unequal lengths", stock, own, 0.5)
    yield Row("emulated, unequal lengths, mean step", _mean(exact), "s", _mean(stock))


def sizes(runs: int = 8) -> Iterator[Row]:
    """Emulated: a batch of 8 micro-batches of 16 on 7 and on 12 workers, against 8 workers. A run is a step."""

    def timed(workers: int, rebatch: bool) -> Series[float]:
        settings = replace(_EMULATED, work="C-even", workers=workers, rebatch=rebatch)
        name = f"reknit on {workers}" + " with rebatch" * rebatch
        return in_turn({name: partial(_steps_s, systems.reknit_forkserver, settings, runs)}, 1)[name]

    yield Row("emulated step", full := timed(8, False), "s")
    for workers, bound in ((7, 1.3), (12, 0.78)):
        yield Row("emulated step", timed(workers, False), "s", full)
        yield Row("emulated step", timed(workers, True), "s", full, Target(bound))


def _steps_s(system: Callable[[Settings], Job], settings: Settings, count: int, _: int) -> list[float]:
    with system(settings) as job:
        job.full_steps(_WARM_UP_STEPS + count, since=0)
        return gaps(timeline(job.trace.since(0))[_WARM_UP_STEPS - 1 : _WARM_UP_STEPS + count])


def _rows(what: str, stock: Series[float], own: Series[float], bound: float) -> Iterator[Row]:
    yield Row(f"{what}, mean step", _mean(stock), "s")
    yield Row(f"{what}, mean step", _mean(own), "s", _mean(stock), Target(bound), note=f"{len(own.values)} steps")


def _mean(series: Series[float]) -> Series[float]:
    """The steps differ in their cost, so it is their sum that counts."""
    return replace(series, values=[statistics.fmean(series.values)] if series.values else [])
