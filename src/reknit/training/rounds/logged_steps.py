"""Reads from the event log what the steps after a checkpoint gave, in the workers that wrote that checkpoint."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from reknit.core.events import Cause, Kind, StepRow
from reknit.errors import UsageError
from reknit.masking import mask_url
from reknit.observe.log import RunLog
from reknit.training.checkpoints.folder import CheckpointId

FEW_STEPS = 4
"""Rounding errors grow from step to step, so only this many are compared, unless the bits must be equal."""
_MANY_STEPS = 4096
SAME_KERNELS, OTHER_KERNELS = 1e-5, 2e-2
"""Tolerances. The second allows for a forward pass in 16 bits."""
_NEW_WORKERS = (Kind.LAUNCHED, Kind.RESUMED, Kind.LOOP_STARTED)


class Logged(NamedTuple):
    loss: float
    samples: int
    world_size: int
    rate: float | None
    tolerance: float
    """The share of the loss by which the step may differ when it is done again."""


def read(run_dir: str, path: str, id: CheckpointId, job: str, tolerance: float) -> dict[int, Logged]:
    """By the step's number. It is empty if the log does not have that checkpoint, or a wrong gradient followed it.

    `job` has written it. A worker may be lost between publishing a checkpoint and logging that.
    """
    last = id.step + (FEW_STEPS if tolerance else _MANY_STEPS)
    rows: dict[int, StepRow] = {}
    found: dict[int, StepRow] | None = None
    of_its_step: dict[int, StepRow] = {}
    launch = None
    with suppress(UsageError):  # The log cannot be read.
        for event in RunLog(Path(run_dir)) if run_dir else ():
            if event.kind in _NEW_WORKERS:
                rows = {}
                launch = event.job or launch
            elif event.cause is Cause.TAINTED:
                rows.clear()
                rows = {}
            elif event.kind is Kind.CHECKPOINT and event.path == mask_url(path):
                found = rows
            elif event.steps and event.loop == id.loop:
                rows.update((row.number, row) for row in event.steps if id.step < row.number <= last)
                if launch == job and any(row.number == id.step for row in event.steps):
                    of_its_step = rows
    return {
        number: Logged(row.loss, row.samples, row.world_size, row.learning_rate, tolerance)
        for number, row in (of_its_step if found is None else found).items()
        if row.loss is not None
    }
