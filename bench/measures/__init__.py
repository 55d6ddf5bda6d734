"""Each measure takes a number of runs, for which it has a default, and yields rows."""

from collections.abc import Callable, Iterator

from bench.measures import (
    checkpoint,
    checks,
    frameworks,
    growth,
    launch,
    memory,
    recovery,
    sharding,
    step_time,
    throughput,
)
from bench.rows import Row

MEASURES: dict[str, Callable[..., Iterator[Row]]] = {
    "step-a": step_time.step_a,
    "step-b": step_time.step_b,
    "checks": checks.checks,
    "verify": checks.verify,
    "kill": recovery.kill,
    "freeze": recovery.freeze,
    "join": recovery.join,
    "full-size": recovery.full_size,
    "launch": launch.launch,
    "restart": recovery.restart,
    "frameworks": frameworks.step,
    "frameworks-kill": frameworks.kill,
    "sharding": sharding.sharding,
    "sharding-kill": sharding.kill,
    "throughput": throughput.throughput,
    "memory": memory.memory,
    "checkpoint": checkpoint.checkpoint,
    "workers": growth.workers,
    "large": growth.large,
}
