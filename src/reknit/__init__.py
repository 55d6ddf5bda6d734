"""Elastic, fault-tolerant data-parallel training for PyTorch.

The names in `__all__`, here and in `reknit.core`, are the public API. Most load on first use, so that
importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from reknit.coordinates import Coordinates, coordinates
from reknit.errors import CheckpointError, ReknitError, ReplicaError, Stopped, UsageError

if TYPE_CHECKING:
    from reknit.core.scaling import LinearScaling, SqrtScaling
    from reknit.supervisor.supervise import JobFailed, JobReport, JobTimedOut, supervise
    from reknit.training.api.job import Job, init
    from reknit.training.api.steps import Step
    from reknit.training.checkpoints.file_format import load_checkpoint
    from reknit.training.data.streaming import Shards
    from reknit.training.data.token_windows import TokenWindows

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "Coordinates",
    "Job",
    "JobFailed",
    "JobReport",
    "JobTimedOut",
    "LinearScaling",
    "ReknitError",
    "ReplicaError",
    "Shards",
    "SqrtScaling",
    "Step",
    "Stopped",
    "TokenWindows",
    "UsageError",
    "coordinates",
    "init",
    "load_checkpoint",
    "supervise",
]

_HOMES = {
    "Job": "reknit.training.api.job",
    "JobFailed": "reknit.supervisor.supervise",
    "JobReport": "reknit.supervisor.supervise",
    "JobTimedOut": "reknit.supervisor.supervise",
    "LinearScaling": "reknit.core.scaling",
    "Shards": "reknit.training.data.streaming",
    "SqrtScaling": "reknit.core.scaling",
    "Step": "reknit.training.api.steps",
    "TokenWindows": "reknit.training.data.token_windows",
    "init": "reknit.training.api.job",
    "load_checkpoint": "reknit.training.checkpoints.file_format",
    "supervise": "reknit.supervisor.supervise",
}

if not TYPE_CHECKING:  # Or a type checker would take any misspelt name for a real one.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'reknit' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__", "core"]
