"""NCCL's private constructor and its abort: all that differs from Gloo."""

import os
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

ABORT_DEADLINE_S = 30.0
_CATCH_UP_S = 10.0

_ENVIRONMENT = {
    # Left to itself, torch's watchdog answers a peer's death by ending this process too, or by sleeping.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
}


def create(store: Store, rank: int, size: int) -> Any:
    """Make a back end that is not yet connected. It runs its collectives on a stream of its own."""
    os.environ.update(_ENVIRONMENT)
    os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", "600")  # Frees a thread that `connect` has stranded.
    return dist.ProcessGroupNCCL(store, rank, size, make_options())


def make_options() -> Any:
    options: Any = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0  # A blocking initialisation cannot be aborted.
    options._timeout = timedelta(days=30)  # The coordinator keeps the deadlines.
    return options


def connect(backend: Any, device: torch.device, is_aborted: Callable[[], bool]) -> None:
    """Return once a first collective has finished, or an abort is asked.

    torch waits for the peers inside that collective, holding the lock that an abort needs. So call this in a thread
    that can be left behind, and abort from that thread.
    """
    with torch.cuda.stream(torch.cuda.Stream(device)):  # type: ignore[no-untyped-call]
        backend.eager_connect_single_device(device)
        wait(backend.allreduce([torch.zeros(1, device=device)]), is_aborted)


def wait(work: Any, is_aborted: Callable[[], bool]) -> None:
    """Return once the device has finished `work`, or an abort is asked. The caller must then check which.

    torch calls a collective complete once it has finished or failed, and `work.wait()` only orders the streams. The
    kernel of one that has failed spins until the abort, so an event behind it tells the two apart.
    """
    while not work.is_completed() and not is_aborted():
        time.sleep(0)
    if is_aborted():
        return
    work.wait()
    behind, deadline = torch.cuda.current_stream().record_event(), time.monotonic() + _CATCH_UP_S
    while not behind.query() and not is_aborted():
        if time.monotonic() > deadline:
            raise RuntimeError("a NCCL collective has failed")
        time.sleep(0)


def abort(backend: Any, device: torch.device) -> threading.Thread:
    """Begin to abort. The thread ends once no kernel of the group can touch a tensor; if it cannot, the worker ends."""

    def run() -> None:
        deadline = threading.Timer(ABORT_DEADLINE_S, _give_up)
        deadline.daemon = True
        deadline.start()
        backend.abort()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        deadline.cancel()

    thread = threading.Thread(target=run, name="reknit-abort", daemon=True)
    thread.start()
    return thread


def _give_up() -> None:
    print(f"reknit: NCCL did not abort within {ABORT_DEADLINE_S:g} s, so this worker ends", file=sys.stderr, flush=True)
    os._exit(1)
