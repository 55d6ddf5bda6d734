"""How each system is launched, with its best settings."""

import socket
import sys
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


def framework(settings: Settings, name: str, *, heals: bool) -> Job:
    script = ("-m", "bench.workers.with_framework", name)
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


def torchft(settings: Settings) -> Job:
    if not (_PEERS / "torchft_lighthouse").exists():
        raise NoResult(f"torchft is not installed: `make bench` puts it in {_PEERS.parent.name}")
    if not is_isolated():
        raise NoResult("torchft listens on every interface, and `unshare -n` could not give it a private network")
    return Job(settings, _torchft)


def copying(settings: Settings) -> Job:
    def launch(job: Job) -> None:
        job.start(sys.executable, "-m", "bench.workers.copy_state")

    return Job(settings, launch)


def _reknit_run(job: Job, start_method: str, *arguments: object) -> None:
    flags = ("--nproc-per-node", job.settings.workers, "--start-method", start_method, "--run-dir", job.folder / "run")
    job.start(sys.executable, "-m", "reknit", "run", *flags, *arguments)


def _torchrun(job: Job, *flags: object, script: tuple[str, ...] = _DDP) -> None:
    job.start(
        *(sys.executable, "-m", "torch.distributed.run", *flags, *_RESTARTS, "--local-addr", "127.0.0.1"),
        *("--monitor-interval", 0.02),
        *script,
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",  # Or a restarted Gloo group reads the addresses of the last one.
    )


def _torchft(job: Job) -> None:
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

    def start(slot: int) -> None:
        variables = {"TORCHFT_LIGHTHOUSE": f"http://{address}", "TORCHFT_USE_OTEL": "false", "RUST_LOG": "error"}
        slots[job.start(_PEERS / "python", "-m", "bench.workers.with_torchft", slot, **variables)] = slot

    for slot in range(settings.workers):
        start(slot)
    job.replace = lambda pid: start(slots.pop(pid))


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _is_listening(address: str) -> bool:
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0
