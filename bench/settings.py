"""What the driver tells a worker."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

_VARIABLE = "BENCH_SETTINGS"

PATIENT_S = 600.0
"""A timeout that no measure reaches."""


@dataclass(frozen=True)
class Settings:
    work: str = "A"
    """A key of `bench.workers.work.WORK`."""
    workers: int = 3
    """At full size, which fixes the global batch."""
    gpus: int = 0
    timeout_s: float = PATIENT_S
    """After this much silence a worker is taken for lost."""
    checkpoint_every: int | None = None
    exact: bool = False
    """Only for reknit."""
    sched_batch: bool = False
    """Only for DDP. reknit's CPU workers choose SCHED_BATCH themselves."""
    folder: str = ""
    """The job's own."""

    @property
    def backend(self) -> Literal["nccl", "gloo"]:
        return "nccl" if self.gpus >= self.workers else "gloo"

    @property
    def trace_file(self) -> Path:
        return Path(self.folder) / "trace"

    def environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def inherited(cls) -> Self:
        return cls(**json.loads(os.environ[_VARIABLE]))
