"""One turn's members, and the collectives among them. Any thread can abort it, and then every wait in it ends."""

import contextlib
import re
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec
import torch
from torch import Tensor

from reknit.core.messages import Order
from reknit.training import disposal, gloo, nccl
from reknit.training.link import Link
from reknit.training.solo import SoloLink
from reknit.training.store import TurnStore

T = TypeVar("T")

_HEADER = struct.Struct("<I16s")
"""Of each member's part in an exchange: its length, and what the member takes the exchange to be for."""
_CONNECT_TIMEOUT_S = 2.0
"""Counted from when every member has been heard from, so it is long only for a peer that has just died."""
_QUIET_WAIT_S = 0.005


class GroupBroken(Exception):
    """A peer is at fault, or the coordinator has called the group off. The round can be tried again."""


class Group:
    def __init__(self, link: Link | SoloLink, order: Order, device: torch.device) -> None:
        self.turn, self.members = order.turn, order.group
        self.rank, self.size = order.group.index(link.worker), len(order.group)
        self.aborted = False
        self.is_quiet = True
        self._link, self._device = link, device
        self._connect_timeout_s = (_CONNECT_TIMEOUT_S + self.size / 10) * 2**order.breaks
        backend = link.welcome.backend
        has_nccl = device.type == "cuda" and torch.distributed.is_nccl_available()
        self._uses_nccl = has_nccl and (backend == "nccl" or (backend == "auto" and self.size > 1))
        self._store = TurnStore(link, order.turn)
        self._gloo: Any = None
        self._nccl: Any = None
        self._nccl_abort: threading.Thread | None = None
        self._works: list[tuple[Any, bool]] = []
        """Collectives under way, and whether each is NCCL's."""
        self._transfers: list[Any] = []
        """Sends and receives that nothing waits for yet."""
        self._failure: str | None = None
        self._part_size = 256
        self._lock = threading.Lock()
        self._settled = threading.Event()
        """Connected, failed to, or aborted."""

    def connect(self) -> None:
        if self.size > 1 or self._uses_nccl:
            # In a thread, to be left behind if a peer dies at the wrong moment.
            disposal.in_background(self._connect)
            self._settled.wait()
        self.check()

    def _connect(self) -> None:
        welcome, store = self._link.welcome, self._store
        try:
            # The coordinator's deadline comes first. Gloo's frees what is stranded, and under a long `slow_section`
            # it costs a regroup.
            timeouts_s = self._connect_timeout_s, 2 * welcome.step_timeout_s + 1
            backend = gloo.connect(store, self.rank, self.size, welcome.address, *timeouts_s)
            if welcome.address not in ("127.0.0.1", "::1"):
                gloo.keep_alive(store.own_values, store.peer_values, welcome.heartbeat_timeout_s)
            with self._lock:
                if self.aborted:
                    return
                self._gloo = backend
            if self._uses_nccl:
                self._connect_nccl()
        except Exception as error:
            self._failure = _in_brief(error)
        finally:
            self._settled.set()

    def _connect_nccl(self) -> None:
        backend = nccl.create(self._store, self.rank, self.size)
        try:
            nccl.connect(backend, self._device, lambda: self.aborted)
            with self._lock:
                self.check()
                self._nccl = backend
        except Exception:
            backend.abort()
            raise

    def abort(self) -> None:
        with self._lock:
            if self.aborted:
                return
            self.aborted = True
            if self._gloo is not None:
                gloo.cut(self._store.own_values, self._store.peer_values)
            if self._nccl is not None:
                self._nccl_abort = nccl.abort(self._nccl, self._device)
        self._settled.set()

    def close(self) -> None:
        """Abort, and give up the back ends. Unless `is_quiet`, a collective may still touch its tensors."""
        self.abort()
        if self._nccl_abort:
            self._nccl_abort.join()
        works = [work for work, on_nccl in self._works if not on_nccl]
        deadline = time.monotonic() + _QUIET_WAIT_S
        for work in works:
            with contextlib.suppress(RuntimeError):
                gloo.wait(work, lambda: time.monotonic() > deadline)
        self.is_quiet = all(work.is_completed() for work in works)
        # The thread that drops the last reference waits 10 ms for Gloo's event loop, so it must not be this one.
        remains = [self._transfers, self._works, self._gloo, self._nccl, self._store]
        was_connected = self._gloo is not None
        self._transfers, self._works, self._gloo, self._nccl = [], [], None, None
        if was_connected:
            disposal.discard(remains, once=works)

    def check(self) -> None:
        if self._failure or self.aborted:
            raise GroupBroken(self._failure or "aborted")

    def all_reduce(self, tensor: Tensor) -> None:
        """Begin to sum `tensor` in place. Like the three methods that follow, this never raises: `wait` does."""
        self._start(tensor, lambda backend: backend.allreduce([_real(tensor)]))

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._start(tensor, lambda backend: backend.broadcast(_bytes(tensor), root))

    def all_to_all(self, into: Tensor, tensor: Tensor, into_sizes: list[int], sizes: list[int]) -> None:
        self._start(tensor, lambda backend: backend.alltoall_base(_real(into), _real(tensor), into_sizes, sizes))

    def hand_over(self, tensor: Tensor, source: int, receivers: list[int]) -> None:
        """Begin to copy a CPU tensor from rank `source` to `receivers`. Only those members call this."""
        if len(receivers) == self.size - 1:
            self.broadcast(tensor, source)
            return
        with self._noting_failure():
            if self.rank == source:
                self._transfers += [self._gloo.send([_bytes(tensor)], receiver, 0) for receiver in receivers]
            else:
                self._transfers.append(self._gloo.recv([_bytes(tensor)], source, 0))

    def wait(self) -> None:
        """Return once all that was begun has finished, on the device too, with no abort asked meanwhile."""
        if self._transfers:
            self._works.append((gloo.Transfers(self._transfers), False))
            self._transfers = []
        self._finish(0)
        self.check()

    def exchange(self, topic: str, value: T, kind: type[T]) -> list[T]:
        """Give every member every member's `value`, in rank order. Collectives begun earlier go on meanwhile."""
        self.check()
        if self.size == 1:
            return [value]
        payload, label = msgspec.msgpack.encode(value), topic.encode().ljust(16)
        message = _HEADER.pack(len(payload), label) + payload
        while True:
            parts = self._swap(message[: self._part_size].ljust(self._part_size))
            lengths, labels = zip(*(_HEADER.unpack_from(part) for part in parts), strict=True)
            if set(labels) != {label}:
                raise GroupBroken("members disagree on what comes next")
            if (needed := _HEADER.size + max(lengths)) <= self._part_size:
                break
            self._part_size = 1 << needed.bit_length()
        # One long message should not make every later one long.
        self._part_size = min(self._part_size, 1 << 13)
        bodies = (part[_HEADER.size : _HEADER.size + length] for part, length in zip(parts, lengths, strict=True))
        return [msgspec.msgpack.decode(body, type=kind) for body in bodies]

    def commit(self, flag: bool) -> bool:
        """Return, with whether any member raised the flag, only after every member has entered."""
        disposal.sweep()
        return flag if self.size == 1 else any(part[0] for part in self._swap(bytes([flag])))

    def _swap(self, part: bytes) -> list[memoryview]:
        """Send `part` straight to every member: one hop, where a ring would take one for each member."""
        sent, received = bytearray(part * self.size), bytearray(len(part) * self.size)
        into, tensor = torch.frombuffer(received, dtype=torch.uint8), torch.frombuffer(sent, dtype=torch.uint8)
        earlier = len(self._works)
        self.all_to_all(into, tensor, [], [])
        self._finish(earlier)
        return [memoryview(received)[start : start + len(part)] for start in range(0, len(received), len(part))]

    def _start(self, tensor: Tensor, operation: Callable[[Any], Any]) -> None:
        on_nccl = tensor.device == self._device and self._nccl is not None and tensor.is_cuda
        backend = self._nccl if on_nccl else self._gloo
        if self.aborted:
            self._failure = self._failure or "aborted"
        elif backend is not None and not self._failure:
            with self._noting_failure():
                self._works.append((operation(backend), on_nccl))

    def _finish(self, first: int) -> None:
        """Wait for the collectives from the `first` on."""
        while len(self._works) > first and not self._failure:
            work, on_nccl = self._works[first]
            with self._noting_failure():
                (nccl if on_nccl else gloo).wait(work, lambda: self.aborted)
                if not work.is_completed():
                    raise GroupBroken("aborted")
                del self._works[first]
        if self._failure:
            raise GroupBroken(self._failure)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._failure = self._failure or _in_brief(error)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)


def _in_brief(error: Exception) -> str:
    """Gloo's errors open with a path in its source, and close with advice. NCCL's close with their cause."""
    text = str(error).rpartition("Last error:\n")[2].strip() or str(error)
    return re.sub(r"^\[.*?\] *", "", text.partition("\n")[0]).partition(". This is")[0][:200] or repr(error)
