"""Named points at which a test can act, for example to kill the worker exactly there. In a real job they do nothing."""

from collections.abc import Callable
from enum import StrEnum
from typing import Any


class Failpoint(StrEnum):
    DIRECTIVE = "directive"
    """The supervisor has sent something. The newest directive is passed. This is not the training thread."""
    STOP_SIGNAL = "stop signal"
    CONNECT = "connect"
    """A backend, which is passed, is about to connect. This is not the training thread either."""
    TRANSFER = "transfer"
    """A part of the state, which is passed, is on its way to the joiners."""
    ALL_REDUCE = "all-reduce"
    """A bucket is about to be summed."""
    REDUCE = "reduce"
    """The member has computed its share of a step, and has yet to exchange losses with the others."""
    EXCHANGED = "exchanged"
    """It has exchanged them."""
    WAIT = "wait"
    """It is about to wait for the collectives that it has begun."""
    COMMIT = "commit"
    """It holds a round's sum, and has yet to enter the commit."""
    COMMITTED = "committed"
    """It has left the commit, and has yet to apply the sum."""
    RESHARD = "reshard"
    """Shards are on their way to new owners."""
    UPDATED = "updated"
    """A sharded optimizer has updated this member's shards."""
    SHARE = "share"
    """New weights are on their way from their owners."""
    GATHER = "gather"
    """A block of a sharded model is being gathered."""
    DELIVER = "deliver"
    """A sharded model's gradients are on their way to their owners."""
    SAVE_PART = "save part"
    """As `SAVE`, for a member's part of a sharded checkpoint."""
    SAVE = "save"
    """A checkpoint is written, but has neither its checksum nor its name."""


handlers: list[Callable[[Failpoint, Any], None]] = []


def reach(point: Failpoint, subject: Any = None) -> None:
    for handler in handlers:
        handler(point, subject)
