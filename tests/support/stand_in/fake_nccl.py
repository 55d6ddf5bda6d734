"""A model of `ProcessGroupNCCL` in its non-blocking mode, whose ranks pass their tensors through files.

What it takes from the sources of torch and NCCL:
- rank 0's id goes through the store, and the first collective waits for the peers inside the caller's call;
- two ranks on one GPU are refused, unless they differ in `NCCL_HOSTID`;
- each algorithm connects at its first use, also inside the call. With `NCCL_RUNTIME_CONNECT=0`, only all-to-all does;
- an abort does not end such a call, which lasts until `TORCH_NCCL_NONBLOCKING_TIMEOUT`;
- collectives are asynchronous, on a stream of the group's own, which first waits for the caller's;
- with a dead peer they hang until the abort, and then count as complete, with garbage;
- an aborted rank still tells its peers that data has come, so a peer whose abort is later finishes with stale bytes;
- `is_completed` keeps the GIL while it takes a lock that `abort` holds.

`ProcessGroupNCCL2` has what differs from torch 2.16 on. With FAKE_NCCL2=1 it is used on an older torch too.

What would be undefined in NCCL ends the process here: an abort during a call, or ranks in different collectives.
"""

import ctypes
import math
import os
import queue
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import fake_cuda
import torch
import torch.distributed as dist
from fake_cuda import check, host

hooks = SimpleNamespace(connect=lambda: None, call=lambda kind: None, poll=lambda: None, abort=lambda: None)
"""For a test to act, or to raise, at these points."""
got_stale_bytes = threading.Event()
communicators, collectives = [], []
"""The size of each that this process has made, and the kind and bytes of each that it has begun."""

_STALE_BYTE = 0x3C
"""As a number of any dtype it is finite and plausible, so nothing but a confirmation can tell it from data."""
_libc, _libc_with_gil = ctypes.CDLL(None), ctypes.PyDLL(None)


def _require(condition, violation):
    if not condition:
        print(f"undefined behaviour in NCCL: {violation}", file=sys.stderr, flush=True)
        os.abort()


class _Work:
    def __init__(self, mutex, end):
        self._mutex, self._end, self.is_done = mutex, end, False
        self.deadline = math.inf

    def is_completed(self):
        hooks.poll()
        _libc_with_gil.pthread_mutex_lock(self._mutex)
        _libc_with_gil.pthread_mutex_unlock(self._mutex)
        check()
        if is_done := self.is_done:
            torch.ops.fake.wait_on_host(self._end, True)
        return is_done or time.monotonic() > self.deadline

    def wait(self):
        check()
        if not self.is_done and time.monotonic() > self.deadline:
            raise dist.DistBackendError("NCCL operation timed out")
        torch.ops.fake.wait(fake_cuda.current_stream().stream_id, self._end)


class ProcessGroupNCCL:
    @staticmethod
    def Options():
        return SimpleNamespace(config=SimpleNamespace())

    def __init__(self, store, rank, size, options):
        self._store, self._rank, self._size = store, rank, size
        self._mutex, self._stream = ctypes.create_string_buffer(64), queue.Queue()
        self._connected, self._is_aborted, self._is_in_call = set(), False, False
        self._stream_id = fake_cuda.NCCL_STREAMS[len(communicators) % len(fake_cuda.NCCL_STREAMS)]
        communicators.append(size)
        threading.Thread(target=self._run_kernels, daemon=True).start()

    def eager_connect_single_device(self, device):
        hooks.connect()
        self._place = f"{os.environ.get('NCCL_HOSTID')} {fake_cuda.visible()[device.index]}"
        if self._rank == 0:
            self._store.set("0", tempfile.mkdtemp(prefix="nccl-", dir=os.environ.get("FAKE_NCCL_FOLDER")))
        self._folder = Path(self._store.get("0").decode())

    def allreduce(self, tensors):
        (tensor,) = tensors

        def add(read):
            host(tensor).copy_(sum(read(rank) for rank in range(self._size)).view_as(tensor))

        return self._call("ring" if tensor.nbytes >> 16 else "tree", "all_reduce", tensor, [tensor], tensor, add)

    def broadcast(self, tensor, root):
        if root == self._rank:
            return self._call("ring", "broadcast", tensor, [tensor], tensor[:0], lambda read: None)
        return self._call("ring", "broadcast", tensor, [tensor[:0]], tensor, lambda read: read(root, into=tensor))

    def alltoall_base(self, into, tensor, into_sizes, sizes):
        def place(read):
            for rank, part in enumerate(into.split(into_sizes) if into_sizes else into.chunk(self._size)):
                read(rank, into=part)

        parts = tensor.split(sizes) if sizes else tensor.chunk(self._size)
        return self._call("p2p", "all_to_all", tensor, parts, into, place)

    def _allgather_base(self, into, tensor):
        def place(read):
            for rank, part in enumerate(into.chunk(self._size)):
                read(rank, into=part)

        return self._call("ring", "all_gather", tensor, [tensor], into, place)

    def abort(self):
        _require(not self._is_in_call, "an abort while another thread is in a call")
        _libc.pthread_mutex_lock(self._mutex)
        try:
            self._is_aborted = True
            self._stream.put(None)
            hooks.abort()
            check()
        finally:
            _libc.pthread_mutex_unlock(self._mutex)

    def _call(self, algorithm, kind, tensor, parts, output, finish):
        """`parts` is what this rank sends: one for each rank, or one for all. `finish` reads what it receives."""
        check()
        if not all(each.is_cuda and each.is_contiguous() for each in (tensor, output)):
            raise ValueError("Tensors must be CUDA and dense")
        if self._is_aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        self._is_in_call = True
        try:
            hooks.call(kind)
            self._connect(algorithm)
        finally:
            self._is_in_call = False
        collectives.append((kind, tensor.nbytes))
        fake = torch.ops.fake
        fake.wait(self._stream_id, fake.record(fake_cuda.current_stream().stream_id))
        fake.launch(self._stream_id, kind, tensor.detach(), output.detach())
        fake_cuda.in_flight.add(work := _Work(self._mutex, fake.record(self._stream_id)))
        self._stream.put((work, kind, parts, output, finish))
        return work

    def _connect(self, algorithm):
        if not self._connected:
            if len(set(self._meet("init"))) < self._size:
                raise dist.DistBackendError("NCCL error\nLast error:\nDuplicate GPU detected")
            self._connected = {"init", "ring", "tree"} if os.environ.get("NCCL_RUNTIME_CONNECT") == "0" else {"init"}
        if algorithm not in self._connected:
            self._meet(algorithm)
            self._connected.add(algorithm)

    def _meet(self, name):
        self._post(f"{name}-{self._rank}", self._place.encode())
        paths = [self._folder / f"{name}-{rank}" for rank in range(self._size)]
        deadline = time.monotonic() + self._connect_timeout_s()
        while not all(map(Path.exists, paths)):
            if time.monotonic() > deadline:
                raise dist.DistBackendError("NCCL timeout in: ProcessGroupNCCL.cpp")
            time.sleep(0.002)
        return [path.read_text() for path in paths]

    def _connect_timeout_s(self):
        return float(os.environ.get("TORCH_NCCL_NONBLOCKING_TIMEOUT", 1800))

    def _post(self, name, *contents):
        with (unfinished := self._folder / f".{name}").open("wb") as file:
            file.writelines(contents)
        unfinished.rename(self._folder / name)

    def _run_kernels(self):
        number, posted = 0, []
        while kernel := self._stream.get():
            number += 1
            self._run_kernel(number, posted, *kernel)
            del kernel  # Or its tensors would count as allocated until the next.

    def _run_kernel(self, number, posted, work, kind, parts, output, finish):
        label, earlier = kind.encode().ljust(16), posted.copy()
        to_all = kind != "all_to_all"
        if not (self._is_aborted or fake_cuda.state.error or fake_cuda.hung.is_set()):
            posted[:] = [f"{number}-{self._rank}-{0 if to_all else rank}" for rank in range(len(parts))]
            for name, part in zip(posted, parts, strict=True):
                self._post(name, label, _bytes_of(part))
        paths = [self._folder / f"{number}-{rank}-{0 if to_all else self._rank}" for rank in range(self._size)]
        torn = self._folder / f"{number}-torn"
        while not ((is_whole := all(map(Path.exists, paths))) or self._is_aborted or self._is_passed(torn)):
            time.sleep(0.0003)

        def read(rank, into=None):
            into = torch.empty_like(output, device="cpu") if into is None else into
            with paths[rank].open("rb") as file:
                is_alike = file.read(16) == label and file.readinto(_bytes_of(into)) == into.nbytes and not file.read(1)
            _require(is_alike, f"ranks {rank} and {self._rank} are in different collectives")
            return into

        if self._is_aborted:
            torn.touch()
            _bytes_of(output).fill(0xFF)
        elif not is_whole or torn.exists():
            _bytes_of(output).fill(_STALE_BYTE)
            got_stale_bytes.set()
        else:
            finish(read)
            for name in earlier:  # Every rank has begun this collective, so it has read the last.
                (self._folder / name).unlink()
        fake_cuda.in_flight.discard(work)
        work.is_done = True

    def _is_passed(self, torn):
        """Whether an aborted peer has let this rank's kernel through. A kernel that never began stays where it is."""
        return torn.exists() and not fake_cuda.hung.is_set()


class ProcessGroupNCCL2(ProcessGroupNCCL):
    """It connects in its constructor, and one timeout bounds both that and every collective."""

    def __init__(self, store, rank, size, options, device_id=None):
        super().__init__(store, rank, size, options)
        self._timeout, self._device = (
            options._timeout,
            device_id or torch.device("cuda", rank % len(fake_cuda.visible())),
        )
        try:
            super().eager_connect_single_device(self._device)
            self._connect("init")
        except Exception:
            self.abort()
            raise

    def eager_connect_single_device(self, device):
        if device != self._device:
            raise RuntimeError(f"the process group is bound to device {self._device}")

    def set_timeout(self, timeout):
        self._timeout = timeout

    def _call(self, *collective):
        work = super()._call(*collective)
        work.deadline = time.monotonic() + self._timeout.total_seconds()
        return work

    def _connect_timeout_s(self):
        return self._timeout.total_seconds()


def _bytes_of(tensor):
    return host(tensor.detach()).reshape(-1).view(torch.uint8).numpy()


class ProcessGroupGloo(dist.ProcessGroupGloo):
    """The Gloo of a CUDA build takes tensors on the device too."""

    def allreduce(self, tensors):
        return super().allreduce(list(map(host, tensors)))

    def broadcast(self, tensor, root):
        return super().broadcast(host(tensor), root)

    def alltoall_base(self, into, tensor, *sizes):
        return super().alltoall_base(host(into), host(tensor), *sizes)

    def _allgather_base(self, into, tensor):
        return super()._allgather_base(host(into), host(tensor))


class _DefaultGroup(dist.ProcessGroup):
    """What a script gets for `init_process_group("nccl")`: enough for DDP, with blocking collectives over Gloo."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = ProcessGroupGloo(store, rank, size, timeout)

    def allreduce(self, tensors, options=None):
        return self._finish(self._gloo.allreduce(tensors), tensors)

    def broadcast(self, tensors, options):
        return self._finish(self._gloo.broadcast(tensors[0], options.rootRank), tensors)

    def allgather(self, into, tensors, options=None):
        return self._finish(self._gloo.allgather([list(map(host, into[0]))], [host(tensors[0])]), into[0])

    def getBackendName(self):
        return "stand_in"

    def _finish(self, work, result):
        work.wait()
        (future := torch.futures.Future()).set_result(result)
        return torch._C._distributed_c10d._create_work_from_future(future)


def _init_process_group(backend=None, *arguments, stock=dist.init_process_group, **options):
    if backend == "nccl":
        dist.Backend.register_backend(backend := "stand_in", _DefaultGroup, devices=["cuda"])
    return stock(backend, *arguments, **options)


def install():
    dist.init_process_group = _init_process_group
    dist.is_nccl_available = lambda: True
    is_new = torch.__version__ >= "2.16" or os.environ.get("FAKE_NCCL2")
    dist.ProcessGroupNCCL = ProcessGroupNCCL2 if is_new else ProcessGroupNCCL
    dist.ProcessGroupNCCL2, dist.ProcessGroupGloo = ProcessGroupNCCL2, ProcessGroupGloo
