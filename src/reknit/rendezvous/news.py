"""What a supervisor hears from its session."""

from dataclasses import dataclass, field

from reknit.core.events import Event
from reknit.core.messages import Entries
from reknit.core.record import Record, Verdict


@dataclass(frozen=True)
class Trouble:
    """The job's record is out of reach."""

    reason: str
    contested: bool = False
    """The job has a node outside the group, which could be resuming from a checkpoint without this one."""
    hopeless: bool = False
    """Another job holds the id now, so the record will never come back."""


@dataclass(frozen=True)
class News:
    record: Record | None = None
    """Not to be changed. It is the same object for as long as the record is the same."""
    entries: Entries | None = None
    verdict: Verdict | None = None
    """This node must end."""
    events: list[Event] = field(default_factory=list)
    """Each is given once."""
    stay: bool = False
    """This node's part is over or ending, but it hosts the store that the others still use."""
