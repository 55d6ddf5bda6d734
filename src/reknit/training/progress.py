"""What reknit itself adds to the tracked state. Checkpoints hold it, so it is part of their format."""

from typing import NamedTuple

from msgspec import Struct

from reknit.core.order import Cursor
from reknit.core.scaling import Ramp


class LaneCursor(NamedTuple):
    """The next sample of one lane of a stream."""

    epoch: int = 0
    shard: int = 0
    """Among the shards of the lane's route in that epoch."""
    offset: int = 0
    """Among all the samples of that shard."""


class Progress(Struct, kw_only=True):
    step: int = 0
    """Steps completed."""
    cursor: Cursor = Cursor()
    lanes: dict[int, LaneCursor] = {}
    """For a stream: where each lane is that has moved."""
    orders: dict[int, int] = {}
    """With `order=`: the fingerprint of each epoch that the last step drew on."""
    ramp: Ramp | None = None
    weight_per_sample: float = 1.0
    """In the last step. It keeps gradients near their final size before the step's weight is known."""
    broke_out: tuple[int | None, int | None] | None = None
    """`epochs` and `max_steps`, if the script ended the job with a `break`."""
    version_base: int = 0
    """The version of the checkpoint that this run resumed from."""
