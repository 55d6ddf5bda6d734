"""Trainer and Lightning: each one's stock DDP under torchrun, beside the same script with reknit's adapter."""

import signal
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from operator import attrgetter

from bench import systems
from bench.job import Job
from bench.measures.recovery import trial
from bench.measures.step_time import precision, time_launches
from bench.rows import Row, Target
from bench.settings import Settings
from bench.turns import in_turn, median_ms, time_same_steps

_NAMES = ("Trainer", "Lightning")
_TURNS = 6


def step(runs: int = 2) -> Iterator[Row]:
    """Step time in Trainer and Lightning, against their DDP under SCHED_BATCH. A run is a launch, with 6 turns."""
    settings = Settings("B", workers=2, sched_batch=True)
    for name in _NAMES:
        launches = {
            "DDP": partial(systems.framework, settings, name, heals=False),
            "reknit": partial(systems.framework, settings, name, heals=True),
        }
        stock, own = time_launches(launches, runs, _TURNS).values()
        yield Row(f"step in {name}", stock.map(median_ms), "ms")
        note = precision(own, stock, _TURNS)
        yield Row(f"step in {name}", own.map(median_ms), "ms", stock.map(median_ms), Target(1.02), True, note)


def evaluation(runs: int = 5) -> Iterator[Row]:
    """An evaluation of 64 batches on 4 workers, against DDP's. A run is one evaluation, and a launch has them all."""
    settings = Settings("B", workers=4, sched_batch=True)
    for what, name in (("Lightning's validation", "Lightning"), ("Trainer's evaluate and predict", "Trainer")):
        launch = partial(systems.framework, settings, name, module="with_evaluation")
        with launch(heals=False) as peer, launch(heals=True) as job:
            stock, own = time_same_steps({"DDP": peer, "reknit": job}, runs).values()
            values = [float((each.folder / "loss").read_text()) for each in (peer, job)]
        yield Row(what, stock, "s")
        yield Row(what, own, "s", stock, Target(1.1), True, f"its loss is {values[1]:.6f}, and DDP's {values[0]:.6f}")


def _launch(name: str, heals: bool, settings: Settings) -> Job:
    return systems.framework(settings, name, heals=heals)


def kill(runs: int = 3) -> Iterator[Row]:
    """What a SIGKILL costs Trainer and Lightning. Stock DDP saves every 10 steps, and restarts. A run is a kill."""
    settings = Settings("B", workers=2, sched_batch=True)
    for name in _NAMES:
        stock, healing = (partial(_launch, name, heals) for heals in (False, True))
        trials = {
            "torchrun": trial(stock, replace(settings, checkpoint_every=10), signal.SIGKILL, runs),
            "reknit": trial(healing, settings, signal.SIGKILL, runs),
        }
        torchrun, own = in_turn(trials, 1).values()
        for what, field, unit in [
            ("kill to next step", "next_step_s", "s"),
            ("kill to full size", "full_size_s", "s"),
            ("redone after a kill", "redone_steps", "steps"),
        ]:
            peer = torchrun.map(attrgetter(field))
            yield Row(f"{what} in {name}", peer, unit)
            yield Row(f"{what} in {name}", own.map(attrgetter(field)), unit, peer if unit == "s" else None)
