"""Copies the state from one member to the joiners, in little more memory than the state itself needs.

The structure goes first, then the tensors on the CPU one by one, then those on the GPU. These are packed into chunks,
broadcast, and unpacked straight into the places where they will be used. A module's tensors that the joiners
already have, such as a frozen base model, do not travel. A hidden join leaves the large tensors for later.
"""

import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import torch
from msgspec import msgpack
from torch import Tensor, nn
from torch.optim import Optimizer

from reknit.core.effects import GroupBroken, StateInfo, Transfer
from reknit.core.timings import Timings
from reknit.errors import UsageError
from reknit.system import sources
from reknit.training import failpoints
from reknit.training.comm.group import Group
from reknit.training.data import same_data
from reknit.training.failpoints import Failpoint
from reknit.training.process import tuning
from reknit.training.process.crashes import MismatchNote
from reknit.training.process.same_code import require_same_code
from reknit.training.state.checksums import checksums
from reknit.training.state.compatibility import first_difference
from reknit.training.state.loading import keeps_tensors
from reknit.training.state.serialize import flatten_state, unflatten_state
from reknit.training.state.tracked import TrackedObjects
from reknit.training.state.training_state import TrainingState, assign
from reknit.training.tensors import byte_chunks, copy_all, identity, is_plain, memory_of, strides_when_dense, tensors_in
from reknit.training.warn import WarnOnce

T = TypeVar("T")

LARGE_BYTES = 64 << 10
LEAST_HIDDEN_BYTES = 16 << 20
"""Less than this travels so quickly that the joiner's idle step would cost more."""
_CHUNK_BYTES, _PIECE_BYTES, _LATER_PIECE_BYTES = 64 << 20, 1 << 20, 4 << 20
_SAMPLED = 64
_QUICK_S = 0.1
_COPIES_AT_A_JOIN = 8
"""Of the weights: what arrives, with an optimizer's moments, and then a step's gradients and temporaries."""


class LeftOut(NamedTuple):
    """The tensors that a hidden join copies later, straight from and into the places where they are used."""

    transfer: "_Transfer"
    tensors: list[Tensor]

    def copy(self) -> None:
        self.transfer.copy_in_place(self.tensors)


def copy_state(
    group: Group, state: TrainingState, effect: Transfer, warn: WarnOnce
) -> tuple[StateInfo | None, LeftOut | None]:
    """Every member calls this. A joiner gets back the `info` of the source."""
    transfer = _Transfer(group, effect.source, effect.joiners)
    worker = group.members[group.rank]
    info = None
    if worker == effect.source:
        content: dict[str, Any] = state.capture(effect.info) | {
            "settings": state.terms.of_this_run,
            "info": msgpack.encode(effect.info),
            "sources": sources.note_imported() | group.welcome.sources,
            "timings": msgpack.encode(state.timings),
        }
        later = transfer.send(content, state.tracked, may_hide=effect.may_hide)
    elif worker in effect.joiners:
        content, later = transfer.receive(state, warn)
        # On a CPU the number of threads changes the bits of an update, and replicas must not drift.
        state.restore(content, same_threads=group.device.type == "cpu")
        info = msgpack.decode(content["info"], type=StateInfo)
        assign(state.timings, msgpack.decode(content["timings"], type=Timings))
    else:
        later = transfer.stand_by()
    return info, None if later is None else LeftOut(transfer, later)


def warm_up(state: TrainingState, device: torch.device) -> None:
    """For a joiner. Code and memory are several times slower at their first use, for which members would wait."""
    _, tensors = unflatten_state(flatten_state(state.capture(StateInfo()))[0])
    if device.type == "cpu":
        tuning.touch_memory(_COPIES_AT_A_JOIN * sum(tensor.nbytes for tensor in tensors))


class _Plan(NamedTuple):
    """Tensors are known by their numbers in `flatten_state`, and sizes are in bytes."""

    on_host: int = 0
    on_device: int = 0
    """`on_host` and `on_device` cover the tensors that travel now."""
    later: tuple[int, ...] = ()
    later_on_device: tuple[int, ...] = ()
    """The sizes of the tensors on a GPU that travel later."""


class _Transfer:
    """`send`, `receive` and `stand_by` return this member's tensors for `copy_in_place`, if any are left out."""

    def __init__(self, group: Group, source: int, joiners: tuple[int, ...]) -> None:
        self._group = group
        self._source = group.members.index(source)
        self._receivers = list(map(group.members.index, joiners))

    def send(self, content: dict[str, Any], tracked: TrackedObjects, *, may_hide: bool) -> list[Tensor] | None:
        structure, tensors = flatten_state(content)
        self._share("structure", len(structure))
        self._move(torch.frombuffer(bytearray(structure), dtype=torch.uint8), wait=True)
        of_modules = (each for name in tracked.of_type(nn.Module) for each in content["state"][name].values())
        equal = self._find_equal(_among(tensors, of_modules))
        later = {at: each for at, each in _find_large(tensors, tracked).items() if at not in equal} if may_hide else {}
        later = later if sum(each.nbytes for each in later.values()) >= LEAST_HIDDEN_BYTES else {}
        now = [each for at, each in enumerate(tensors) if at not in equal and at not in later]
        on_device = [tensor for tensor in now if tensor.is_cuda]
        device_bytes = sum(tensor.nbytes for tensor in on_device)
        host_bytes = sum(tensor.nbytes for tensor in now) - device_bytes
        sizes = tuple(each.nbytes for each in later.values() if each.is_cuda)
        self._share("plan", _Plan(host_bytes, device_bytes, tuple(later), sizes))
        self._move_on_host(now, host_bytes)
        for chunk, pieces in zip(self._chunks(device_bytes), byte_chunks(on_device, _CHUNK_BYTES), strict=True):
            copy_all(torch.split(chunk, list(map(len, pieces))), pieces)
            self._move_chunk(chunk)
        return list(later.values()) or None

    def receive(self, state: TrainingState, warn: WarnOnce) -> tuple[dict[str, Any], list[Tensor] | None]:
        structure = bytearray(self._share("structure", 0))
        self._move(torch.frombuffer(structure, dtype=torch.uint8), wait=True)
        content, blanks = unflatten_state(structure)
        self._require_same_settings(state, content, warn)
        targets = state.find_own(content)
        own = {at: targets[blank] for at, blank in enumerate(blanks) if blank in targets}
        equal = self._find_equal(own)
        plan = self._share("plan", _Plan())
        if not_now := equal.union(plan.later):
            kept = [own.get(at, blank) if at in not_now else blank for at, blank in enumerate(blanks)]
            content, blanks = unflatten_state(structure, kept)
        # If the source dies, a job that has yet to train may start from this worker's own state.
        content, tensors = state.allocate(structure, content, blanks, free_old=content["round"] > 0)
        now = [each for at, each in enumerate(tensors) if at not in not_now]
        self._move_on_host(now, plan.on_host)
        on_device = [tensor for tensor in now if tensor.is_cuda]
        for chunk, pieces in zip(self._chunks(plan.on_device), byte_chunks(on_device, _CHUNK_BYTES), strict=True):
            self._move_chunk(chunk)
            copy_all(pieces, torch.split(chunk, list(map(len, pieces))))
        return content, [tensors[at] for at in plan.later] or None

    def stand_by(self) -> list[Tensor] | None:
        """A member that neither sends nor receives still has its part in a broadcast."""
        self._share("structure", 0)
        self._find_equal({})
        plan = self._share("plan", _Plan())
        self._move_on_host([], plan.on_host)
        for chunk in self._chunks(plan.on_device):
            self._move_chunk(chunk)
        scratch = next(self._chunks(max(plan.later_on_device, default=0)), None)
        pieces = (piece for size in plan.later_on_device for piece in _sizes_of_pieces(size))
        return [cast(Tensor, scratch)[:size] for size in pieces] if plan.later else None

    def copy_in_place(self, tensors: list[Tensor]) -> None:
        """Only a joiner waits. Its progress shows that the job has not hung. A failure shows in the next `wait`."""
        try:
            self._group.exchange("weights", 0, int)  # Without the weights, a joiner may have taken another branch.
            for tensor in tensors:
                flat = memory_of(tensor)
                for piece in flat.split((_CHUNK_BYTES if flat.is_cuda else _LATER_PIECE_BYTES) // flat.itemsize):  # type: ignore[no-untyped-call]
                    self._move(piece, wait=self._group.rank in self._receivers)
        except GroupBroken as error:
            self._group.fail(error.failure)

    def _find_equal(self, tensors: dict[int, Tensor]) -> set[int]:
        """Those that every joiner has as the source has them. A few elements rule out most of the others quickly."""
        equal = set(tensors)
        for topic, pick in (("samples", _sample), ("whole", lambda tensor: tensor)):
            own = checksums({at: pick(tensors[at]) for at in equal})
            sums = self._group.exchange(topic, own, dict[int, int])
            wanted = sums[self._source]
            held = [sums[rank] for rank in self._receivers]
            equal = {at for at in equal if at in wanted and all(each.get(at) == wanted[at] for each in held)}
            self._group.note_progress()
        return equal

    def _require_same_settings(self, state: TrainingState, content: dict[str, Any], warn: WarnOnce) -> None:
        settings = state.terms
        own = settings.fixed | settings.of_this_run
        theirs = content["fixed"] | content["settings"]
        if not settings.allows_changes:
            own |= state.recipe.trainer
            theirs |= content["recipe"]["trainer"]
        there = f"on worker {self._group.members[self._source]}"
        if not (self._group.welcome.is_initial or self._group.welcome.sources):  # Its node is new to the job.
            require_same_code(content["sources"])
        try:
            if difference := first_difference(own, theirs, there):
                is_split = own.get("dataset_length") != theirs.get("dataset_length")
                raise UsageError(f"{difference}. {same_data.NO_SPLIT}" if is_split else difference)
            same_data.require_same(settings.data_fingerprint, content["data_fingerprint"], there, warn)
        except UsageError as error:
            error.add_note(MismatchNote("Every worker must run the same script with the same settings and data."))
            raise

    def _share(self, topic: str, value: T) -> T:
        """Returns the source's `value`."""
        return self._group.exchange(topic, value, type(value))[self._source]

    def _move_on_host(self, tensors: list[Tensor], size: int) -> None:
        """All members meet after each stretch, so that a slow link is no hang, and no bystander's wait times out."""
        on_host = (memory_of(tensor).cpu() for tensor in tensors if tensor.numel() and not tensor.is_cuda)
        pieces = (piece for flat in on_host for piece in torch.split(flat, _PIECE_BYTES // flat.element_size()))
        moved = 0
        stretch = _PIECE_BYTES
        while moved < size:
            began = time.monotonic()
            goal = moved + stretch
            while moved < goal and (piece := next(pieces, None)) is not None:
                self._move(piece, wait=False)
                moved += piece.nbytes
            self._group.wait()
            is_quick = time.monotonic() - began < _QUICK_S
            # Tensors that are not dense are sent from copies, which add up. So a stretch has a limit.
            wish = min(4 * stretch, _CHUNK_BYTES) if is_quick else max(stretch // 2, _PIECE_BYTES)
            moved_by_rank, wishes = zip(*self._group.exchange("stretch", (moved, wish), tuple[int, int]), strict=True)
            moved = moved_by_rank[self._source]
            stretch = min(wishes)
            self._group.note_progress()

    def _move_chunk(self, chunk: Tensor) -> None:
        """Each is confirmed by itself, since a joiner unpacks it over weights that the job may yet start from."""
        self._move(chunk, wait=False)
        self._group.confirm()
        self._group.note_progress()

    def _move(self, tensor: Tensor, *, wait: bool) -> None:
        self._group.copy_to(tensor, self._source, self._receivers)
        failpoints.reach(Failpoint.TRANSFER, tensor)
        if wait:
            self._group.wait()
            self._group.note_progress()

    def _chunks(self, size: int) -> Iterator[Tensor]:
        """The same memory again and again, until it has added up to `size` bytes."""
        memory = torch.empty(min(size, _CHUNK_BYTES), dtype=torch.uint8, device=self._group.device)
        for start in range(0, size, _CHUNK_BYTES):
            yield memory[: size - start]


def _among(tensors: list[Tensor], wanted: Iterable[Any]) -> dict[int, Tensor]:
    """Those of `tensors` that have their memory in common with one that is `wanted`, by their numbers."""
    identities = {identity(each) for each in wanted if type(each) in (Tensor, nn.Parameter) and is_plain(each)}
    return {at: each for at, each in enumerate(tensors) if identity(each) in identities}


def _find_large(tensors: list[Tensor], tracked: TrackedObjects) -> dict[int, Tensor]:
    """The weights and optimizer states that are worth a message of their own, and can be sent from where they are.

    A joiner loads the state before these have arrived, so its load must neither copy nor read them. State that is not
    on its parameter's device, as paged state is not, would be copied.
    """
    optimizers = tracked.of_type(Optimizer).values()
    if not all(map(keeps_tensors, optimizers)):
        return {}
    states = [
        tensor
        for optimizer in optimizers
        for parameter, state in optimizer.state.items()
        for tensor in tensors_in(state)
        if not isinstance(parameter, Tensor) or tensor.device == parameter.device
    ]
    live = _among(tensors, [*tracked.index().parameters, *states])
    return {
        at: each
        for at, each in live.items()
        if each.nbytes >= LARGE_BYTES and each.stride() == strides_when_dense(each)
    }


def _sample(tensor: Tensor) -> Tensor:
    return memory_of(tensor)[:: tensor.numel() // _SAMPLED + 1]


def _sizes_of_pieces(size: int) -> Iterator[int]:
    return (min(size - start, _CHUNK_BYTES) for start in range(0, size, _CHUNK_BYTES))
