"""The arguments of `job.steps`, and how far the job has come through its data."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Struct

from reknit.core.partition import max_partial_sums, max_partial_sums_in_any_world
from reknit.core.sampling import Cursor
from reknit.core.scaling import Ramp, Scaling, require_count
from reknit.errors import UsageError


@dataclass(kw_only=True)
class BatchPlan:
    micro_batch_size: int
    global_batch_size: int | None
    micro_batches_per_worker: int | None
    epochs: int | None
    max_steps: int | None
    shuffle: bool
    order: Callable[[int], Iterable[int]] | None
    drop_last: bool
    collate_fn: Callable[[list[Any]], Any] | None
    num_workers: int
    lr_scaling: Scaling | None

    def __post_init__(self) -> None:
        if (self.global_batch_size is None) == (self.micro_batches_per_worker is None):
            raise UsageError(
                "give job.steps exactly one of global_batch_size (a fixed batch) "
                "and micro_batches_per_worker (a batch that grows with the world)"
            )
        require_count("num_workers", self.num_workers, least=0)
        for name in ("micro_batch_size", "global_batch_size", "micro_batches_per_worker", "epochs", "max_steps"):
            if (value := getattr(self, name)) is not None or name == "micro_batch_size":
                require_count(name, value)
                setattr(self, name, operator.index(value))  # NumPy's integers could not be checkpointed.
        if self.order is not None and not callable(self.order):
            raise UsageError("order must be a function of the epoch, as in order=lambda epoch: indices")
        if self.lr_scaling is not None and not isinstance(self.lr_scaling, Scaling):
            raise UsageError("lr_scaling must be a reknit.LinearScaling or a reknit.SqrtScaling")
        if self.lr_scaling is not None and self.global_batch_size is not None:
            raise UsageError(
                "lr_scaling is for a batch that grows with the world: use micro_batches_per_worker, "
                "or drop lr_scaling, since a fixed global_batch_size needs none"
            )

    @property
    def wraps(self) -> bool:
        """Steps run across the ends of epochs."""
        return self.epochs is None

    @property
    def limits(self) -> tuple[int | None, int | None]:
        return self.epochs, self.max_steps

    def batch_size(self, world_size: int) -> int:
        return self.global_batch_size or world_size * (self.micro_batches_per_worker or 1) * self.micro_batch_size

    def may_accumulate(self, micro_batches: int) -> bool:
        """Whether a member may have several of a step's micro-batches, if only after a failure."""
        return (self.micro_batches_per_worker or micro_batches) != 1

    def max_partial_sums(self, min_workers: int) -> int:
        """The most partial sums that a member holds in exact mode, in any world that may train."""
        if self.global_batch_size is None:
            return max_partial_sums(self.micro_batches_per_worker or 1)
        return max_partial_sums_in_any_world(-(-self.global_batch_size // self.micro_batch_size), min_workers)

    def is_complete(self, steps: int, epochs: int) -> bool:
        return any(
            limit is not None and done >= limit for done, limit in zip((epochs, steps), self.limits, strict=True)
        )

    def describe(self) -> dict[str, object]:
        """What the members of one run must agree on."""
        may_differ = ("order", "collate_fn", "num_workers")
        return {name: value for name, value in vars(self).items() if name not in may_differ}


class LaneCursor(NamedTuple):
    """The next sample of one lane of a stream."""

    epoch: int = 0
    shard: int = 0
    """Among the shards of the lane's route in that epoch."""
    offset: int = 0
    """Among all the samples of that shard."""


class Progress(Struct, kw_only=True):
    """What reknit itself adds to the tracked state. Checkpoints store these field names, so they must not change."""

    step: int = 0
    """Steps completed."""
    cursor: Cursor = Cursor()
    lanes: dict[int, LaneCursor] = {}
    """For a stream: where each lane is that has moved."""
    epoch_length: int | None = None
    """The dataset's length when the cursor's epoch began."""
    listings: dict[str, int] = {}
    """Checksums of the dataset's lists in that epoch."""
    loads_like_torch: bool = False
    """Whether `__getitems__` and a sampler's `set_epoch` are called. A job that began without keeps its samples."""
    orders: dict[int, int] = {}
    """With `order=`: the fingerprint of each epoch that the last step drew on."""
    verified: int | None = None
    """With `verify_every`: the last step whose arithmetic was checked, or at which the checks began."""
    spoiled_in: int | None = None
    """The step after which a buffer or an optimizer's state was first found not to be finite, if it still is."""
    ramp: Ramp | None = None
    weight_per_sample: float = 1.0
    """In the last step. It keeps gradients near their final size before the step's weight is known."""
    broke_out: tuple[int | None, int | None] | None = None
    """`epochs` and `max_steps`, if the script ended the job with a `break`."""
    version_base: int = 0
    """The version of the checkpoint that this run resumed from."""
