"""The pure rules of reknit. Nothing here does I/O, reads a clock, starts a thread or imports torch."""

from reknit.core.elastic import ElasticConfig, ElasticCoordinator, Fail, Join, Leave, Snapshot
from reknit.core.membership import IllegalTransition, WorkerState, WorldSizeError
from reknit.core.partition import block_partition, hashed_assignment, window_for_step
from reknit.errors import ConfigError

__all__ = [
    "ConfigError",
    "ElasticConfig",
    "ElasticCoordinator",
    "Fail",
    "IllegalTransition",
    "Join",
    "Leave",
    "Snapshot",
    "WorkerState",
    "WorldSizeError",
    "block_partition",
    "hashed_assignment",
    "window_for_step",
]
