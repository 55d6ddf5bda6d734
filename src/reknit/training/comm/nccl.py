"""The NCCL backend: torch's private constructor, set up so that the death of a peer harms no survivor.

NCCL allows an abort only while no thread is inside one of its calls. So every connection is made in `connect`,
after which no call waits for a peer, and the abort waits for the call that is under way.

Up to torch 2.15, `ProcessGroupNCCL` is the original backend. From 2.16 on, it is another name for `ProcessGroupNCCL2`,
which can be aborted too, but is made in another way.
"""

import contextlib
import os
import sys
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, Store

from reknit.training.comm import teardown
from reknit.training.comm.backend import Collective, in_brief
from reknit.training.process.device_check import HungDeviceError

ABORT_DEADLINE_S = 30.0
_LONGEST_CALL_S = 5.0
"""A call that takes longer is blocked behind a kernel that waits for a dead peer, which only the abort can end."""
_CATCH_UP_S = 10.0
_NO_TIMEOUT = timedelta(days=30)
"""For collectives, since the coordinator keeps their deadlines."""

_REQUIRED = {
    # Left to itself, torch's watchdog answers a peer's death by ending this process too, or by sleeping.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
    # Otherwise each algorithm connects at its first use, and waits for the peers inside the training thread's call.
    "NCCL_RUNTIME_CONNECT": "0",
}
_DEFAULTS = {
    "NCCL_NVLS_ENABLE": "0",  # NVIDIA's own guide to restarting within a process requires this.
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": "60",  # Seconds. It frees a thread that a dead peer has stranded in `connect`.
}


@dataclass
class _Work:
    work: Any
    collective: Collective | None = None
    """This keeps the tensors' memory from being used again while the kernel may still write to it."""
    behind: Any = None
    """An event that the device reaches once the collective's kernel has ended."""
    deadline: float = 0.0


class Nccl:
    def __init__(self, store: Store, rank: int, size: int, device: torch.device, *, uses_all_to_all: bool) -> None:
        os.environ.update(_REQUIRED)
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        self.connect_timeout_s = float(os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"])
        self._store = store
        self._rank = rank
        self._size = size
        self._device = device
        self._uses_all_to_all = uses_all_to_all
        self._group: Any = None
        """The group, once it is connected. Until then the connecting thread owns it, and is the one to abort it."""
        self._is_aborted = False
        self._aborting: threading.Thread | None = None
        self._handing_over = threading.Lock()
        self._calling = threading.Lock()
        self._idle: Any = None
        """A stream with no work of its own, since an event on the script's stream would wait for its kernels too.

        torch deals streams out of a small pool for each priority, and NCCL's is from the other pool.
        """

    def connect(self) -> None:
        torch.cuda.set_device(self._device)  # A new thread is on GPU 0, and would make a context there.
        torch.cuda.empty_cache()  # NCCL allocates outside torch's cache.
        self._idle = torch.cuda.Stream(self._device, priority=-1)  # type: ignore[no-untyped-call]
        group = self._make_group()
        try:
            self._require_live()
            with torch.cuda.stream(torch.cuda.Stream(self._device)):  # type: ignore[no-untyped-call]
                self._warm_up(group)
            with self._handing_over:
                self._require_live()
                self._group = group
        except Exception:
            if self._is_aborted:  # The worker has left this thread behind, and a slow abort must not end it.
                with contextlib.suppress(RuntimeError):
                    group.abort()
            else:  # The error must be known before the abort makes the peers fail too.
                self._group = group
                self.abort()
            raise

    def start(self, collective: Collective) -> _Work:
        with self._calling:
            self._require_live()
            return _Work(collective(self._group), collective)

    def poll(self, work: _Work) -> bool:
        if self.is_done(work):
            return True
        time.sleep(0)
        return False

    def is_done(self, work: _Work) -> bool:
        """torch calls a collective complete once it has finished or failed. `wait` raises if torch knows of a failure.

        Otherwise `wait` only orders the streams. The kernel of a failed collective spins until the abort, so an event
        behind it tells the two apart.
        """
        with self._calling:
            # `is_completed` keeps the GIL while it takes a lock that an abort holds, which would stop the heartbeat.
            self._require_live()
            if work.behind is None and work.work.is_completed():
                with torch.cuda.stream(self._idle):
                    work.work.wait()
                work.behind = self._idle.record_event()
                work.deadline = time.monotonic() + _CATCH_UP_S
        if work.behind is not None and work.behind.query():
            self._require_live()  # An abort ends the kernel too, and leaves garbage.
            return True
        if work.behind is not None and time.monotonic() > work.deadline:
            raise RuntimeError("a NCCL collective has failed")
        return False

    def abort(self) -> None:
        with self._handing_over:
            self._is_aborted = True
            if self._group is not None and self._aborting is None:
                self._aborting = threading.Thread(target=self._abort_kernels, name="reknit-abort", daemon=True)
                self._aborting.start()

    def close(self, unfinished: list[Any]) -> bool:
        if self._aborting is not None:
            self._aborting.join()
            remains = [self._store, self._group]
            self._group = None
            teardown.discard(remains, once=[])  # Destroying it waits for torch's watchdog.
        return True

    def _make_group(self) -> Any:
        kind: Any = dist.ProcessGroupNCCL
        if not is_nccl2():
            return kind(self._store, self._rank, self._size, make_options(_NO_TIMEOUT))
        # This one connects at once, within its options' timeout. With no device, it would guess one from the rank.
        options = make_options(timedelta(seconds=self.connect_timeout_s))
        return kind(self._store, self._rank, self._size, options, self._device)

    def _warm_up(self, group: Any) -> None:
        group.eager_connect_single_device(self._device)
        sent, received = torch.zeros(2, self._size, dtype=torch.float32, device=self._device)
        self._await(group.allreduce([sent]))
        if self._uses_all_to_all:  # It connects each pair of ranks at its first use, whatever the settings.
            self._await(group.alltoall_base(received, sent, [], []))
        if is_nccl2():
            group.set_timeout(_NO_TIMEOUT)

    def _await(self, work: Any) -> None:
        polled = _Work(work)
        while not self.poll(polled):
            pass

    def _require_live(self) -> None:
        if self._is_aborted:
            raise RuntimeError("aborted")

    def _abort_kernels(self) -> None:
        """Return once no kernel of the group can touch a tensor. If that never comes, end the worker."""
        deadline = threading.Timer(ABORT_DEADLINE_S, _give_up, [self._device])
        deadline.daemon = True
        deadline.start()
        if self._calling.acquire(timeout=_LONGEST_CALL_S):
            self._calling.release()  # Later calls see `_is_aborted`.
        try:
            with contextlib.suppress(RuntimeError):  # The device has failed, which the training thread will find.
                torch.cuda.set_device(self._device)
                self._group.abort()
                torch.cuda.synchronize(self._device)
        finally:
            deadline.cancel()


def is_wanted(backend: str, device: torch.device, world_size: int) -> bool:
    """`backend` is the value of `--backend`."""
    has_nccl = device.type == "cuda" and dist.is_nccl_available()
    return has_nccl and (backend == "nccl" or (backend == "auto" and world_size > 1))


@cache
def check(device: torch.device) -> None:
    """Start NCCL in a group of one, so that neither its failure nor its slow first start falls on the members."""
    alone = Nccl(HashStore(), 0, 1, device, uses_all_to_all=False)
    try:
        alone.connect()
    except RuntimeError as error:
        raise RuntimeError(
            f"NCCL cannot start on this machine, although {device} has passed its check: {in_brief(error)}. NCCL asks "
            "for every GPU of the machine, so look at nvidia-smi for one that is lost. NCCL_DEBUG=INFO shows more"
        ) from error
    finally:
        alone.abort()
        alone.close([])


def is_nccl2() -> bool:
    return dist.ProcessGroupNCCL is getattr(dist, "ProcessGroupNCCL2", None)


def make_options(timeout: timedelta) -> Any:
    options: Any = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0  # A blocking initialisation cannot be aborted.
    options._timeout = timeout
    return options


def _give_up(device: torch.device) -> None:
    """The training thread cannot raise, so report the error as if it had."""
    try:
        raise HungDeviceError(f"NCCL did not abort on {device} within {ABORT_DEADLINE_S:g} s")
    except HungDeviceError:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)
