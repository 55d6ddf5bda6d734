"""The one interface through which checks and recorders watch a step.

To add one, subclass `Observer`, and list it in `_observers` of `api/parts.py`.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.amp.grad_scaler import GradScaler

from reknit.core.effects import Maintenance
from reknit.core.partition import Assignment
from reknit.training.comm.group import Group
from reknit.training.data.source import MicroBatch, Share
from reknit.training.reduce.buffers import Buffers
from reknit.training.step.metrics import MicroBatchResult, RoundMetrics
from reknit.training.step.trial import Trial


@dataclass
class Attempt:
    """One try at a pass over a step. A fault ends it, and the pass goes on with another."""

    step: int
    is_further: bool
    """The step has had a pass before this one."""
    group: Group
    share: Share
    buffers: Buffers
    expected_weight: float
    """A guess at the step's total weight. Each gradient is divided by it, and the sum is corrected afterwards."""
    results: list[MicroBatchResult] = field(default_factory=list)
    """One for each micro-batch that this member has finished."""
    results_by_rank: list[list[MicroBatchResult]] = field(default_factory=list)
    """Every member's, once they have been exchanged."""

    @property
    def first_rank(self) -> int:
        """The member that has computed the step's first micro-batch."""
        return min((each[0].position, rank) for rank, each in enumerate(self.results_by_rank) if each)[1]


class Committed(NamedTuple):
    """The pass stands, and `.grad` holds the mean over its whole batch."""

    metrics: RoundMetrics
    world_size: int
    ends_epoch: bool
    has_gradient: bool


class Observer:
    """The methods are in the order in which a step calls them. Every member must have the same observers."""

    report_type: Any = None
    """The type of what `report` returns, for msgspec. Without one, `judge` is not called."""

    def enter_step(self, step: int) -> None:
        """The script is about to run the code above its inner loop."""

    def before_pass(self, step: int) -> None:
        """The script has reached its inner loop."""

    def wants_trial(self, group: Group, step: int) -> bool:
        """Whether all members should first compute the step's first micro-batch, to compare. All must answer alike."""
        return False

    def judge_trial(self, group: Group, own: Trial | None) -> None:
        """This is called for the observer that has wanted the trial. None means that the data does not allow one."""

    def before_attempt(self, group: Group, step: int) -> None:
        """The members have a group, and are about to divide the step's micro-batches."""

    def extra_micro_batches(self, assignment: Assignment) -> list[int]:
        """The positions of other members' micro-batches that this one should compute too. They add no gradient."""
        return []

    def before_micro_batch(self, batch: MicroBatch) -> None:
        pass

    def before_backward(self, scaler: GradScaler | None) -> None:
        pass

    def after_micro_batch(self, batch: MicroBatch) -> None:
        pass

    def report(self, attempt: Attempt) -> Any:
        """This member has computed its share. What this returns travels with its losses, at no further cost."""

    def maintenance_after(self, step: int) -> Maintenance:
        """What the members should do between this step and the next."""
        return Maintenance.NOTHING

    def judge(self, attempt: Attempt, reports: dict[int, Any]) -> bool:
        """`reports` has every member's, by its worker id and in rank order. Collectives may be begun here.

        Return False to have the pass done again, which all members must decide alike. Later observers are then skipped.
        """
        return True

    def judge_sum(self, attempt: Attempt, metrics: RoundMetrics) -> bool:
        """The gradients have been summed. The answer means what that of `judge` does."""
        return True

    def after_commit(self, attempt: Attempt, committed: Committed) -> None:
        pass

    def leave_step(self, step: int) -> None:
        """The script has run the code below its inner loop."""

    def before_save(self, is_final: bool) -> None:
        """This member is about to write a checkpoint. An error keeps it from that."""

    def close(self) -> None:
        """The loop has ended, in whatever way."""
