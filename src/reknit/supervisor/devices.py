"""Which device each of this machine's workers gets, found without torch."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from reknit.errors import UsageError

MOST_WORKERS = 1024
_COUNT_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class Fleet:
    size: int
    """How many workers start."""
    gpus: tuple[str, ...] = ()
    """Entries of `CUDA_VISIBLE_DEVICES`, in the order in which workers see them. Empty: they use the CPU."""
    chosen: bool = False
    """The user picked `gpus`, so workers are shown only those."""

    def gpu_index(self, slot: int) -> int | None:
        return slot % len(self.gpus) if self.gpus else None


def plan_fleet(workers: str | None, devices: Sequence[str] | None) -> Fleet:
    """From `--nproc-per-node` and `--devices`. The default is one worker for each device named, or else one."""
    gpus = _visible_gpus() if devices is None else _choose(devices)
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
            raise UsageError("--nproc-per-node gpu: no GPU is visible (see nvidia-smi and CUDA_VISIBLE_DEVICES)")
        size = len(gpus)
    elif (size := _index(workers) or 0) < 1:
        raise UsageError(f"--nproc-per-node must be a positive number, gpu, cpu or auto, not {workers!r}")
    if size > MOST_WORKERS:
        raise UsageError(f"{size} workers are too many for one machine: the most is {MOST_WORKERS}")
    return Fleet(size, gpus, chosen=devices is not None and bool(gpus))


def _choose(devices: Sequence[str]) -> tuple[str, ...]:
    names = [device.strip().removeprefix("cuda:") for device in devices]
    if not any(names):
        raise UsageError("the list of devices is empty")
    if set(names) == {"cpu"}:
        return ()
    visible = _visible_gpus()
    # With neither the variable nor NVIDIA's tool, there is nothing to check against, and nothing to widen.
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


def _visible_gpus() -> tuple[str, ...]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA stops at the first entry that is no device, which is how "-1" comes to mean none.
        entries = (entry.strip() for entry in listed.split(","))
        return tuple(takewhile(lambda entry: entry.isdecimal() or entry.startswith(("GPU-", "MIG-")), entries))
    try:
        listing = subprocess.run(
            ["nvidia-smi", "-L"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_COUNT_TIMEOUT_S
        ).stdout
    except OSError:
        return ()
    except subprocess.TimeoutExpired:
        raise UsageError("nvidia-smi does not answer: set CUDA_VISIBLE_DEVICES to say which GPUs to use") from None
    return tuple(str(index) for index in range(sum(line.startswith(b"GPU ") for line in listing.splitlines())))


def _index(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 10 else None


def _cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
