"""What a loop needs of the place that its batches come from. A new kind of source implements `BatchSource`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from reknit.core.partition import Assignment, WorkSplit
from reknit.training.data.changes import DatasetChanges
from reknit.training.data.outline import Outline
from reknit.training.data.plan import BatchPlan
from reknit.training.state.progress import LaneCursor, Progress
from reknit.training.state.tracked import TrackedObjects

Extras = Callable[[Assignment], list[int]]
"""Gives the positions of the other members' micro-batches that this one computes too, after its own."""


class MicroBatch(NamedTuple):
    position: int
    """The micro-batch's place in the step."""
    samples: int
    seed: int
    """The seed for the script's work on it."""
    data: Any
    is_extra: bool = False
    """It is computed only to be compared, and adds no gradient."""


class Share(NamedTuple):
    """One member's part of a step."""

    assignment: Assignment
    """Which member computes which of the step's micro-batches."""
    expected_samples: int
    """The samples of the whole step. This is the same on every member, but a stream may fall short of it."""
    positions: Sequence[int]
    """The positions of this member's own micro-batches, in order."""
    micro_batches: Iterator[MicroBatch]
    lanes: dict[int, LaneCursor]
    """For a stream: where this member's lanes are after the step."""
    outline: Outline
    may_accumulate: bool
    """Some member may have several micro-batches in this step, if only after a failure."""
    costs: Sequence[float] = ()
    """Those of all micro-batches of a rebatched step."""

    @classmethod
    def empty(cls) -> "Share":
        return cls((), 0, [], iter(()), {}, Outline(), False)


class BatchSource(Protocol):
    plan: BatchPlan
    changes: DatasetChanges
    """This exists from `open` on."""
    has_random_access: bool
    """Any member can read any micro-batch at no extra cost, so shares may move freely."""

    @property
    def counts_steps_cheaply(self) -> bool:
        """Whether `steps_in` may be called unasked."""

    def open(self, tracked: TrackedObjects, *, may_read: bool) -> dict[str, Any]:
        """Call this when the loop starts. Returns what `same_data` compares."""

    def describe(self) -> dict[str, object]:
        """What must be the same in every resume."""

    def steps_in(self, epochs: int) -> int | None:
        """None if that is not known ahead."""

    def max_partial_sums(self, min_workers: int) -> int:
        """The most partial sums that a member holds in exact mode, in any step and any world that may train."""

    def ends_epoch(self, progress: Progress, world_size: int) -> bool | None:
        """Whether the next step is the last of its epoch, or None if that shows only once it has been read."""

    def position_in_epoch(self, progress: Progress) -> int | None:
        """How many of the epoch's positions come before the next step. A stream does not know."""

    def warm_up(self, progress: Progress) -> None:
        """For a worker that is yet to join a job which has come at least this far."""

    def share(self, progress: Progress, split: WorkSplit, rank: int, also: Extras, world_size: int) -> Share:
        """`world_size` decides how many samples the step has, and `split` deals them out.

        For a further pass over the last committed step, give the progress from before that step.
        """

    def advance(self, progress: Progress, world_size: int, lanes: dict[int, LaneCursor]) -> None:
        """Move `progress` past a step that has committed. `lanes` are those of all members' shares."""

    def seek(self, progress: Progress, epoch: int, steps: int) -> None:
        """Move `progress` on to `steps` steps after the start of `epoch`. The batch must not grow with the world."""

    def peek(self, progress: Progress, stride: int) -> list[Any]:
        """Read every `stride`th of the next step's micro-batches in this process. That reseeds the generators."""

    def trial_micro_batch(self, progress: Progress, rank: int, world_size: int) -> MicroBatch | None:
        """Read the next step's first micro-batch anew, as `share` would. None means that it cannot be read twice."""

    def close(self) -> None:
        """End the loader processes."""


def count_steps(source: BatchSource) -> int | None:
    """The loop's length over all resumes, if that is known ahead."""
    epochs, max_steps = source.plan.limits
    if epochs is None:
        return max_steps
    steps = source.steps_in(epochs)
    return steps if steps is None or max_steps is None else min(steps, max_steps)
