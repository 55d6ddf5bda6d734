"""Loads each step's micro-batches from a stream of shards.

Each micro-batch position of a step is a lane. What a lane reads depends on its number and its cursor alone, and
not on the member that holds it.
"""

import copy
import itertools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from reknit.core.partition import WorkSplit
from reknit.core.sampling import Cursor, Purpose, derive_seed, lane_route, shuffled
from reknit.errors import UsageError
from reknit.masking import mask_url
from reknit.training.data.changes import DatasetChanges
from reknit.training.data.generators import OwnGenerators
from reknit.training.data.loader import Loader, as_only_reader
from reknit.training.data.outline import Outline
from reknit.training.data.plan import BatchPlan, Processes
from reknit.training.data.same_data import Readings, read_twice, require_repeatable
from reknit.training.data.source import Extras, MicroBatch, Share
from reknit.training.rng import fork_rng, seed_all
from reknit.training.state.checksums import checksum
from reknit.training.state.progress import LaneCursor, Progress
from reknit.training.state.tracked import TrackedObjects
from reknit.training.warn import WarnOnce

_PROBED_SAMPLES = 128
_REMEMBERED = 6
"""Micro-batches that a lane keeps, so that a redone step or a dropped prefetch does not reopen its shard."""
_MAX_EMPTY_EPOCHS = 64
"""How many shuffles in a row may deal a lane only empty shards before it gives a step nothing."""


class Shards:
    """A streamed dataset. `read(item)` iterates the samples of one shard, the same way every time.

    With `with_epoch`, it is called as `read(item, epoch)`, and may then shuffle each epoch in its own way.
    """

    def __init__(self, items: Iterable[Any], read: Callable[..., Iterable[Any]], with_epoch: bool = False) -> None:
        if isinstance(items, str | bytes | set | frozenset):
            raise UsageError(
                f"Shards needs its items in a fixed order, such as a sorted list, not a {type(items).__name__}"
            )
        self.items = list(items)
        self.read = read
        self.with_epoch = bool(with_epoch)
        if not self.items:
            raise UsageError("Shards was given no items")
        if not callable(read):
            raise UsageError(f"Shards needs a function that iterates one item, not a {type(read).__name__}")


def _read_shard(shards: Shards, seed: int, epoch: int, shard: int) -> Iterator[Any]:
    """Seeded for every sample, so that random numbers drawn in `read` are the same wherever it is reopened."""
    seed = derive_seed(seed, Purpose.SAMPLE, epoch, shard)
    item = shards.items[shard]
    seed_all(seed)
    for offset, sample in enumerate(shards.read(item, epoch) if shards.with_epoch else shards.read(item), start=1):
        yield sample
        seed_all(derive_seed(seed, Purpose.SAMPLE, offset))


class _Lane:
    def __init__(self, shards: Shards, plan: BatchPlan, seed: int, number: int) -> None:
        self._shards = shards
        self._plan = plan
        self._seed = seed
        self._number = number
        self._size = min(plan.micro_batch, plan.batch_size(1, 1) - number * plan.micro_batch)
        self._recent: dict[LaneCursor, tuple[list[Any], LaneCursor]] = {}
        self._open: dict[LaneCursor, Iterator[tuple[list[Any], LaneCursor]]] = {}
        """At most one stream, under the cursor at which it goes on."""

    def read(self, cursor: LaneCursor) -> tuple[list[Any], LaneCursor]:
        """The samples of the micro-batch at `cursor`, and the cursor after it."""
        if cursor not in self._recent:
            stream = self._open.get(cursor) or self._micro_batches(cursor)
            self._recent[cursor] = next(stream)
            self._open = {self._recent[cursor][1]: stream}
            if len(self._recent) > _REMEMBERED:
                del self._recent[next(iter(self._recent))]
        return self._recent[cursor]

    def _micro_batches(self, cursor: LaneCursor) -> Iterator[tuple[list[Any], LaneCursor]]:
        """Reads one micro-batch ahead, so that a lane's last one in an epoch is known to be the last."""
        while True:
            samples = self._across_epochs(cursor) if self._plan.wraps else self._in_epoch(cursor)
            batch = self._gather(samples)
            epoch = cursor.epoch
            while following := batch and self._gather(samples):
                yield [sample for _, sample in batch], following[0][0]
                batch = following
            cursor = LaneCursor((batch[-1][0].epoch if batch else epoch) + 1)
            yield [sample for _, sample in batch], cursor

    def _gather(self, samples: Iterator[tuple[LaneCursor, Any]]) -> list[tuple[LaneCursor, Any]]:
        batch = list(itertools.islice(samples, self._size))
        return [] if self._plan.drop_last and len(batch) < self._size else batch

    def _across_epochs(self, cursor: LaneCursor) -> Iterator[tuple[LaneCursor, Any]]:
        empty_epochs = 0
        while empty_epochs < (_MAX_EMPTY_EPOCHS if self._plan.shuffle else 1):
            empty_epochs += 1
            for entry in self._in_epoch(cursor):
                empty_epochs = 0
                yield entry
            cursor = LaneCursor(cursor.epoch + 1)

    def _in_epoch(self, cursor: LaneCursor) -> Iterator[tuple[LaneCursor, Any]]:
        epoch = cursor.epoch
        count = len(self._shards.items)
        order = shuffled(self._seed, epoch, count, range(count)) if self._plan.shuffle else list(range(count))
        route = lane_route(order, _lane_count(self._plan), self._number)
        for place in range(cursor.shard, len(route.shards)):
            first = cursor.offset if place == cursor.shard else 0
            for offset, sample in enumerate(_read_shard(self._shards, self._seed, epoch, route.shards[place])):
                if offset >= first and offset % route.stride == route.first:
                    yield LaneCursor(epoch, place, offset), sample


class _Task(NamedTuple):
    """Asks one process for the next micro-batch of each of its lanes."""

    start: dict[int, LaneCursor] | None
    """Its lanes and their cursors, or None to go on."""
    last_epoch: int | None
    """A lane that is past this epoch waits for the others."""


class _ProbeTask:
    """Asks one process to read the start of a shard twice."""


class _TrialTask(NamedTuple):
    """Asks one process for the first micro-batch that any of these lanes has, from a shard that it opens anew."""

    lanes: dict[int, LaneCursor]
    last_epoch: int | None


class _Read(NamedTuple):
    lane: int
    samples: int
    data: Any
    after: LaneCursor


class _Fetcher:
    def __init__(self, shards: Shards, plan: BatchPlan, seed: int) -> None:
        self._shards = shards
        self._plan = plan
        self._seed = seed
        self._lanes: dict[int, _Lane] = {}
        self._cursors: dict[int, LaneCursor] = {}
        self._generators = OwnGenerators(plan.collate_fn)

    def __call__(self, task: _Task | _ProbeTask | _TrialTask) -> Any:
        if isinstance(task, _TrialTask):
            anew = _Fetcher(self._shards, self._plan, self._seed)
            reads = (read for lane, at in task.lanes.items() for read in anew(_Task({lane: at}, task.last_epoch)))
            return next((read for read in reads if read.samples), None)
        if isinstance(task, _ProbeTask):
            with as_only_reader():
                return read_twice(self._first_samples)
        if task.start is not None:
            self._cursors = dict(task.start)
            self._lanes = {
                number: self._lanes.get(number) or _Lane(self._shards, self._plan, self._seed, number)
                for number in task.start
            }
        due = [lane for lane, at in self._cursors.items() if task.last_epoch is None or at.epoch <= task.last_epoch]
        return list(map(self._read, due))

    def _first_samples(self) -> list[Any]:
        return list(itertools.islice(_read_shard(self._shards, self._seed, 0, 0), _PROBED_SAMPLES))

    def _read(self, lane: int) -> _Read:
        cursor = self._cursors[lane]
        with as_only_reader():
            samples, self._cursors[lane] = self._lanes[lane].read(cursor)
        data = None
        if samples:
            with self._generators.seeding(cursor.epoch) as seed:
                seed(derive_seed(self._seed, Purpose.COLLATE, lane, *cursor))
                # The lane may hand these samples out again, so a collate_fn must not be able to change them.
                collate_fn = self._plan.collate_fn
                data = collate_fn(copy.deepcopy(samples)) if collate_fn else default_collate(samples)
        return _Read(lane, len(samples), data, self._cursors[lane])


class StreamingData:
    """A `BatchSource`."""

    changes: DatasetChanges
    """This follows the collate function alone, since lanes read their shards ahead."""
    has_random_access = False
    counts_steps_cheaply = True

    def __init__(self, shards: Shards, plan: BatchPlan, seed: int, device: torch.device, warn: WarnOnce) -> None:
        if plan.micro_batches_per_worker is not None:
            raise UsageError(
                "Shards needs global_batch_size in place of micro_batches_per_worker: the shards are divided among the "
                "micro-batches of a step, so their number cannot change with the number of workers"
            )
        if plan.schedule is not None:
            raise UsageError(
                f"Shards needs a number as {plan.schedule.name}, not a function: each micro-batch of a step reads its "
                "own lane of the shards, and the lanes are fixed. To ramp the batch, use a dataset that has indices"
            )
        if plan.order is not None:
            raise UsageError("order= needs a map-style dataset; a stream reads its shards in a shuffled order")
        self.plan = plan
        self._seed = seed
        self._items = shards.items
        self._warn = warn
        self._device = device
        self._lane_count = _lane_count(plan)
        processes = plan.processes or Processes(plan.num_workers)
        self._loader = Loader(_Fetcher(shards, plan, seed), shards, processes, device)
        self._processes = max(processes.num_workers, 1)
        self._own_fetcher = _Fetcher(shards, plan, seed)
        """For reads that are not part of a share."""
        self._results: Iterator[list[_Read]] = iter(())
        self._next_up: object = None
        """The step, epoch and group for which `_results` has prefetched the next share."""
        self._edition: object = None
        """The epoch and the count of the script's changes, for which the loader is valid."""

    def open(self, tracked: TrackedObjects, *, may_read: bool) -> dict[str, Any]:
        """This reads even without `may_read`, since any job may reopen a shard."""
        self.changes = DatasetChanges(None, self.plan.collate_fn, None, self._seed, tracked, self._device, self._warn)
        readings = Readings({}, {})
        if not isinstance(self._items[0], Iterator):  # Reading would use that up.
            with fork_rng():
                readings = next(self._loader.start(iter([_ProbeTask()]), self._seed))
        require_repeatable(readings, self._warn)
        # A query is left out, so that a signed URL may be renewed. Other objects count by their type alone.
        names = [
            mask_url(str(each).partition("?")[0]) if isinstance(each, str | os.PathLike) else each
            for each in self._items
        ]
        return readings.fingerprint({}, {"the list of shards": checksum(names)})

    def describe(self) -> dict[str, object]:
        facts: dict[str, object] = {
            "shard_count": len(self._items),
            "lane_count": self._lane_count,
            "data_order": "shuffled" if self.plan.shuffle else "sequential",
        }
        if all(isinstance(item, str | os.PathLike | int) for item in self._items):
            # Without folders and queries, so that the data may move with `--allow changes`.
            names = [str(item).partition("?")[0].rstrip("/").rpartition("/")[2] for item in self._items]
            facts["shard_names"] = zlib.crc32(ascii(names).encode())
        return facts

    def steps_in(self, epochs: int) -> int | None:
        return None

    def max_partial_sums(self, min_workers: int) -> int:
        return self.plan.max_partial_sums(min_workers, self.plan.batch_size(1, 1))

    def ends_epoch(self, progress: Progress, world_size: int) -> bool | None:
        """The answer is not known until every lane has been read."""
        return None

    def position_in_epoch(self, progress: Progress) -> int | None:
        return None

    def warm_up(self, progress: Progress) -> None:
        """A lane opens only the shard that it is in."""

    def share(self, progress: Progress, split: WorkSplit, rank: int, also: Extras, world_size: int) -> Share:
        """A stream has no extras, and its batch does not depend on `world_size`."""
        last_epoch = self._begin_reading(progress)
        assignment = split.assign(self._lane_count)
        if self._next_up != (progress.step, last_epoch, split.working):
            seed = derive_seed(self._seed, Purpose.EPOCH, progress.step, rank)
            self._results = self._loader.start(self._tasks(progress, list(assignment[rank]), last_epoch), seed)
        reads = sorted(itertools.chain(*itertools.islice(self._results, self._processes)), key=lambda read: read.lane)
        self._next_up = (progress.step + 1, last_epoch, split.working)
        batches = [self._micro_batch(read, progress) for read in reads if read.samples]
        positions = [batch.position for batch in batches]
        lanes = {read.lane: read.after for read in reads}
        may_accumulate = self.plan.may_accumulate(self._lane_count)
        return Share(assignment, self.plan.batch_size(1, 1), positions, iter(batches), lanes, Outline(), may_accumulate)

    def advance(self, progress: Progress, world_size: int, lanes: dict[int, LaneCursor]) -> None:
        progress.lanes = dict(sorted((progress.lanes | lanes).items()))
        progress.cursor = Cursor(min(cursor.epoch for cursor in progress.lanes.values()))
        self.changes.end_reading(ends_epoch=False)

    def seek(self, progress: Progress, epoch: int, steps: int) -> None:
        """This reads all that it skips within the epoch."""
        lanes = range(self._lane_count)
        self.advance(progress, 1, dict.fromkeys(lanes, LaneCursor(epoch)))
        for _ in range(steps):
            self.advance(progress, 1, {read.lane: read.after for read in self._read_here(progress, lanes)})

    def peek(self, progress: Progress, stride: int) -> list[Any]:
        reads = (read for lane in range(self._lane_count) for read in self._read_here(progress, [lane]))
        with self.changes.reading():
            return list(itertools.islice((read.data for read in reads if read.samples), 0, None, stride))

    def trial_micro_batch(self, progress: Progress, rank: int, world_size: int) -> MicroBatch | None:
        if isinstance(self._items[0], Iterator):
            return None
        lanes = {lane: progress.lanes.get(lane, LaneCursor()) for lane in range(self._lane_count)}
        tasks = iter([_TrialTask(lanes, self._begin_reading(progress))])
        self._next_up = None
        read = next(self._loader.start(tasks, derive_seed(self._seed, Purpose.EPOCH, progress.step, rank)))
        return self._micro_batch(read, progress)._replace(is_extra=True) if read else None

    def close(self) -> None:
        self._results = iter(())
        self._loader.close()

    def _begin_reading(self, progress: Progress) -> int | None:
        """Returns the last epoch that a lane may read."""
        last_epoch = None if self.plan.wraps else progress.cursor.epoch
        self.changes.begin_reading()
        if self._edition != (edition := (last_epoch, self.changes.count())):
            self.close()  # As with a `DataLoader`, each epoch has new loader processes.
            self._edition = edition
            self._next_up = None
        return last_epoch

    def _micro_batch(self, read: _Read, progress: Progress) -> MicroBatch:
        seed = derive_seed(self._seed, Purpose.MICRO_BATCH, progress.step, read.lane)
        return MicroBatch(read.lane, read.samples, seed, read.data)

    def _read_here(self, progress: Progress, lanes: Iterable[int]) -> list[_Read]:
        start = {lane: progress.lanes.get(lane, LaneCursor()) for lane in lanes}
        return list(self._own_fetcher(_Task(start, None if self.plan.wraps else progress.cursor.epoch)))

    def _tasks(self, progress: Progress, own: list[int], last_epoch: int | None) -> Iterator[_Task]:
        """One task for each process in each step. A lane stays with one process, and so stays open."""
        starts = [
            {lane: progress.lanes.get(lane, LaneCursor()) for lane in own if lane % self._processes == process}
            for process in range(self._processes)
        ]
        return itertools.chain(
            (_Task(start, last_epoch) for start in starts), itertools.repeat(_Task(None, last_epoch))
        )


def _lane_count(plan: BatchPlan) -> int:
    return -(-plan.batch_size(1, 1) // plan.micro_batch)
