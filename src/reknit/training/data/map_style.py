"""Loads each step's micro-batches from a map-style dataset, in an `EpochOrder`. It is a `BatchSource`."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from reknit.core.partition import WorkSplit
from reknit.core.sampling import Cursor, Purpose, Span, derive_seed, take
from reknit.errors import UsageError
from reknit.training.data.changes import DatasetChanges
from reknit.training.data.cuts import Cut, Rebatched, count_in, read_lengths
from reknit.training.data.fetching import STEPS, Fetcher, FetchTask, ProbeTask, length_of_dataset, seed_at
from reknit.training.data.from_loader import take_apart
from reknit.training.data.loader import Loader
from reknit.training.data.orders import CustomOrder, EpochOrder, PlainOrder
from reknit.training.data.plan import BatchPlan, Processes
from reknit.training.data.same_data import (
    Listings,
    Readings,
    columns_of,
    listings_of,
    spread,
    warn_if_listings_differ,
    without_caches,
)
from reknit.training.data.sampler_order import SamplerOrder
from reknit.training.data.source import Extras, MicroBatch, Share
from reknit.training.rng import fork_rng
from reknit.training.state.progress import LaneCursor, Progress
from reknit.training.state.tracked import TrackedObjects
from reknit.training.warn import WarnOnce, some_of

_PROBED_SAMPLES = 8
_RESTARTS_IN_A_ROW = 4
_PROBED_STEPS = 4096
_STEPS_WITHOUT_A_LIMIT = 1 << 20
"""How far a batch size's function is followed, for the memory to set aside, if the job's length is not known."""


class MapStyleData:
    changes: DatasetChanges
    has_random_access = True

    def __init__(self, data: Any, plan: BatchPlan, seed: int, device: torch.device, warn: WarnOnce) -> None:
        """`data` is a dataset, or a `DataLoader` whose settings are taken over."""
        self.plan = plan
        self._seed = seed
        self._device = device
        self._warn = warn
        self._dataset = data.dataset if plan.has_loader else data
        self._length = length_of_dataset(self._dataset)
        self._order: EpochOrder
        if plan.has_loader:
            self._fetcher, processes = take_apart(data, STEPS)
            self._order = SamplerOrder(data, seed, device, plan)
        else:
            self._fetcher = Fetcher(data, plan.collate_fn)
            processes = Processes(plan.num_workers)
            self._order = (
                CustomOrder(plan.order, seed, device) if plan.order else PlainOrder(data, seed, shuffle=plan.shuffle)
            )
        if plan.rebatch and plan.has_loader and data.batch_sampler is None:
            raise UsageError("rebatch needs single samples, but this DataLoader has batch_size=None")
        self._lengths = None if plan.lengths is None else read_lengths(plan.lengths, self._length)
        self._collate_fn = (data if plan.has_loader else plan).collate_fn
        self._loader = Loader(self._fetcher, self._dataset, processes, device)
        self._keeps_processes = plan.has_loader and data.persistent_workers
        """Whether the loader processes last from one epoch to the next."""
        self._steps_in: dict[int, int] = {}
        """A script may ask for `len(steps)` in every step."""
        self._results: Iterator[Any] = iter(())
        self._next_up: object = None
        """The step, cursor, group and world size for which `_results` has prefetched the next share."""
        self._committed = -1
        """`progress.step` as it was before the last `advance`. To be given that again means a further pass."""
        self._edition = (-1, 0)
        """The epoch and the count of the script's changes, for which the loader and the listings are valid."""
        self._listings: Listings = {}
        self._restarts: deque[int] = deque(maxlen=_RESTARTS_IN_A_ROW)
        """The last steps before which the script changed the dataset."""

    @property
    def counts_steps_cheaply(self) -> bool:
        return self._order.is_regular or self.plan.epochs is None

    def open(self, tracked: TrackedObjects, *, may_read: bool) -> dict[str, Any]:
        self.changes = DatasetChanges(
            self._dataset, self._collate_fn, self._order, self._seed, tracked, self._device, self._warn
        )
        self._fetcher.epochs = self._order.dataset_epochs = self.changes.epochs
        readings = Readings({}, {})
        listings = listings_of(self._dataset)
        columns = columns_of(self._dataset) if may_read else {}
        with self.changes.reading(), fork_rng():
            self.changes.set_first_epoch()
            if may_read:
                probe = ProbeTask(spread(len(self._dataset), _PROBED_SAMPLES))
                readings = next(self._loader.start(iter([probe]), self._seed))
                columns = without_caches(self._dataset, columns, has_changed=readings.may_keep_noise)
        return readings.fingerprint(listings, columns)

    def describe(self) -> dict[str, object]:
        return {"dataset_length": self._length, "data_order": self._order.name}

    def steps_in(self, epochs: int) -> int | None:
        if epochs not in self._steps_in and not self.plan.micro_batches_per_worker:
            self._steps_in[epochs] = self.plan.count_steps(self._order.foresee_lengths(epochs))
        return self._steps_in.get(epochs)

    def max_partial_sums(self, min_workers: int) -> int:
        plan = self.plan
        if plan.schedule is None:
            return plan.max_partial_sums(min_workers, plan.batch_size(1, 1))
        last = (plan.epochs and self.steps_in(plan.epochs)) or plan.max_steps or _STEPS_WITHOUT_A_LIMIT
        largest = max(plan.foresee_batch_size(last - back) for back in spread(last, _PROBED_STEPS))
        return plan.max_partial_sums(min_workers, min(largest, self._length))

    def ends_epoch(self, progress: Progress, world_size: int) -> bool | None:
        with self.changes.reading():
            self._keep_up(progress)
            return self._take(progress.cursor, progress.step + 1, world_size)[1].epoch > progress.cursor.epoch

    def position_in_epoch(self, progress: Progress) -> int | None:
        if progress.cursor.offset and self._edition[0] != progress.cursor.epoch:
            with self.changes.reading():
                self._keep_up(progress)
        return progress.cursor.offset and self._order.position_of(progress.cursor).offset

    def warm_up(self, progress: Progress) -> None:
        """Any sample is as quick to read as the next."""

    def share(self, progress: Progress, split: WorkSplit, rank: int, also: Extras, world_size: int) -> Share:
        step = progress.step
        self.changes.begin_reading()
        self._keep_up(progress)
        if self.plan.schedule:
            self.plan.schedule.confirm(step + 1)
        spans, after = self._take(progress.cursor, step + 1, world_size)
        cut = self._cut(spans, progress, split)
        assignment = split.assign(len(cut))
        own = assignment[rank]
        extras = also(assignment)
        if extras or self._next_up != (step, progress.cursor, split.working, world_size):
            tasks = self._tasks(progress, split, rank, extras, world_size)
            self._results = self._loader.start(tasks, derive_seed(self._seed, Purpose.EPOCH, step, rank))
        self._next_up = None

        def micro_batches() -> Iterator[MicroBatch]:
            for position in (*own, *extras):
                seed = seed_at(self._seed, Purpose.MICRO_BATCH, rows := cut.rows(position))
                yield MicroBatch(position, count_in(rows), seed, next(self._results), position in extras)
            if not (own or extras):
                next(self._results)
            self._next_up = (step + 1, after, split.working, len(split.working.members))

        outline = self._order.outline(spans)
        outline.listings = self._listings
        outline.lengths = cut.lengths_checksum
        may_accumulate = self.plan.may_accumulate(len(cut))
        return Share(assignment, sum(outline.sizes), own, micro_batches(), {}, outline, may_accumulate, cut.costs)

    def advance(self, progress: Progress, world_size: int, lanes: dict[int, LaneCursor]) -> None:
        self._committed = progress.step
        spans, progress.cursor = self._take(progress.cursor, progress.step + 1, world_size)
        progress.orders = self._order.outline(spans).orders
        self._order.note(progress)
        ends_epoch = progress.cursor.epoch > self._edition[0]
        progress.listings = {} if ends_epoch else self._listings
        self.changes.end_reading(ends_epoch=ends_epoch)

    def seek(self, progress: Progress, epoch: int, steps: int) -> None:
        while progress.cursor.offset:
            self._skip_step(progress)
        progress.cursor = Cursor(epoch)
        for _ in range(steps):
            self._skip_step(progress)

    def peek(self, progress: Progress, stride: int) -> list[Any]:
        with self.changes.reading():
            self._keep_up(progress)
            spans, _ = self._take(progress.cursor, progress.step + 1, 1)
            cut = self._cut(spans, progress)
            return [self._fetcher(cut.task(position)) for position in range(0, len(cut), stride)]

    def trial_micro_batch(self, progress: Progress, rank: int, world_size: int) -> MicroBatch:
        self.changes.begin_reading()
        self._keep_up(progress)
        spans, _ = self._take(progress.cursor, progress.step + 1, world_size)
        cut = self._cut(spans, progress)
        rows = cut.rows(0)
        self._next_up = None
        tasks = iter([cut.task(0)])
        data = next(self._loader.start(tasks, derive_seed(self._seed, Purpose.EPOCH, progress.step, rank)))
        return MicroBatch(0, count_in(rows), seed_at(self._seed, Purpose.MICRO_BATCH, rows), data, is_extra=True)

    def close(self) -> None:
        self._results = iter(())
        self._next_up = None
        self._loader.close()

    def _skip_step(self, progress: Progress) -> None:
        self.changes.begin_reading()
        self._keep_up(progress)
        self.advance(progress, 1, {})
        self._committed = -1

    def _keep_up(self, progress: Progress) -> None:
        """As with a `DataLoader`, each epoch has new loader processes. So has each change by the script."""
        epoch, before = progress.cursor.epoch, self._edition
        self._edition = epoch, self.changes.count()
        if self._edition == before:
            return
        self._results = iter(())
        self._next_up = None
        if not (self._keeps_processes and self._edition[1] == before[1]):
            self._loader.close()
        self.changes.epochs.set(epoch)
        self._fetcher.note_change()
        self._listings = listings_of(self._dataset)
        if self.changes.is_as_at_start:
            warn_if_listings_differ([progress.listings, self._listings], "this worker and the job's state", self._warn)
        self._order.move_to(progress, is_further_pass=progress.step == self._committed and epoch == before[0])
        if epoch == before[0] and self._loader.processes.num_workers:
            self._note_restart(progress.step)

    def _note_restart(self, step: int) -> None:
        self._restarts.append(step)
        if len(self._restarts) == _RESTARTS_IN_A_ROW and step - self._restarts[0] < _RESTARTS_IN_A_ROW:
            self._warn(
                f"the script changes {some_of(self.changes.latest or ['the dataset'])} in every step, and the loader "
                "processes are started again each time so that they see it. That is slow: change it less often, keep "
                "it out of the dataset, or pass num_workers=0",
                topic="loader restarts",
            )

    def _tasks(
        self, progress: Progress, split: WorkSplit, rank: int, extras: list[int], world_size: int
    ) -> Iterator[FetchTask | None]:
        """This member's micro-batches to the epoch's end, if the world stays as it is. None is an empty share."""
        cursor, epoch = progress.cursor, progress.cursor.epoch
        for done in itertools.count(progress.step):
            if cursor.epoch > epoch or self.plan.is_complete(done - progress.extra_steps, epoch):
                return
            spans, cursor = self._take(cursor, done + 1, world_size)
            cut = self._cut(spans, progress, split)
            positions = [*split.assign(len(cut))[rank], *extras]
            extras = []
            world_size = len(split.working.members)
            yield from map(cut.task, positions) if positions else [None]

    def _take(self, cursor: Cursor, step: int, world_size: int) -> tuple[list[Span], Cursor]:
        """The positions of the step that begins at `cursor`, and the cursor after it."""
        plan, order = self.plan, self._order
        start = order.position_of(cursor)
        batch = plan.batch_size(step, world_size)
        if plan.has_epochs:  # With another batch, the job may be within a step, or past the epoch's last whole one.
            length = max(order.length(start.epoch), start.offset + 1)
            spans, end = take(start, batch - start.offset % batch, lambda _: length, wrap=False)
        elif plan.wraps or not plan.drop_last:
            spans, end = take(start, batch, order.length, wrap=plan.wraps)
        elif (length := order.length(cursor.epoch)) < batch:
            raise UsageError(
                f"drop_last=True leaves no step: an epoch has {length} {'batches' if plan.has_loader else 'samples'} "
                f"and a step takes {batch}"
            )
        else:
            spans, end = take(start, batch, order.length, wrap=False, least_left=plan.batch_size(step + 1, world_size))
        return spans, order.cursor_at(end)

    def _cut(self, spans: list[Span], progress: Progress, split: WorkSplit | None = None) -> Cut:
        """Without a `split`, it is the plain one."""
        plain = Cut(self._order, spans, self.plan.micro_batch, progress.loads_like_torch)
        if split and (split.cut_for or self._lengths is not None):
            return Rebatched(plain, self._lengths, split.cut_for)
        return plain
