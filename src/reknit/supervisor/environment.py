"""The variables that a worker inherits: torchrun's, and reknit's coordinates."""

import os
import socket
import sys
import time
from pathlib import Path

from reknit import heal_conf, reference
from reknit.coordinates import PROTOCOL, VARIABLES, Coordinates
from reknit.core.record import Record
from reknit.errors import UsageError
from reknit.supervisor.config import LaunchConfig


def shared_environment(launch: LaunchConfig) -> dict[str, str]:
    """The variables that are the same for every worker. A fork server needs them before it imports torch."""
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES.values()}
    if launch.heal:
        environment |= {heal_conf.VARIABLE: launch.heal.encode(), heal_conf.PROGRAM: launch.program.as_typed()}
        environment[heal_conf.STARTED] = str(time.time())
    environment.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if launch.devices.size > 1:
        environment.setdefault("OMP_NUM_THREADS", "1")
    if launch.devices.chosen:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(launch.devices.gpus)
    if launch.one_machine:
        # Each would otherwise choose an interface of the machine's network, and listen there.
        environment.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        if launch.devices.gpus:
            environment.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return environment


def worker_environment(
    launch: LaunchConfig, record: Record, worker: int, control: Path, error_file: Path
) -> dict[str, str]:
    spec = record.workers[worker]
    local_rank, gpu = spec.slot, launch.devices.gpu_index(spec.slot)
    variables: dict[str, object] = {}
    if launch.virtual_local_rank:
        local_rank = 0
        if gpu is not None:
            variables["CUDA_VISIBLE_DEVICES"], gpu = launch.devices.gpus[gpu], 0
    if launch.backend == "nccl" and (layer := spec.slot // len(launch.devices.gpus)):
        # NCCL refuses two ranks on one GPU, unless it takes them for different machines.
        variables["NCCL_HOSTID"] = f"{record.job}-{spec.node}-{layer}"
    run_id = launch.store.run_id
    variables |= {
        "RANK": spec.rank,
        "WORLD_SIZE": spec.world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": sum(other.node == spec.node for other in record.workers.values()),
        "GROUP_RANK": record.nodes[spec.node].rank or 0,
        "GROUP_WORLD_SIZE": len({other.node for other in record.workers.values()}),
        "ROLE_NAME": launch.role,
        "ROLE_RANK": spec.rank,
        "ROLE_WORLD_SIZE": spec.world_size,
        "MASTER_ADDR": launch.master_addr or record.master[0],
        "MASTER_PORT": record.master[1],
        "TORCHELASTIC_RESTART_COUNT": record.restarts,
        "TORCHELASTIC_MAX_RESTARTS": record.settings.max_restarts or 0,
        "TORCHELASTIC_RUN_ID": record.job if run_id == "none" and launch.one_machine else run_id,
        "TORCHELASTIC_ERROR_FILE": error_file,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(number.name for number in launch.stop_signals),
        # The supervisor hosts no store for its workers, so rank 0 must.
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    coordinates = Coordinates(
        protocol=PROTOCOL,
        job=record.job,
        rank=spec.rank,
        world_size=spec.world_size,
        device="cpu" if gpu is None else f"cuda:{gpu}",
        lead_rank=min(record.settings.lead_rank, spec.world_size - 1),  # The world may have shrunk.
        control=str(control),
        worker=worker,
    )
    return {name: str(value) for name, value in variables.items()} | coordinates.environment()


def reference_environment(
    launch: LaunchConfig, record: Record, worker: int, run_dir: Path, is_lead: bool
) -> dict[str, str]:
    """What an adapter shows its program. The program may read torchrun's variables before it imports the adapter."""
    spec = record.workers[worker]
    noted = launch.reference_world_size or reference.guess(run_dir)
    size = noted or record.first_world_size
    variables = {reference.VARIABLE: f"{size},{is_lead:d}"}
    if launch.has_adapter and (noted or not spec.is_initial):
        variables |= {"WORLD_SIZE": str(size), "RANK": str(int(not is_lead))}
        if launch.heal and not launch.devices.gpus:
            variables["LOCAL_RANK"] = variables["RANK"]
    if launch.heal:
        variables["PYTHONPATH"] = heal_conf.path_with_hook()
    return variables


class MasterPort:
    """Reserves `MASTER_PORT`, so that no other program takes it before rank 0 listens on it."""

    def __init__(self, fixed: int) -> None:
        """`fixed` is the user's choice, or 0 for a fresh port each time."""
        self._fixed = fixed
        self._holder: socket.socket | None = None

    def renew(self) -> int:
        """Bind a port. Linux then assigns it to nobody else, but lets rank 0 listen on it, since both allow reuse."""
        try:
            holder = socket.socket(socket.AF_INET6)  # As torch's store does, so that the port is free for both.
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        except OSError:
            holder = socket.socket(socket.AF_INET)
        try:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(self._fixed))
            holder.bind(("", self._fixed))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        except OSError as error:
            holder.close()
            advice = f"--master-port {self._fixed} (without it, a free one is chosen)" if self._fixed else "any port"
            raise UsageError(f"cannot use {advice}: {error.strerror}") from None
        port: int = holder.getsockname()[1]
        self.close()
        self._holder = holder
        if sys.platform != "linux":
            self.close()
        return port

    def close(self) -> None:
        if self._holder:
            self._holder.close()
