"""What `Member` asks its worker to do. `training.rounds` does these things for real, and the tests simulate them.

Each docstring says what the worker sends back, if anything. Effects that involve the group may raise `GroupBroken`.
"""

from enum import IntEnum
from typing import NamedTuple

from reknit.core.debt import Debt
from reknit.core.messages import Directive, Position, Report, Verdict


class GroupBroken(Exception):
    """A collective has failed, or was aborted because the coordinator replaced the group. The round can be retried."""

    def __init__(self, failure: str | None = None, verdict: Verdict | None = None) -> None:
        """With a `verdict`, the members give up a group that works, because they have found that they differ."""
        super().__init__(failure or "aborted")
        self.failure, self.verdict = failure, verdict


class Maintenance(IntEnum):
    """What a member has asked the group to do before its next step."""

    NOTHING = 0
    AUDIT = 1
    CHECKPOINT = 2
    """An audit, and then a checkpoint."""
    COPIES = 3
    """Both, and a named checkpoint that was paid late goes to the disks that have come since its step."""


class StateInfo(NamedTuple):
    """Where in the job a copy of the state was taken."""

    round: int = 0
    step: int = 0
    mid_step: bool = False
    """The script had already run the code above the next step's inner loop."""
    due: Maintenance = Maintenance.NOTHING
    debt: Debt = Debt()


class Publish(NamedTuple):
    """Show the supervisor where this worker is."""

    position: Position


class Send(NamedTuple):
    report: Report


class Wait(NamedTuple):
    """Block until the newest directive or the stop signal differs from what the member was last given."""


class Connect(NamedTuple):
    """Form the directive's group, or go on with the present one if the directive keeps it."""

    directive: Directive


class CloseGroup(NamedTuple):
    is_broken: bool = False
    """The group has failed. If this worker's own GPU was the cause, the worker raises that error and ends."""


class Commit(NamedTuple):
    """Enter the commit, and leave it once all have entered. Returns whether any member asked for a pause."""

    pause: bool


class Audit(NamedTuple):
    """Compare checksums of the state with the other members. A difference is a `GroupBroken` with a verdict."""

    joining: tuple[int, ...] = ()
    """The workers in a hidden join. If one of them differs, the verdict is that of `CheckCopies`."""
    are_ready: bool = True
    """The joiners have gone through their step. If not, the audit leaves them out."""


class CheckCopies(NamedTuple):
    """The part of an `Audit` that asks whether these joiners have the others' state."""

    joining: tuple[int, ...]


class Transfer(NamedTuple):
    """Take part in copying the state. Returns `Transferred`."""

    source: int
    joiners: tuple[int, ...]
    info: StateInfo
    may_hide: bool = False


class Transferred(NamedTuple):
    info: StateInfo | None
    """For a joiner, what the source gave."""
    is_hidden: bool = False
    """The large tensors have yet to travel, by `CopyWeights`."""


class CopyWeights(NamedTuple):
    """Begin to copy what a hidden join's `Transfer` left out. A joiner waits for it here, the others in their round."""


class Reshard(NamedTuple):
    """In a sharded job: find out who holds which shards and, if they `may_move`, copy them to their new owners."""

    directive: Directive
    may_move: bool


class FindCheckpoint(NamedTuple):
    """Returns `Found`."""


class Found(NamedTuple):
    step: int | None = None
    """That of the newest valid checkpoint."""
    problem: str | None = None
    """Why the job must not start afresh, although there is none."""
    has_other_command: bool = False


class LoadCheckpoint(NamedTuple):
    """Load the checkpoint that was found. Returns its `StateInfo`."""


class LoadShards(NamedTuple):
    """The same in a sharded job, where every member reads some parts. Only the source gets the `StateInfo` back."""

    directive: Directive


class SaveCheckpoint(NamedTuple):
    """It is for those that write, and in a sharded job for all members together.

    Unless it is in the `background`, it also writes the named checkpoints that are owed, and returns any problem.
    """

    info: StateInfo
    background: bool
    is_final: bool = False
    is_urgent: bool = False


class CopyFinals(NamedTuple):
    """Take part in copying the final checkpoints of finished loops to the members that cannot read them."""


class CopyNamed(NamedTuple):
    """Take part in copying the named checkpoints to the members' disks that lack them."""


class Recovered(NamedTuple):
    """A new group has committed its first round."""


Effect = (
    Publish
    | Send
    | Wait
    | Connect
    | CloseGroup
    | Commit
    | Audit
    | CheckCopies
    | Transfer
    | CopyWeights
    | Reshard
    | FindCheckpoint
    | LoadCheckpoint
    | LoadShards
    | SaveCheckpoint
    | CopyFinals
    | CopyNamed
    | Recovered
)
