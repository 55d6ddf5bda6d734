"""What the driver tells a worker."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

import torch

_VARIABLE = "BENCH_SETTINGS"

GPUS = torch.cuda.device_count()

PATIENT_S = 600.0
"""A timeout that no measure reaches."""


@dataclass(frozen=True)
class Settings:
    work: str = "A"
    """A key of `bench.workers.work.WORK`."""
    workers: int = 3
    """At full size, which fixes the global batch."""
    gpus: int = GPUS
    """Workers take them in turn, and share them if there are too few. With none they train on the CPU."""
    timeout_s: float = PATIENT_S
    """After this much silence a worker is taken for lost."""
    checkpoint_every: int | None = None
    exact: bool = False
    verify_every: int | None = None
    """Only for reknit."""
    shard: Literal["optimizer", "model"] | None = None
    """For torchrun, these mean `ZeroRedundancyOptimizer` and FSDP2."""
    counts_bytes: bool = False
    """Each worker notes how many bytes of tensors it holds after its second step."""
    sched_batch: bool = False
    """For the peers. reknit's CPU workers choose SCHED_BATCH themselves."""
    bucket_mb: float | None = None
    """Only for DDP."""
    slowness: float = 1
    """With work C: how many times longer rank 1 takes than the others."""
    micro_batches: int | None = None
    """In a step, in place of the work's own number. This and the next three are only for reknit."""
    compile: Literal["in the loop", "before the loop"] | None = None
    tracked_keys: int = 0
    """The size of a tracked dict that never changes."""
    rebatch: bool = False
    """With work C-text, the lengths are given too."""
    folder: str = ""
    """The job's own."""

    @property
    def backend(self) -> Literal["nccl", "gloo"]:
        return "nccl" if self.gpus else "gloo"

    @property
    def trace_file(self) -> Path:
        return Path(self.folder) / "trace"

    @property
    def texts_file(self) -> Path:
        return Path(self.folder) / "texts.json"

    def environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def inherited(cls) -> Self:
        return cls(**json.loads(os.environ[_VARIABLE]))
