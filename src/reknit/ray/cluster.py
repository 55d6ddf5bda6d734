"""The driver's dealings with Ray itself."""

import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray._private.state import state
from ray.exceptions import RayError

from reknit.errors import UsageError
from reknit.ray.node import Node


def connect() -> str:
    """Returns the address at which the cluster reaches this machine."""
    try:
        ray.init(address="auto", logging_level=logging.WARNING)
    except ConnectionError:
        raise UsageError(
            "no Ray cluster runs on this machine: use `ray job submit -- reknit ray ...`, or run this on the head node"
        ) from None
    return str(ray.util.get_node_ip_address())


def disconnect() -> None:
    ray.shutdown()


def is_temporary(folder: Path) -> bool:
    """Whether Ray has unpacked a job's `--working-dir` there, and so may delete it once the job has ended."""
    return "working_dir_files" in folder.parts


def has_gpus() -> bool:
    """Whether any machine has a GPU, or would have one if the autoscaler started it."""
    return any(
        each.get("GPU") for each in (ray.cluster_resources(), state.get_max_resources_from_cluster_config() or {})
    )


def draining_machines() -> Collection[str]:
    with suppress(RayError):  # The head is busy, and will be asked again.
        return set(state.get_draining_nodes())
    return ()


def request_node(cpus: int, gpus: int, avoided: Collection[str]) -> Any:
    """Returns an actor at once. Until a machine has room for it, the autoscaler counts it as demand."""
    options: dict[str, Any] = {
        "num_cpus": cpus,
        "num_gpus": gpus,
        "max_concurrency": 4,
        "scheduling_strategy": "SPREAD",
    }
    if avoided:
        options["label_selector"] = {"ray.io/node-id": f"!in({','.join(avoided)})"}
    return ray.remote(**options)(Node).remote()


def release(node: Any) -> None:
    ray.kill(node)
