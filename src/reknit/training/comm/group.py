"""A set of members, and the collectives among them. Any thread can abort it, and then every wait in it ends."""

import contextlib
import struct
import threading
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch
from torch import Tensor

from reknit.core.effects import GroupBroken
from reknit.core.messages import Directive
from reknit.training import failpoints
from reknit.training.comm import nccl, teardown
from reknit.training.comm.backend import Backend, Collective, in_brief
from reknit.training.comm.gloo import Gloo, Transfers, gather
from reknit.training.comm.store import GroupStore
from reknit.training.failpoints import Failpoint
from reknit.training.process.client import Client
from reknit.training.process.status import Status

T = TypeVar("T")

_HEADER = struct.Struct("<II")
"""Of each member's part in an exchange: its length, and a checksum of the round's label and the topic."""
_HOST = torch.device("cpu")
_LARGEST_MESH = 4
"""Up to this size, small messages go straight from each member to each."""
_SMALL_SUM_BYTES = 1 << 10


class Summand(NamedTuple):
    """A flat tensor of floats on the CPU, which is the start of a longer `memory`."""

    tensor: Tensor
    memory: Tensor


class Group:
    """Gloo carries every tensor, except that NCCL carries those on the worker's GPU after `connect_device`.

    The group marks its own waits in the worker's `status`.
    """

    def __init__(self, client: Client, directive: Directive, device: torch.device, status: Status) -> None:
        self.generation = directive.generation
        self.members = directive.group
        self.rank = directive.group.index(client.worker)
        self.size = len(directive.group)
        self.device = device
        self.label = ""
        """The newest round's label. If labels differ, `exchange` raises, so that no member misreads another's bytes."""
        self.aborted = False
        self.failure: str | None = None
        """The first error, if it came before the abort."""
        self.is_quiet = True
        """After `close`: no collective can still write to its tensors."""
        self._status = status
        self.welcome = client.welcome
        self._breaks = directive.breaks
        self._store = GroupStore(client, directive.generation)
        self._backends: dict[torch.device, Backend] = {}
        self._works: list[tuple[Backend, Any]] = []
        """Collectives under way."""
        self._transfers: list[Any] = []
        """Sends and receives that nothing waits for yet."""
        self._device_collectives = 0
        self._part_size = 256
        self._changed = threading.Condition()
        """Guards `aborted`, and is notified on an abort and when a backend has connected or failed to."""

    def connect(self) -> None:
        if self.size > 1:
            self._add(_HOST, Gloo(self._store, self.rank, self.size, self.welcome, self._breaks))
        self.check()

    def connect_device(self, *, uses_all_to_all: bool) -> None:
        """Add NCCL if every member can use it and wants to. Members that differ find that out later, over Gloo."""
        wants_nccl = nccl.is_wanted(self.welcome.backend, self.device, self.size)
        wishes, uses = zip(*self.exchange("backend", (wants_nccl, uses_all_to_all), tuple[bool, bool]), strict=True)
        if all(wishes):
            backend = nccl.Nccl(self._store, self.rank, self.size, self.device, uses_all_to_all=any(uses))
            self._add(self.device, backend)

    def abort(self) -> None:
        with self._changed:
            if not self.aborted:
                self.aborted = True
                for backend in self._backends.values():
                    backend.abort()
                self._changed.notify_all()

    @teardown.optional_at_exit()
    def close(self) -> None:
        """Abort, and give up the backends."""
        self.abort()
        self._bundle_transfers()
        for backend in self._backends.values():
            self.is_quiet &= backend.close([work for owner, work in self._works if owner is backend])
        self._backends = {}
        self._works = []
        self._count_device_collectives(0)

    def close_device(self) -> None:
        """Give up NCCL and its memory, while no collective is under way."""
        with self._changed:
            backend = self._backends.pop(self.device, None) if self.device != _HOST else None
        if backend:
            backend.abort()
            backend.close([])

    @property
    def is_broken(self) -> bool:
        return self.aborted or self.failure is not None

    def note_progress(self) -> None:
        """For a long exchange to call now and then, so that it is not taken for a hang."""
        self._status.update()

    def check(self) -> None:
        if self.is_broken:
            raise GroupBroken(self.failure)

    def fail(self, failure: str | None) -> None:
        """For a `GroupBroken` that cannot be passed on at once. The next `check` raises it."""
        if not self.is_broken:
            self.failure = failure or "a collective was given up"

    def all_reduce(self, tensor: Tensor) -> None:
        """Begin to sum `tensor` in place. Like the four methods that follow, this never raises: `wait` does."""
        failpoints.reach(Failpoint.ALL_REDUCE)
        self._start(tensor, lambda group: group.allreduce([_real(tensor)]))

    def broadcast(self, tensor: Tensor, root: int) -> None:
        data = _bytes(tensor)  # An error in this is no failure of the group's, so it must come before `_start`.
        self._start(tensor, lambda group: group.broadcast(data, root))

    def all_to_all(self, into: Tensor, tensor: Tensor, into_sizes: list[int], sizes: list[int]) -> object:
        """Like `all_gather`, this returns a handle for `wait_for`."""
        return self._start(tensor, lambda group: group.alltoall_base(_real(into), _real(tensor), into_sizes, sizes))

    def all_gather(self, into: Tensor, tensor: Tensor) -> object:
        if self.size == 1:
            into.copy_(tensor)
            return None
        whole = _bytes(into)
        own = _bytes(tensor)
        return self._start(tensor, lambda group: group._allgather_base(whole, own))

    def copy_to(self, tensor: Tensor, source: int, receivers: list[int]) -> None:
        """Begin to copy a tensor from rank `source` to `receivers`.

        For a tensor on the CPU, only those members call this. For one on a GPU all do, since NCCL would have to
        connect each pair first.
        """
        if tensor.is_cuda or len(receivers) == self.size - 1:
            self.broadcast(tensor, source)
            return
        gloo = self._backends[_HOST]
        data = [_bytes(tensor)]
        with self._noting_failure():
            if self.rank == source:
                self._transfers += gloo.start(lambda group: [group.send(data, rank, 0) for rank in receivers])
            else:
                self._transfers.append(gloo.start(lambda group: group.recv(data, source, 0)))

    def wait(self) -> None:
        """Return once all that was begun has finished, on the device too, with no abort asked meanwhile.

        What came over NCCL may still be garbage, so nothing may be kept before a `confirm` or a `commit`.
        """
        failpoints.reach(Failpoint.WAIT)
        self._bundle_transfers()
        self._finish(0)
        self.check()
        self._count_device_collectives(0)

    def confirm(self) -> None:
        """As `wait`, and then hear over Gloo that every member has done so too.

        An aborted NCCL kernel skips its copy, but still tells its neighbour that the data has come. So a member whose
        own abort is a little later sees a clean finish, with stale bytes. A member that has aborted never answers here.
        """
        self.wait()
        self.exchange("confirm", None, type(None))

    def wait_for(self, handles: Iterable[object]) -> None:
        """Wait for these collectives alone, while the others go on."""
        wanted = set(map(id, handles))
        self._works.sort(key=lambda entry: id(entry) in wanted)
        self._finish(sum(id(entry) not in wanted for entry in self._works))
        self.check()

    def is_idle(self) -> bool:
        """Whether `wait` would return at once. This neither waits nor raises."""
        with self._noting_failure():
            while self._works and not self.is_broken and self._works[0][0].is_done(self._works[0][1]):
                del self._works[0]
        return not (self._works or self.is_broken)

    def exchange(self, topic: str, value: T, kind: type[T], summand: Summand | None = None) -> list[T]:
        """Give every member every member's `value`, in rank order. Collectives begun earlier go on meanwhile.

        The `summand` is summed in place, in the same collective if that can be done.
        """
        self.check()
        if self.size == 1:
            return [value]
        payload = msgspec.msgpack.encode(value)
        if summand and 0 < summand.tensor.nbytes <= _SMALL_SUM_BYTES:
            parts = self._swap_with_small_sum(topic, payload, summand.tensor)
        else:
            parts = self._swap_messages(topic, payload, summand)
        return [msgspec.msgpack.decode(part, type=kind) for part in parts]

    def commit(self, flag: bool) -> bool:
        """Return, with whether any member raised the flag, only after every member has entered."""
        teardown.sweep()
        failpoints.reach(Failpoint.COMMIT)
        flag = flag if self.size == 1 else any(part[0] for part in self._swap(bytes([flag])))
        failpoints.reach(Failpoint.COMMITTED)
        return flag

    def _swap_with_small_sum(self, topic: str, payload: bytes, tensor: Tensor) -> list[memoryview]:
        """A sum goes round a ring in many pieces. So a tensor that is hardly larger than a message travels in that."""
        failpoints.reach(Failpoint.ALL_REDUCE)
        parts = self._swap_messages(topic, _bytes(tensor).numpy().tobytes() + payload, None)
        terms = torch.frombuffer(bytearray().join(part[: tensor.nbytes] for part in parts), dtype=tensor.dtype)
        torch.sum(terms.view(self.size, -1), 0, out=tensor)
        return [part[tensor.nbytes :] for part in parts]

    def _swap_messages(self, topic: str, payload: bytes, summand: Summand | None) -> list[memoryview]:
        """All members send parts of one size, since Gloo aborts the process otherwise. That grows until all fit."""
        label = zlib.crc32(f"{self.label}/{topic}".encode())
        message = _HEADER.pack(len(payload), label) + payload
        while True:
            part = message[: self._part_size].ljust(self._part_size)
            parts = self._swap_and_sum(part, summand) if summand else self._swap(part)
            summand = None
            lengths, labels = zip(*map(_HEADER.unpack_from, parts), strict=True)
            if set(labels) != {label}:
                raise GroupBroken("members disagree on what comes next")
            if (needed := _HEADER.size + max(lengths)) <= self._part_size:
                break
            self._part_size = 1 << needed.bit_length()
        # One long message should not make every later one long.
        self._part_size = min(self._part_size, 1 << 13)
        return [part[_HEADER.size : _HEADER.size + length] for part, length in zip(parts, lengths, strict=True)]

    def _swap(self, part: bytes) -> list[memoryview]:
        """Give every member every member's `part`. Nobody has them all before everybody has sent its own.

        A full mesh takes one hop, but its messages grow with the square of the size. So a large group goes through
        rank 0, which takes two messages for each member.
        """
        received = bytearray(len(part) * self.size)
        earlier = len(self._works)
        is_mesh = self.size <= _LARGEST_MESH
        into = torch.frombuffer(received, dtype=torch.uint8)
        sent = torch.frombuffer(bytearray(part * self.size if is_mesh else part), dtype=torch.uint8)
        if is_mesh:
            self.all_to_all(into, sent, [], [])
        else:
            self._start(sent, gather([] if self.rank else list(into.chunk(self.size)), sent))
            self._finish(earlier)
            self.broadcast(into, 0)
        self._finish(earlier)
        return _in_parts(received, len(part))

    def _swap_and_sum(self, part: bytes, summand: Summand) -> list[memoryview]:
        """Each member's bytes have a slot after the tensor, one in each element. To those, the others add zeros."""
        tensor, memory = summand
        start = len(tensor)
        if (stop := start + self.size * len(part)) > len(memory):
            self.all_reduce(tensor)
            return self._swap(part)
        slots = bytearray(stop - start)
        slots[self.rank * len(part) : (self.rank + 1) * len(part)] = part
        octets = torch.frombuffer(slots, dtype=torch.uint8)
        numbers = memory[start:stop].copy_(octets)  # Even bfloat16 holds every byte exactly.
        earlier = len(self._works)
        self.all_reduce(memory[:stop])
        self._finish(earlier)
        octets.copy_(numbers)
        return _in_parts(slots, len(part))

    def _add(self, device: torch.device, backend: Backend) -> None:
        """Connect a backend in a thread, which is left behind if a peer dies at the wrong moment."""
        ended: list[Backend] = []

        def connect() -> None:
            failpoints.reach(Failpoint.CONNECT, backend)
            with self._noting_failure(Exception):
                backend.connect()
            with self._changed:
                ended.append(backend)
                self._changed.notify_all()

        with self._changed:
            self.check()
            self._backends[device] = backend
            teardown.in_background(connect, backend.connect_timeout_s)
            self._changed.wait_for(lambda: ended or self.aborted)
        self.check()

    def _start(self, tensor: Tensor, collective: Collective) -> object:
        backend = self._backends.get(tensor.device) or self._backends.get(_HOST)
        entry = None
        if backend is not None and not self.is_broken:
            try:
                self._works.append(entry := (backend, backend.start(collective)))
            except RuntimeError as error:
                self.fail(in_brief(error))
            if tensor.is_cuda:
                self._count_device_collectives(self._device_collectives + 1)
        return entry

    def _finish(self, first: int) -> None:
        """Wait for the collectives from the `first` on. One that has ended counts, even if an abort has come since."""
        if len(self._works) == first:
            self.check()  # They could not even be started.
            return
        with self._status.waiting():
            while len(self._works) > first:
                backend, work = self._works[first]
                try:
                    if not self.failure and backend.poll(work):
                        del self._works[first]
                        continue
                except RuntimeError as error:
                    self.fail(in_brief(error))
                self.check()

    def _bundle_transfers(self) -> None:
        if self._transfers:
            self._works.append((self._backends[_HOST], Transfers(self._transfers)))
            self._transfers = []

    def _count_device_collectives(self, count: int) -> None:
        if count != self._device_collectives:
            self._device_collectives = count
            self._status.update(collectives=count)

    @contextlib.contextmanager
    def _noting_failure(self, kind: type[Exception] = RuntimeError) -> Iterator[None]:
        try:
            yield
        except kind as error:
            self.fail(in_brief(error))


def _in_parts(data: bytearray, size: int) -> list[memoryview]:
    whole = memoryview(data)
    return [whole[start : start + size] for start in range(0, len(data), size)]


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _bytes(tensor: Tensor) -> Tensor:
    return (tensor if tensor.dim() else tensor[None]).view(torch.uint8)
