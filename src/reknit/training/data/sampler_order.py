"""Draws each epoch's batches from a DataLoader's sampler, alike on every worker and whenever that worker began.

Every worker draws whole epochs. The sampler is left as it was found: what it changes in itself is kept here, and put
in place only for the next epoch's draw. So an epoch can be drawn ahead of time, and drawn again.
"""

import bisect
import copy
import functools
import itertools
import zlib
from array import array
from collections.abc import Iterator, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler

from reknit.core.sampling import Cursor, Purpose, Span, derive_seed
from reknit.errors import UsageError
from reknit.training.data.dealing import DealtEdges
from reknit.training.data.epochs import Call, EpochTaker, unnoted
from reknit.training.data.fetching import FetchTask
from reknit.training.data.orders import EpochOrder
from reknit.training.data.outline import SAMPLER_RULES, Outline
from reknit.training.data.plan import BatchPlan
from reknit.training.data.same_data import spread
from reknit.training.data.sampler_state import Cell, SamplerParts, State, read_again, state_of, write, written
from reknit.training.rng import GENERATORS, fork_rng, generator_state, seed_all
from reknit.training.state.checksums import checksum
from reknit.training.state.objects import Key, read_attributes
from reknit.training.state.progress import Progress
from reknit.training.state.snapshots import THOROUGH, Snapshots, find_changed
from reknit.wording import Message

_ENDLESS_SAMPLES = 1 << 23
_ENDLESS_FACTOR = 4
"""A sampler counts as endless once it is past both: that many samples, and that many times what its lengths say."""
_PROBES = 4096
_LONGEST_LIST, _PIECE = 1 << 29, 1 << 16
_SNAPSHOT = Snapshots(THOROUGH, reads_tensors=True, by_identity=True)
_NUMBERS_OF_WORKERS = ("num_replicas", "world_size", "num_processes")


class _EvenEdges(Sequence[int]):
    def __init__(self, samples: int, batch_size: int) -> None:
        self._samples = samples
        self._edges = range(0, samples + batch_size, batch_size)

    def __len__(self) -> int:
        return len(self._edges)

    def __getitem__(self, position: Any) -> Any:
        return min(self._edges[position], self._samples)


class Batches:
    """The batches of one epoch."""

    def __init__(self, keys: Sequence[Any], edges: Sequence[int], *, is_batched: bool) -> None:
        self._keys = keys
        self._is_batched = is_batched
        self.edges = edges
        """How many samples come before each batch, and lastly how many there are."""

    @classmethod
    def in_order(cls, samples: int, batch_size: int, *, is_batched: bool = True) -> "Batches":
        """These take no memory."""
        return cls(range(samples), _EvenEdges(samples, batch_size), is_batched=is_batched)

    @functools.cached_property
    def fingerprint(self) -> int:
        """Of the order of the samples, however they are cut into batches."""
        return _fingerprint(self._keys)

    def describe(self) -> list[int]:
        """What two workers have in common if they have the same batches."""
        if isinstance(self.edges, _EvenEdges):
            return [self.edges[-1], self.edges[1]]
        return [self.fingerprint, zlib.crc32(array("q", self.edges))]

    def __len__(self) -> int:
        return len(self.edges) - 1

    def samples(self, positions: range) -> range:
        return range(self.edges[positions.start], self.edges[positions.stop])

    def beginning_at(self, sample: int) -> int | None:
        position = bisect.bisect_left(self.edges, sample, hi=len(self))
        return position if position < len(self) and self.edges[position] == sample else None

    def begin_at(self, sample: int) -> int:
        """The batch that has this sample loses those before it. Returns its position."""
        position = bisect.bisect_right(self.edges, sample) - 1
        if self.edges[position] != sample and position < len(self) and self._is_batched:
            self.edges = [sample if at == position else each for at, each in enumerate(self.edges)]
        return position

    def task(self, epoch: int, position: int, seed: int) -> FetchTask:
        """Samples get the seeds that they would without a loader."""
        rows = self.samples(range(position, position + 1))
        if self._is_batched:
            return FetchTask(list(self._keys[rows.start : rows.stop]), [Span(epoch, rows)], seed)
        return FetchTask([self._keys[position]], [Span(epoch, rows[:1])], seed, may_batch=False)


class _DealtBatches(Batches):
    edges: DealtEdges

    def begin_at(self, sample: int) -> int:
        return self.edges.begin_at(sample)

    def task(self, epoch: int, position: int, seed: int) -> FetchTask:
        rows = self.samples(range(position, position + 1))
        return FetchTask([self._keys[at] for at in self.edges.places(position)], [Span(epoch, rows)], seed)


class _Draw(NamedTuple):
    batches: Batches
    after: State
    """What the next epoch starts from."""
    needs_history: bool
    """The sampler has changed more in itself than its generators and its epoch."""


class SamplerOrder(EpochOrder):
    """The positions are the loader's batches, and each is one micro-batch."""

    name = "loader"

    def __init__(self, loader: DataLoader[Any], seed: int, device: torch.device, plan: BatchPlan | None = None) -> None:
        super().__init__(seed)
        self._is_batched = loader.batch_sampler is not None
        self.sampler = loader.batch_sampler if self._is_batched else loader.sampler
        self._dataset = loader.dataset
        self._generator = loader.generator
        self._is_persistent = loader.persistent_workers
        self._device = device
        self._plan = plan
        self._dealing = plan.dealing if plan else None
        for each in (loader.batch_sampler, loader.sampler):
            if isinstance(each, Iterator) and not hasattr(each, "__dict__"):
                raise UsageError(
                    f"the DataLoader's sampler is a {type(each).__name__}, which can be read only once. "
                    "Give it a list, or an object whose __iter__ starts an epoch"
                )
        parts = SamplerParts(self.sampler, self._dataset)
        self.samplers = parts.samplers
        self._generators = parts.generators
        self.takers = [EpochTaker(each) for each in reversed(self.samplers.values()) if EpochTaker.fits(each)]
        cells = [Cell(each, None, generator_state(each)) for each in self._generators.values()]
        self._first = state_of(itertools.chain(cells, *map(_as_only_replica, self.samplers.values())))
        self._states = {0: self._first}
        """What each epoch starts from."""
        self._drawn: dict[int, Batches] = {}
        self._epoch = 0
        """The epoch that the job is in."""
        self._seen: dict[Key, object] = {}
        """The samplers' attributes at the last `move_to`."""
        self._inputs: object = None
        """The dataset's length and the calls of `set_epoch` at the last `move_to`. They decide a draw too."""
        self.is_regular = all(type(each).__module__.startswith("torch.utils.data.") for each in self.samplers.values())

    def as_it_stands(self) -> Batches:
        """For a single pass, in which the epoch is the script's to set."""
        return self._draw(0, self._first, sets_epoch=False).batches

    def move_to(self, progress: Progress, *, is_further_pass: bool) -> None:
        """If the sampler has changed within an epoch, that is drawn again too.

        So if a joiner could not get the same order, that shows at once.
        """
        if is_further_pass:
            return
        epoch, offset = progress.cursor
        if self._dealing and not progress.deals_like_ddp:
            self._dealing = None
            self._drawn = {}
        attributes = {key: each for key, each in read_attributes(self.samplers).items() if type(each) not in GENERATORS}
        attributes["", ""] = self.sampler
        seen, inputs = self._seen, self._inputs
        self._epoch = epoch
        self._seen = _SNAPSHOT(attributes)
        self._inputs = len(self._dataset), repr(self._calls(epoch))  # type: ignore[arg-type]
        changed = [attributes[key] for key in find_changed(seen, self._seen)]
        is_valid = bool(offset) and epoch in self._drawn and not changed and self._inputs == inputs
        self._drawn = {epoch: self._drawn[epoch]} if is_valid else {}
        # What the sampler made from its old attributes, such as a cache, would hide the script's change.
        if epoch not in self._states or not all(_is_number(value, epoch) for value in changed):
            self._states[epoch] = self._catch_up(epoch, progress.sampler_generators)
        self._states = {at: state for at, state in self._states.items() if at in (epoch, epoch + is_valid)}

    def length(self, epoch: int) -> int:
        return self._limited(len(self._of(epoch)))

    def foresee_lengths(self, epochs: int) -> Iterator[int]:
        state = self._first
        length = 0
        try:
            for epoch in range(epochs):
                if not (length and self.is_regular):
                    batches, state, _ = self._draw(epoch, state)
                    length = len(batches)
                yield self._limited(length)
        finally:
            if self.takers and not self.is_regular:  # A sampler may have passed its epoch on to the dataset.
                self._draw(self._epoch, self._first)

    def task(self, piece: list[Span], may_batch: bool) -> FetchTask:
        ((epoch, positions),) = piece
        return self._of(epoch).task(epoch, positions.start, self._seed)

    def position_of(self, cursor: Cursor) -> Cursor:
        batches = self._of(cursor.epoch)
        may_cut = self._plan and self._plan.has_epochs
        position = batches.begin_at(cursor.offset) if may_cut else batches.beginning_at(cursor.offset)
        if position is None or position >= len(batches) or batches.edges[position] != cursor.offset:
            raise UsageError(
                Message(
                    "sampler-changed",
                    "the job has trained on {offset} samples of epoch {epoch}, and none of the DataLoader's batches "
                    "begins there now",
                    SAMPLER_RULES,
                    **cursor._asdict(),
                )
            )
        return Cursor(cursor.epoch, position)

    def cursor_at(self, position: Cursor) -> Cursor:
        return Cursor(position.epoch, position.offset and self._of(position.epoch).edges[position.offset])

    def samples(self, spans: list[Span]) -> list[Span]:
        return [Span(epoch, self._of(epoch).samples(positions)) for epoch, positions in spans]

    def outline(self, spans: list[Span]) -> Outline:
        batches = [(self._of(epoch).edges, at) for epoch, positions in spans for at in positions]
        orders = {epoch: self._of(epoch).fingerprint for epoch, _ in spans}
        return Outline(orders=orders, sizes=[edges[at + 1] - edges[at] for edges, at in batches])

    def note(self, progress: Progress) -> None:
        state = self._states[progress.cursor.epoch]
        progress.sampler_generators = {path: state[id(each), None].content for path, each in self._generators.items()}

    def _of(self, epoch: int) -> Batches:
        """`epoch` is that of `move_to`, or the one after an epoch that has been asked for."""
        if epoch not in self._drawn:
            self.dataset_epochs.set(epoch)
            self._drawn[epoch], self._states[epoch + 1], _ = self._draw(epoch, self._states[epoch])
        return self._drawn[epoch]

    def _limited(self, batches: int) -> int:
        limits = self._dealing or self._plan
        return min(batches, (limits and limits.max_batches) or batches)

    def _catch_up(self, epoch: int, generators: dict[str, str]) -> State:
        """Bring a joiner or a resumed job to `epoch`. A sampler goes through the earlier epochs only if it must."""
        carried = state_of(
            Cell(each, None, generators[path]) for path, each in self._generators.items() if path in generators
        )
        state = self._first
        if epoch and self._draw(epoch, state | carried).needs_history:
            for earlier in range(epoch):
                state = self._draw(earlier, state).after
        return state | carried

    def _draw(self, epoch: int, state: State, *, sets_epoch: bool = True) -> _Draw:
        with fork_rng(self._device), unnoted(), written(state):
            parts = SamplerParts(self.sampler, self._dataset)
            before = parts.read()
            try:
                seed_all(derive_seed(self._seed, Purpose.ORDER, epoch), self._device)
                for taker, (args, kwargs) in self._calls(epoch) if sets_epoch else ():
                    taker.owner.set_epoch(*args, **kwargs)
                told = parts.find_changed(before)
                batches = self._iterate(epoch)
                changed = read_again(parts.find_changed(before))
            finally:
                write(parts.find_changed(before))
        generators = [id(each) for each in self._generators.values()]
        needs_history = any(
            key[0] not in generators and not (key in told and _is_number(cell.content, epoch))
            for key, cell in changed.items()
        )
        return _Draw(batches, state | changed, needs_history)

    def _calls(self, epoch: int) -> list[tuple[EpochTaker, Call]]:
        """A script that passes the step's epoch asks for what reknit does anyway, also for epochs that lie ahead."""
        automatic = []
        scripts = []
        for taker in self.takers:
            if (call := taker.scripts_call) is None or (call and [*call[0], *call[1].values()] == [self._epoch]):
                automatic.append((taker, ((epoch,), dict[str, Any]())))
            elif call:
                scripts.append((taker, call))
        return [*automatic, *scripts]

    def _in_order(self) -> Batches | None:
        """An unshuffled epoch need not be listed."""
        is_plain = type(self.sampler) is BatchSampler and self._is_batched
        inner: Any = self.sampler.sampler if is_plain else None if self._is_batched else self.sampler
        is_distributed = type(inner) is DistributedSampler and not inner.shuffle
        if not (type(inner) is SequentialSampler or is_distributed):
            return None
        size = self.sampler.batch_size if is_plain else 1
        samples = len(inner) - (len(inner) % size if is_plain and self.sampler.drop_last else 0)
        return Batches.in_order(samples, size, is_batched=self._is_batched) if samples else None

    def _iterate(self, epoch: int) -> Batches:
        if self._generator in self._generators.values() and not (self._is_persistent and epoch):
            # A DataLoader takes its processes' seed from the generator first. So the order is plain PyTorch's.
            torch.empty((), dtype=torch.int64, device=self._generator.device).random_(generator=self._generator)
        if dealing := self._dealing:
            order = dealing.order(self.sampler.sampler, epoch)
            return _DealtBatches(order, DealtEdges(len(order), self.sampler.batch_size, dealing.ranks), is_batched=True)
        if (batches := self._in_order()) is not None:
            return batches
        most_samples = max(_ENDLESS_SAMPLES, _ENDLESS_FACTOR * len(self._dataset))  # type: ignore[arg-type]
        keys: list[Any] = []
        edges = [0]
        most_batches = None
        for item in self.sampler:
            if self._is_batched:
                keys += _indices_in(item)
                samples = len(keys)
            else:
                keys.append(item.clone() if isinstance(item, torch.Tensor) else copy.copy(item))
                samples = edges[-1] + _samples_in(item)
            if samples > edges[-1]:  # An empty batch has nothing to train on.
                edges.append(samples)
            if samples > most_samples:
                most_batches = most_batches or _ENDLESS_FACTOR * _length_if_any(self.sampler)
                if len(edges) > most_batches:
                    raise UsageError(
                        f"the DataLoader's sampler has given {samples:,} samples and seems to have no end. Let it "
                        "end after one epoch, and give it a __len__. With only max_steps, reknit repeats it"
                    )
        if not keys:
            raise UsageError(
                f"the DataLoader has no batch in epoch {epoch}: its sampler gives nothing, or drop_last=True drops all"
            )
        return Batches(keys, edges, is_batched=self._is_batched)


def _is_number(value: Any, number: int) -> bool:
    return type(value) is int and value == number


def _fingerprint(keys: Sequence[Any]) -> int:
    if isinstance(keys, range):
        return _fingerprint_of_range(len(keys))
    try:
        return zlib.crc32(array("q", keys))
    except (TypeError, ValueError, OverflowError):  # They are not all integers.
        return checksum([len(keys), *(keys[at] for at in spread(len(keys), _PROBES))])


@functools.lru_cache(maxsize=8)
def _fingerprint_of_range(length: int) -> int:
    """Checkpoints have that of the same indices in a list, for any length that fitted into memory."""
    crc = 0
    for start in range(0, min(length, _LONGEST_LIST), _PIECE):
        crc = zlib.crc32(np.arange(start, min(start + _PIECE, length), dtype=np.int64).data, crc)
    return crc + max(length - _LONGEST_LIST, 0)


def _as_only_replica(sampler: Any) -> list[Cell]:
    """reknit shares out the batches itself, so a sampler must give all of them."""
    if isinstance(sampler, DistributedSampler) and type(sampler).__iter__ is DistributedSampler.__iter__:
        length = len(sampler.dataset)  # type: ignore[arg-type]
        whole = {"num_replicas": 1, "rank": 0, "num_samples": length, "total_size": length}
        return [Cell(sampler, name, value) for name, value in whole.items()]
    for name, value in vars(sampler).items():
        if name.lstrip("_") in _NUMBERS_OF_WORKERS and isinstance(value, int) and value > 1:
            raise UsageError(
                f"the DataLoader's {type(sampler).__name__} has {name}={value}, so it gives only a part of the data. "
                f"Build it as for a single process, with {name.lstrip('_')}=1 and rank 0: reknit shares out its batches"
            )
    return []


def _indices_in(batch: Any) -> Any:
    if not _is_collection(batch):
        raise UsageError(f"a batch_sampler must give lists of indices, but this one gave {batch!r}. Pass it as sampler")
    return batch.tolist() if isinstance(batch, np.ndarray | torch.Tensor) else batch


def _samples_in(key: Any) -> int:
    """With `batch_size=None`, the dataset makes a batch of each key. A tuple is an index with options."""
    return max(len(key), 1) if isinstance(key, Sized) and _is_collection(key) and not isinstance(key, tuple) else 1


def _is_collection(value: Any) -> bool:
    return hasattr(value, "__iter__") and not isinstance(value, str | bytes | dict) and getattr(value, "ndim", 1) > 0


def _length_if_any(sampler: Any) -> int:
    try:
        return len(sampler)
    except (TypeError, NotImplementedError):
        return 0
