"""What a test's jobs run on: the CPU, the stand-in for a GPU in `stand_in/`, or this machine's real GPUs."""

import os
from dataclasses import dataclass, field

import pytest
import torch
from support.stand_in import run as stand_in


@dataclass(frozen=True)
class Device:
    name: str = "cpu"
    environment: dict = field(default_factory=dict)
    flags: str = ""
    slowness: int = 1
    """Multiplies the timeouts that a test sets. A real GPU takes seconds to start and to load its kernels."""


def find(name):
    if name == "gpu":
        if not torch.cuda.is_available():
            pytest.fail("torch finds no GPU. `make test` runs the same tests on a stand-in", pytrace=False)
        return Device(name, {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}, "--backend nccl", 5)
    if name == "stand-in":
        if obstacle := stand_in.torch_obstacle():
            pytest.skip(obstacle)
        if obstacle := stand_in.compiler_obstacle():
            (pytest.fail if os.environ.get("CI") else pytest.skip)(obstacle)
        return Device(name, stand_in.environment() | {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"})
    return Device()


def _on(*names, stand_in_marks=()):
    marks = {"cpu": (), "stand-in": stand_in_marks, "gpu": pytest.mark.gpu}
    each = [pytest.param(name, marks=marks[name]) for name in names]
    return pytest.mark.parametrize("device", each, indirect=True)


on_every_device = _on("cpu", "stand-in", "gpu")
on_every_device_at_length = _on("cpu", "stand-in", "gpu", stand_in_marks=pytest.mark.soak)
"""For a long test that shows little more on the stand-in than on the CPU. It runs there in `make soak`."""
on_gpus = _on("stand-in", "gpu")
on_gpus_at_length = _on("stand-in", "gpu", stand_in_marks=pytest.mark.soak)
on_the_stand_in = _on("stand-in")
"""For a test that needs its counters, or a fault that a real GPU cannot be made to have."""
