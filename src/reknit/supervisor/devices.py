"""Which device each of this machine's workers gets. The supervisor itself never imports torch."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from reknit.errors import UsageError

MAX_WORKERS = 1024
_COUNT_TIMEOUT_S = 120.0
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvmap")
"""The device files of NVIDIA's driver, AMD's, WSL's and a Jetson's."""
_ASK_TORCH = "import torch; print('\\nGPU ' * (torch.cuda.device_count() if torch.cuda.is_available() else 0))"


@dataclass(frozen=True)
class DevicePlan:
    size: int
    """How many workers start."""
    gpus: tuple[str, ...] = ()
    """Entries of `CUDA_VISIBLE_DEVICES`, in the order in which workers see them. Empty: they use the CPU."""
    chosen: bool = False
    """The user picked `gpus`, so workers are shown only those."""

    def gpu_index(self, slot: int) -> int | None:
        return slot % len(self.gpus) if self.gpus else None

    def gpu(self, slot: int) -> str | None:
        return self.gpus[slot % len(self.gpus)] if self.gpus else None


def plan_devices(workers: str | None, devices: Sequence[str] | None, backend: str = "auto") -> DevicePlan:
    """Interpret `--nproc-per-node` and `--devices`. The default is one worker for each device named, or else one."""
    wants_gpus = workers in ("auto", "gpu") or backend == "nccl"
    gpus = _visible_gpus(wanted=wants_gpus) if devices is None else _choose(devices)
    if workers is None:
        size = 1 if devices is None else len(devices)
    elif workers == "cpu":
        if devices and gpus:
            raise UsageError("--nproc-per-node cpu cannot go with GPUs in --devices")
        size, gpus = _cpu_count(), ()
    elif workers == "auto":
        size = len(devices or gpus) or _cpu_count()
    elif workers == "gpu":
        if not gpus:
            raise UsageError("--nproc-per-node gpu: no GPU is visible to torch (see CUDA_VISIBLE_DEVICES)")
        size = len(gpus)
    elif (size := _index(workers) or 0) < 1:
        raise UsageError(f"--nproc-per-node must be a positive number, gpu, cpu or auto, not {workers!r}")
    if size > MAX_WORKERS:
        raise UsageError(f"{size} workers are too many for one machine: the most is {MAX_WORKERS}")
    return DevicePlan(size, gpus, chosen=devices is not None and bool(gpus))


def _choose(devices: Sequence[str]) -> tuple[str, ...]:
    names = [device.strip().removeprefix("cuda:") for device in devices]
    if not any(names):
        raise UsageError("the list of devices is empty")
    if set(names) == {"cpu"}:
        return ()
    visible = _visible_gpus(wanted=True)
    # If no GPU was found and CUDA_VISIBLE_DEVICES is unset, there is no list to check the names against.
    known = bool(visible) or "CUDA_VISIBLE_DEVICES" in os.environ
    gpus: list[str] = []
    for name in names:
        index = _index(name)
        if index is None and not name.startswith(("GPU-", "MIG-")):
            raise UsageError(f"{name!r} is not a device: give GPU numbers or UUIDs, or only cpu")
        if index is None and "CUDA_VISIBLE_DEVICES" in os.environ and name not in visible:
            raise UsageError(f"device {name} is not in CUDA_VISIBLE_DEVICES")
        if index is not None and known and index >= len(visible):
            raise UsageError(f"device {name} does not exist: {len(visible)} GPUs are visible, numbered from 0")
        gpu = name if index is None else visible[index] if known else str(index)
        if gpu in gpus:
            raise UsageError(f"device {name} is named twice")
        gpus.append(gpu)
    return tuple(gpus)


def _visible_gpus(*, wanted: bool) -> tuple[str, ...]:
    """torch takes seconds to answer, so it is asked last, and only if GPUs are `wanted` or there is a sign of one."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA stops at the first invalid entry, which is why "-1" means no GPU.
        entries = (entry.strip() for entry in listed.split(","))
        return tuple(takewhile(lambda entry: entry.isdecimal() or entry.startswith(("GPU-", "MIG-")), entries))
    count = _count_listed("nvidia-smi", ["nvidia-smi", "-L"])
    if not count and (wanted or any(Path(file).exists() for file in _DRIVER_FILES)):
        count = _count_listed("torch", [sys.executable, "-P", "-c", _ASK_TORCH])
    return tuple(map(str, range(count)))


def _count_listed(name: str, command: list[str]) -> int:
    """Run `command`, and count the lines of its output that begin with "GPU"."""
    try:
        listing = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COUNT_TIMEOUT_S)
    except OSError:
        return 0
    except subprocess.TimeoutExpired:
        raise UsageError(f"{name} does not answer: set CUDA_VISIBLE_DEVICES to say which GPUs to use") from None
    return sum(line.startswith(b"GPU ") for line in listing.stdout.splitlines())


def _index(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 10 else None


def _cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
