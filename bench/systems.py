"""How each system is launched, with its best settings."""

import socket
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.job import ROOT, Job, NoResult
from bench.linux import is_isolated
from bench.settings import PATIENT_S, Settings

_PEERS = ROOT / f"{Path(sys.prefix).name}-bench" / "bin"
_DDP = ("-m", "bench.workers.with_ddp")
_RESTARTS = ("--max-restarts", 1000)


def reknit(settings: Settings, start_method: str = "spawn") -> Job:
    flags = ("--backend", settings.backend, "--heartbeat-timeout", settings.timeout_s)
    return Job(settings, lambda job: _reknit_run(job, start_method, *flags, "-m", "bench.workers.with_reknit"))


reknit_forkserver = partial(reknit, start_method="forkserver")


def ddp_forkserver(settings: Settings) -> Job:
    """The script that torchrun runs, under `reknit run`."""
    return Job(settings, lambda job: _reknit_run(job, "forkserver", *_RESTARTS, *_DDP))


def torchrun(settings: Settings) -> Job:
    script = ("-m", "bench.workers.with_fsdp") if settings.shard == "model" else _DDP
    return Job(
        settings, lambda job: _torchrun(job, "--standalone", "--nproc-per-node", settings.workers, script=script)
    )


def framework(settings: Settings, *arguments: str, heals: bool, module: str = "with_framework") -> Job:
    script = ("-m", f"bench.workers.{module}", *arguments)
    if heals:
        return Job(settings, lambda job: _reknit_run(job, "spawn", "--backend", settings.backend, *script))
    return Job(
        settings, lambda job: _torchrun(job, "--standalone", "--nproc-per-node", settings.workers, script=script)
    )


def torchrun_growing(settings: Settings) -> Job:
    """Trains with one worker too few, and then takes it in through a second agent, which is torchrun's only way."""

    def launch(job: Job) -> None:
        flags = ("--nnodes", "1:2", "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{_free_port()}")
        flags += ("--rdzv-conf", "last_call_timeout=1")
        _torchrun(job, *flags, "--nproc-per-node", settings.workers - 1)
        job.wait_for("the first step", lambda: job.trace.since(0))
        _torchrun(job, *flags, "--nproc-per-node", 1)

    return Job(settings, launch)


def reknit_nodes(settings: Settings) -> Job:
    """In this and the next, `job.add` starts a node with one worker. The first has the store."""
    flags = (*_elastic(), "--heartbeat-timeout", settings.timeout_s, "--rdzv-conf", "last_call_timeout=0")
    flags += ("--start-method", "forkserver")  # Each node has its own, which imports torch while the node registers.

    def add(job: Job) -> int:
        own = ("--node-name", f"node{len(job.children)}", "--run-dir", job.folder / "run")
        return job.start(sys.executable, "-m", "reknit", "run", *flags, *own, "-m", "bench.workers.with_reknit")

    return _of_nodes(settings, add)


def torchrun_nodes(settings: Settings) -> Job:
    conf = "last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=5"  # With fewer, busy nodes are dropped.
    flags = (*_elastic(), "--rdzv-conf", conf)
    return _of_nodes(settings, lambda job: _torchrun(job, *flags))


def _elastic() -> tuple[str, ...]:
    return "--nnodes", "1:64", "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{_free_port()}"


def _of_nodes(settings: Settings, add: Callable[[Job], int]) -> Job:
    def launch(job: Job) -> None:
        job.add = partial(add, job)
        job.add()

    return Job(settings, launch)


def torchft(settings: Settings, replicas: int | None = None) -> Job:
    if not (_PEERS / "torchft_lighthouse").exists():
        raise NoResult(f"torchft is not installed: `make bench` puts it in {_PEERS.parent.name}")
    if not is_isolated():
        raise NoResult("torchft listens on every interface, and `unshare -n` could not give it a private network")
    return Job(settings, partial(_torchft, replicas or settings.workers))


def copying(settings: Settings) -> Job:
    def launch(job: Job) -> None:
        job.start(sys.executable, "-m", "bench.workers.copy_state")

    return Job(settings, launch)


def _reknit_run(job: Job, start_method: str, *arguments: object) -> None:
    flags = ("--nproc-per-node", job.settings.workers, "--start-method", start_method, "--run-dir", job.folder / "run")
    job.start(sys.executable, "-m", "reknit", "run", *flags, *arguments)


def _torchrun(job: Job, *flags: object, script: tuple[str, ...] = _DDP) -> int:
    return job.start(
        *(sys.executable, "-m", "torch.distributed.run", *flags, *_RESTARTS, "--local-addr", "127.0.0.1"),
        *("--monitor-interval", 0.02),
        *script,
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",  # Or a restarted Gloo group reads the addresses of the last one.
    )


def _torchft(replicas: int, job: Job) -> None:
    settings, address = job.settings, f"127.0.0.1:{_free_port()}"
    timeout_ms = round(settings.timeout_s * 1000)
    # A patient lighthouse must not begin without everyone: it would wait as long for the quorum to change.
    least = settings.workers if settings.timeout_s == PATIENT_S else 1
    job.start(
        *(_PEERS / "torchft_lighthouse", "--bind", address, "--min_replicas", least, "--quorum_tick_ms", 10),
        *("--join_timeout_ms", timeout_ms, "--heartbeat_timeout_ms", timeout_ms),
        TORCHFT_USE_OTEL="false",
        RUST_LOG="error",
    )
    job.wait_for("the lighthouse", lambda: _is_listening(address))
    slots: dict[int, int] = {}

    def start(slot: int) -> int:
        variables = {"TORCHFT_LIGHTHOUSE": f"http://{address}", "TORCHFT_USE_OTEL": "false", "RUST_LOG": "error"}
        slots[pid := job.start(_PEERS / "python", "-m", "bench.workers.with_torchft", slot, **variables)] = slot
        return pid

    for slot in range(replicas):
        start(slot)
    job.add = lambda: start(len(job.children))
    job.replace = lambda pid: start(slots.pop(pid))


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _is_listening(address: str) -> bool:
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0
