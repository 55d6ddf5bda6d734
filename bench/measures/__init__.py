"""Each measure takes a number of runs, for which it has a default, and yields rows."""

from collections.abc import Callable, Iterator

from bench.measures import (
    bucket,
    checkpoint,
    checks,
    emulated,
    frameworks,
    gpu,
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
    "step-lstm": step_time.step_lstm,
    "tracked-dict": step_time.tracked_dict,
    "link": emulated.link,
    "slow-worker": emulated.slow_worker,
    "joins": emulated.joins,
    "abort": recovery.abort,
    "spot": emulated.spot,
    "compile": recovery.compile_stall,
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
    "memory-sharded": memory.sharded,
    "checkpoint": checkpoint.checkpoint,
    "bucket": bucket.rates,
    "workers": growth.workers,
    "fixed-costs": growth.fixed_costs,
    "gpu": gpu.step_and_kill,
    "large": growth.large,
}
