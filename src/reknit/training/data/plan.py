"""The arguments of `job.steps`."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from reknit.core.partition import max_partial_sums, max_partial_sums_in_any_world
from reknit.core.scaling import Scaling, require_count
from reknit.errors import UsageError
from reknit.training.data.dealing import Dealing
from reknit.training.data.schedule import Schedule
from reknit.training.state.progress import Progress

BatchSize = int | Callable[[int], int]
"""A number, or a function that gives one for each step's number."""
_SIZES = ("global_batch_size", "micro_batches_per_step", "micro_batches_per_worker")


class Processes(NamedTuple):
    """The settings of loader processes, by `DataLoader`'s names."""

    num_workers: int
    worker_init_fn: Callable[[int], None] | None = None
    pin_memory: bool = True
    """If the device is a GPU."""
    prefetch_factor: int | None = None
    timeout: float = 0
    multiprocessing_context: Any = None

    @classmethod
    def of(cls, loader: Any) -> "Processes":
        return cls(*(getattr(loader, name) for name in cls._fields))


class Recount(NamedTuple):
    """For a loop whose length is given in epochs. With another batch, its steps are counted anew from its samples."""

    samples_per_step: int
    steps_per_epoch: int
    schedulers: tuple[str, ...]
    """The tracked names of those that step with the optimizer."""

    def steps_before(self, epoch: int, samples: int) -> int:
        return epoch * self.steps_per_epoch + samples // self.samples_per_step


@dataclass(kw_only=True)
class BatchPlan:
    """Sizes are in *positions* of an epoch's order. Those are samples, or the batches of a `DataLoader`."""

    has_loader: bool
    micro_batch_size: int | None = None
    global_batch_size: BatchSize | None = None
    micro_batches_per_step: BatchSize | None = None
    micro_batches_per_worker: int | None = None
    epochs: int | None = None
    max_steps: int | None = None
    shuffle: bool = True
    order: Callable[[int], Iterable[int]] | None = None
    drop_last: bool = False
    collate_fn: Callable[[list[Any]], Any] | None = None
    num_workers: int = 0
    lr_scaling: Scaling | None = None
    rebatch: bool = False
    lengths: Any = None
    has_epochs: bool = False
    """No step spans two epochs, even without `epochs`. Each ends where it would if the batch had never changed."""
    dealing: Dealing | None = None
    recount: Recount | None = None
    max_batches: int | None = None
    """A `DataLoader`'s epoch ends after this many."""
    processes: Processes | None = None
    """For a stream, the settings of its `DataLoader`, in place of `num_workers`."""

    def __post_init__(self) -> None:
        self._require_sizes()
        if isinstance(self.lengths, Iterator):  # A loop's source may be made twice.
            self.lengths = list(self.lengths)
        self.rebatch = bool(self.rebatch) or self.lengths is not None
        require_count("num_workers", self.num_workers, least=0)
        self.schedule: Schedule | None = None
        for name in ("micro_batch_size", *_SIZES, "epochs", "max_steps"):
            if callable(value := getattr(self, name)) and name in _SIZES[:2]:
                self.schedule = Schedule(name, value)
            elif value is not None:
                require_count(name, value)
                setattr(self, name, operator.index(value))  # NumPy's integers could not be checkpointed.
        self.micro_batch: int = self.micro_batch_size or 1
        """How many positions one micro-batch has."""
        if self.order is not None and not callable(self.order):
            raise UsageError("order must be a function of the epoch, as in order=lambda epoch: indices")
        if self.lr_scaling is not None and not isinstance(self.lr_scaling, Scaling):
            raise UsageError("lr_scaling must be a reknit.LinearScaling or a reknit.SqrtScaling")
        if self.lr_scaling is not None and self.micro_batches_per_worker is None:
            raise UsageError(
                "lr_scaling is for a batch that grows with the world: use micro_batches_per_worker, "
                "or drop lr_scaling, since a batch that is the same in any world needs none"
            )

    @property
    def wraps(self) -> bool:
        """Steps run across the ends of epochs."""
        return self.epochs is None and not self.has_epochs

    @property
    def limits(self) -> tuple[int | None, int | None]:
        return self.epochs, self.max_steps

    def batch_size(self, step: int, world_size: int) -> int:
        if self.micro_batches_per_worker:
            return world_size * self.micro_batches_per_worker * self.micro_batch
        return self._in_positions(self.schedule.at(step) if self.schedule else None)

    def foresee_batch_size(self, step: int) -> int:
        """For a batch that does not grow with the world. The script's function may answer otherwise later."""
        return self._in_positions(self.schedule.ask(step) if self.schedule else None)

    def count_steps(self, epoch_lengths: Iterable[int]) -> int:
        """For a fixed or scheduled batch, if no step spans two epochs. The count may stop at `max_steps`."""
        steps = 0
        for left in epoch_lengths:
            while left > 0 and not self.is_complete(steps, 0):
                batch = self.foresee_batch_size(steps + 1)
                if self.drop_last and left < batch:
                    break
                taken = 1 if self.schedule else max(left // batch, 1)
                steps = steps + taken
                left = left - taken * batch
            if self.is_complete(steps, 0):
                break
        return steps

    def may_accumulate(self, micro_batches: int) -> bool:
        """Whether a member may have several of a step's micro-batches, if only after a failure."""
        return self.rebatch or (self.micro_batches_per_worker or micro_batches) != 1

    def max_partial_sums(self, min_workers: int, largest_batch: int) -> int:
        """The most partial sums that a member holds in exact mode, in any world that may train."""
        if self.micro_batches_per_worker:
            return max_partial_sums(self.micro_batches_per_worker)
        return max_partial_sums_in_any_world(-(-largest_batch // self.micro_batch), min_workers)

    def is_complete(self, steps: int, epochs: int) -> bool:
        return any(
            limit is not None and done >= limit for done, limit in zip((epochs, steps), self.limits, strict=True)
        )

    def is_finished(self, progress: Progress) -> bool:
        """Whether the loop has reached its limits, or the script has ended it under the same limits."""
        steps = progress.step - progress.extra_steps
        return progress.broke_out == self.limits or self.is_complete(steps, progress.cursor.epoch)

    def describe(self) -> dict[str, object]:
        """What the members of one run must agree on."""
        names = ("micro_batch_size", *_SIZES, "epochs", "max_steps", "shuffle", "drop_last", "lr_scaling", "rebatch")
        facts = {name: getattr(self, name) for name in names}
        return facts | ({self.schedule.name: self.schedule} if self.schedule else {})

    def _in_positions(self, scheduled: int | None) -> int:
        size: Any = scheduled or self.global_batch_size or self.micro_batches_per_step
        return int(size if self.micro_batches_per_step is None else size * self.micro_batch)

    def _require_sizes(self) -> None:
        given = [name for name in _SIZES if getattr(self, name) is not None]
        if self.has_loader and given not in (["micro_batches_per_step"], ["micro_batches_per_worker"]):
            raise UsageError(
                "with a DataLoader, each of its batches is a micro-batch. Give job.steps no global_batch_size, and "
                "exactly one of micro_batches_per_step (the batches in a step, over all workers) and "
                "micro_batches_per_worker (a step that grows with the world)"
            )
        if len(given) != 1:
            raise UsageError(
                "give job.steps exactly one of global_batch_size (a fixed batch, in samples), micro_batches_per_step "
                "(the same, in micro-batches) and micro_batches_per_worker (a batch that grows with the world)"
            )
        if self.micro_batch_size is None and not self.has_loader:
            raise UsageError("job.steps needs micro_batch_size, the samples in one forward pass, or else a DataLoader")
