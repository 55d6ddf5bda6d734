"""The two figures in the table of `make test-gpu`."""

import signal
from collections.abc import Iterator

import torch

from bench import systems
from bench.measures.recovery import trial
from bench.measures.step_time import time_launches
from bench.rows import Row, Target
from bench.settings import GPUS, Settings
from bench.turns import in_turn, median_ms


def step_and_kill(runs: int = 3) -> Iterator[Row]:
    """On GPUs only: step time with a worker on each, and from SIGKILL to the next step. A run is a kill."""
    if not GPUS:
        return
    is_simulated = torch.cuda.get_device_name() == "stand-in"
    settings = Settings("A" if is_simulated else "G", workers=GPUS)
    launches = {"DDP": lambda: systems.torchrun(settings), "reknit": lambda: systems.reknit(settings)}
    ddp, own = (series.map(median_ms) for series in time_launches(launches, runs=1, turns=6).values())
    yield Row("step", own, "ms", ddp, Target(1.02), paired=True, note=f"work {settings.work}, world size {GPUS}")
    kills = in_turn({"reknit": trial(systems.reknit_forkserver, Settings(), signal.SIGKILL, runs)}, 1)["reknit"]
    note = "work A, world size 3" + ", on shared GPUs" * (GPUS < 3)
    yield Row("kill to next step", kills.map(lambda cost: cost.next_step_s), "s", note=note)
