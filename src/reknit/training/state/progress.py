"""How far the job has come through its data."""

from typing import NamedTuple

from msgspec import Struct

from reknit.core.sampling import Cursor
from reknit.core.scaling import Ramp
from reknit.training.state.recipe import OLDER_RUN


class LaneCursor(NamedTuple):
    """The next sample of one lane of a stream."""

    epoch: int = 0
    shard: int = 0
    """Among the shards of the lane's route in that epoch."""
    offset: int = 0
    """The position among all the samples of that shard."""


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
    deals_like_ddp: bool = False
    """Under an adapter: whether a step has the samples of stock DDP. A job that began without keeps its order."""
    extra_steps: int = 0
    """How many more steps the job has taken than it would have, had it always had its present batch."""
    orders: dict[int, int] = {}
    """With `order=` or a `DataLoader`: the fingerprint of each epoch that the last step drew on."""
    sampler_generators: dict[str, str] = {}
    """With a `DataLoader`: the state of each of its sampler's own generators when the cursor's epoch began."""
    verified: int | None = None
    """With `verify_every`: the last step whose arithmetic was checked, or at which the checks began."""
    spoiled_in: int | None = None
    """The step after which a buffer or an optimizer's state was first found not to be finite, if it still is."""
    ramp: Ramp | None = None
    weight_per_sample: float = 1.0
    """The last step's value, which keeps gradients near their final size before a step's weight is known."""
    further_weights: dict[int, float] = {}
    """The same for a step's further passes, by their number from 1."""
    switches_parameters: bool = False
    """A micro-batch has changed which parameters require a gradient."""
    broke_out: tuple[int | None, int | None] | None = None
    """`epochs` and `max_steps`, if the script ended the job with a `break`."""
    lost_counters: str = ""
    """Names the script's untracked counters that bear on training. A resume would start those over."""
    run: str = OLDER_RUN
    """The id of the run, which is that of the job that began it."""
    version_base: int = 0
    """Is added to the version in a checkpoint's name, so that it rises from run to run."""
