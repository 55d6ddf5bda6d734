"""How long three workers take to start on the 1M-parameter MLP."""

from collections.abc import Callable, Iterator
from functools import partial

from bench import systems
from bench.job import Job
from bench.rows import Row, Target
from bench.settings import Settings
from bench.turns import in_turn


def launch(runs: int = 6) -> Iterator[Row]:
    """From the launch to the first committed step, with both start methods. A run is a launch."""
    launchers = {"torchrun": systems.torchrun, "reknit": systems.reknit, "reknit forkserver": systems.reknit_forkserver}
    torchrun, spawn, forkserver = in_turn(
        {name: partial(_time, each) for name, each in launchers.items()}, runs
    ).values()
    yield Row("launch to first step", torchrun, "s")
    yield Row("launch to first step", spawn, "s", torchrun, Target(0.8))
    yield Row("launch to first step", forkserver, "s", torchrun, Target(0.5))


def _time(system: Callable[[Settings], Job], _: int) -> Iterator[float]:
    with system(Settings()) as job:
        yield job.full_steps(1, since=0)[0].time - job.launched
