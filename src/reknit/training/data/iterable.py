"""Loads each step's micro-batches from an `IterableDataset`, as the ranks of DDP would. It is a `BatchSource`.

The ranks either share one stream, or have one each. A *round* has one batch of each rank. A member reads every stream
of which it computes a batch, and nothing is known of a stream but that it repeats itself. So a member that takes one up
reads it from the start of the epoch.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from reknit.core.partition import Assignment, WorkSplit
from reknit.core.sampling import Cursor, Purpose, derive_seed
from reknit.errors import UsageError
from reknit.training.data.changes import DatasetChanges
from reknit.training.data.epochs import unnoted
from reknit.training.data.generators import OwnGenerators
from reknit.training.data.loader import set_up_process
from reknit.training.data.outline import Outline
from reknit.training.data.plan import BatchPlan
from reknit.training.data.same_data import is_repeated, read_twice
from reknit.training.data.source import Extras, MicroBatch, Share
from reknit.training.data.streaming import Shards, StreamingData
from reknit.training.rng import fork_rng, seed_all
from reknit.training.state.objects import is_own_class
from reknit.training.state.progress import LaneCursor, Progress
from reknit.training.state.tracked import TrackedObjects
from reknit.training.warn import WarnOnce

_PROBED_SAMPLES = 128


@dataclass(frozen=True, kw_only=True)
class RankStreams:
    """A `DataLoader` over an `IterableDataset`, and how the ranks would read it. The plan has a rank's batch size."""

    loader: DataLoader[Any]
    ranks: int
    count: int
    """1 if the ranks share a stream, and otherwise `ranks`."""
    open: Callable[[int, int], Any]
    """Gives the dataset of one of the streams, for an epoch."""
    read_size: int
    """The batch size with which a stream is read. Loader processes take turns at batches of that size."""
    as_shards: Shards | None
    """How a job reads the dataset that began with checkpoint format 2."""


class _Read(NamedTuple):
    """One stream's part of a step."""

    before: LaneCursor
    batches: dict[int, list[Any]]
    """The samples of its micro-batches, by their position."""
    after: LaneCursor


class _Reader:
    """Reads one stream within one epoch. It is a round ahead, so that the last step is known to be the last."""

    def __init__(self, rounds: Iterator[list[Any]], epoch: int) -> None:
        self.cursor = LaneCursor(epoch)
        self._rounds = rounds
        self._ahead = next(rounds, [])

    def skip_to(self, offset: int, on_progress: Callable[[], None]) -> None:
        while self._ahead and (left := offset - self.cursor.offset) > 0:
            self._take(left)
            on_progress()

    def take(self, count: int) -> list[list[Any]]:
        rounds = [self._take(len(self._ahead)) for _ in range(count) if self._ahead]
        if not self._ahead:
            self.cursor = LaneCursor(self.cursor.epoch + 1)
        return rounds

    def can_reach(self, cursor: LaneCursor) -> bool:
        return bool(self._ahead) and self.cursor.epoch == cursor.epoch and self.cursor <= cursor

    def _take(self, count: int) -> list[Any]:
        taken = self._ahead[:count]
        self._ahead = self._ahead[count:] or next(self._rounds, [])
        self.cursor = self.cursor._replace(offset=self.cursor.offset + len(taken))
        return taken


class IterableData:
    changes: DatasetChanges
    has_random_access = False
    counts_steps_cheaply = True

    def __init__(
        self,
        streams: RankStreams,
        plan: BatchPlan,
        seed: int,
        device: torch.device,
        warn: WarnOnce,
        on_progress: Callable[[], None],
    ) -> None:
        self.plan = plan
        self._streams = streams
        self._seed = seed
        self._device = device
        self._warn = warn
        self._on_progress = on_progress
        self._width = streams.ranks // streams.count
        """How many ranks share a stream."""
        self._positions = plan.batch_size(1, 1) // plan.micro_batch
        self._generators = OwnGenerators(plan.collate_fn)
        self._readers: dict[int, _Reader] = {}
        self._latest: dict[int, _Read] = {}
        """A step may be done again."""
        self._is_warm = False
        self._older = StreamingData(streams.as_shards, plan, seed, device, warn) if streams.as_shards else None

    def open(self, tracked: TrackedObjects, *, may_read: bool) -> dict[str, Any]:
        dataset = self._streams.loader.dataset
        self.changes = DatasetChanges(
            dataset,
            self.plan.collate_fn,
            None,
            self._seed,
            tracked,
            self._device,
            self._warn,
            follows_dataset=is_own_class(type(dataset)),  # A library's stream keeps its position in its attributes.
        )
        if self._older:
            self._older.changes = self.changes
        with self.changes.reading():
            readings = read_twice(lambda: list(itertools.islice(_flat(self._rounds(0, 0)), _PROBED_SAMPLES)))
        if not is_repeated(readings):
            raise UsageError(
                f"the {type(dataset).__name__} gave other samples when it was read again from its start, as every "
                "worker and every resume does. Open its source in __iter__, and shuffle with the global generators, or "
                "with one that is seeded there by the epoch from set_epoch"
            )
        return readings.fingerprint({}, {})

    def describe(self) -> dict[str, object]:
        facts = self._older.describe() if self._older else {"data_order": "sequential"}
        facts.pop("lane_count", None)
        processes = self._streams.loader.num_workers
        turns = f"{processes} loader processes with batches of {self._streams.read_size}" if processes > 1 else "one"
        return facts | {"stream_readers": f"{turns}, for each of {self._streams.count}"}

    def steps_in(self, epochs: int) -> int | None:
        return None

    def max_partial_sums(self, min_workers: int) -> int:
        return self.plan.max_partial_sums(min_workers, self.plan.batch_size(1, 1))

    def ends_epoch(self, progress: Progress, world_size: int) -> bool | None:
        return None

    def position_in_epoch(self, progress: Progress) -> int | None:
        return None

    def warm_up(self, progress: Progress) -> None:
        if self._streams.count == 1 and progress.deals_like_ddp:
            with self.changes.reading():
                self._reader_at(0, self._cursor_of(0, progress))
            self._is_warm = True

    def share(self, progress: Progress, split: WorkSplit, rank: int, also: Extras, world_size: int) -> Share:
        if older := self._as_it_began(progress):
            return older.share(progress, split, rank, also, world_size)
        self.changes.begin_reading()
        assignment = self._assign(split)
        # A member without a micro-batch stays in step with a shared stream, since it may get one at any time.
        numbers = {position % self._streams.count for position in assignment[rank]} or {0}
        reads = {number: self._read(number, progress) for number in sorted(numbers)}
        for idle in self._readers.keys() - {0, *numbers}:
            del self._readers[idle], self._latest[idle]
        found = {position: samples for read in reads.values() for position, samples in read.batches.items()}
        positions = sorted(found.keys() & assignment[rank])
        batches = (self._micro_batch(position, found[position], progress) for position in positions)
        lanes = {number: read.after for number, read in reads.items()}
        may_accumulate = self.plan.may_accumulate(self._positions)
        return Share(assignment, self.plan.batch_size(1, 1), positions, batches, lanes, Outline(), may_accumulate)

    def advance(self, progress: Progress, world_size: int, lanes: dict[int, LaneCursor]) -> None:
        progress.lanes = dict(sorted((progress.lanes | lanes).items()))
        progress.cursor = Cursor(min(cursor.epoch for cursor in progress.lanes.values()))
        self.changes.end_reading(ends_epoch=False)

    def seek(self, progress: Progress, epoch: int, steps: int) -> None:
        """This reads all that it skips."""
        if older := self._as_it_began(progress):
            older.seek(progress, epoch, steps)
            return
        numbers = range(self._streams.count)
        self.advance(progress, 1, dict.fromkeys(numbers, LaneCursor(epoch)))
        for _ in range(steps):
            self.changes.begin_reading()
            self.advance(progress, 1, {number: self._read(number, progress).after for number in numbers})
            self._on_progress()

    def peek(self, progress: Progress, stride: int) -> list[Any]:
        if older := self._as_it_began(progress):
            return older.peek(progress, stride)
        with self.changes.reading():
            return [batch.data for batch in self._first_of_each(progress, stride)]

    def trial_micro_batch(self, progress: Progress, rank: int, world_size: int) -> MicroBatch | None:
        """This only collates anew. To read anew would hold up all members for as long as it takes to get here."""
        if older := self._as_it_began(progress):
            return older.trial_micro_batch(progress, rank, world_size)
        self.changes.begin_reading()
        return next((batch._replace(is_extra=True) for batch in self._first_of_each(progress, self._positions)), None)

    def close(self) -> None:
        self._readers = {}
        self._latest = {}
        if self._older:
            self._older.close()

    def _as_it_began(self, progress: Progress) -> StreamingData | None:
        if not progress.deals_like_ddp and len(progress.lanes) != self._positions:
            raise UsageError(
                f"the job began with {len(progress.lanes)} batches in a step, in a release that divided a stream's "
                f"shards among those. It cannot go on with {self._positions}: keep the accumulation as it was"
            )
        return None if progress.deals_like_ddp else self._older

    def _assign(self, split: WorkSplit) -> Assignment:
        """Where the order of the sum is free, all of a rank's batches go to one member."""
        ranks = self._streams.ranks
        if self._streams.count == 1 or not split.hashed or len(split.members) > ranks:
            return split.assign(self._positions)
        return tuple(tuple(at for at in range(self._positions) if at % ranks in own) for own in split.assign(ranks))

    def _first_of_each(self, progress: Progress, stride: int) -> Iterator[MicroBatch]:
        batches = self._read(0, progress).batches.items()
        return (
            self._micro_batch(position, samples, progress) for position, samples in batches if not position % stride
        )

    def _micro_batch(self, position: int, samples: list[Any], progress: Progress) -> MicroBatch:
        with self._generators.seeding(progress.cursor.epoch) as seed:
            seed(derive_seed(self._seed, Purpose.COLLATE, progress.step, position))
            data = self._streams.loader.collate_fn(copy.deepcopy(samples))  # It may change them, and they are kept.
        return MicroBatch(
            position, len(samples), derive_seed(self._seed, Purpose.MICRO_BATCH, progress.step, position), data
        )

    def _cursor_of(self, number: int, progress: Progress) -> LaneCursor:
        return progress.lanes.get(number, LaneCursor())

    def _read(self, number: int, progress: Progress) -> _Read:
        if self._is_warm and (any(self.changes.epochs.scripts_calls()) or not self.changes.is_as_at_start):
            self._readers = {}  # It was read without the script's changes, which have come with the job's state.
        self._is_warm = False
        cursor = self._cursor_of(number, progress)
        if cursor.epoch > progress.cursor.epoch:  # It waits for the others.
            return _Read(cursor, {}, cursor)
        if number not in self._latest or self._latest[number].before != cursor:
            reader = self._reader_at(number, cursor)
            rounds = enumerate(reader.take(self._positions // self._streams.ranks))
            cut = (enumerate(_cut(samples, self._width), at * self._streams.ranks + number) for at, samples in rounds)
            self._latest[number] = _Read(cursor, dict(itertools.chain(*cut)), reader.cursor)
        return self._latest[number]

    def _reader_at(self, number: int, cursor: LaneCursor) -> _Reader:
        if not (number in self._readers and self._readers[number].can_reach(cursor)):
            self._readers.pop(number, None)  # Its loader processes end first.
            self._readers[number] = _Reader(self._rounds(number, cursor.epoch), cursor.epoch)
        self._readers[number].skip_to(cursor.offset, self._on_progress)
        return self._readers[number]

    def _rounds(self, number: int, epoch: int) -> Iterator[list[Any]]:
        """One stream's samples for each round. The global generators are seeded for each, and then put back."""
        streams, plan = self._streams, self.plan
        size = self._width * plan.micro_batch
        seed = derive_seed(self._seed, Purpose.SAMPLE, epoch)
        batches = None
        for at in itertools.islice(itertools.count(), plan.max_batches and plan.max_batches // streams.ranks):
            with fork_rng(), unnoted():
                seed_all(derive_seed(seed, Purpose.SAMPLE, at))
                batches = iter(_uncollated(streams, number, epoch, seed)) if batches is None else batches
                samples = list(_flat(itertools.islice(batches, size // streams.read_size)))
            if len(samples) < (size if plan.drop_last else 1):
                return
            yield samples


def _uncollated(streams: RankStreams, number: int, epoch: int, seed: int) -> DataLoader[Any]:
    loader = streams.loader
    return DataLoader(
        streams.open(number, epoch),
        streams.read_size,
        collate_fn=list,
        drop_last=loader.drop_last,
        num_workers=loader.num_workers,
        worker_init_fn=partial(set_up_process, loader.worker_init_fn),
        prefetch_factor=loader.prefetch_factor,
        timeout=loader.timeout,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator().manual_seed(seed),
    )


def _flat(batches: Iterable[list[Any]]) -> Iterator[Any]:
    return itertools.chain.from_iterable(batches)


def _cut(samples: list[Any], ranks: int) -> list[list[Any]]:
    """A short round is cut evenly too."""
    size = -(-len(samples) // ranks)
    return [samples[start : start + size] for start in range(0, len(samples), size)]
