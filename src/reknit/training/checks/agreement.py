"""What each member tells the others at the end of a pass, and the check that all of them have done the same step."""

from msgspec import Struct

from reknit.core.effects import Maintenance
from reknit.core.timings import Timing
from reknit.core.voting import Result, Standing
from reknit.errors import UsageError
from reknit.training.checks.forward_writes import Writes
from reknit.training.comm.group import Group
from reknit.training.context import Context
from reknit.training.data.outline import Outline, require_same_outlines
from reknit.training.data.plan import BatchPlan
from reknit.training.reduce.buffers import Shapes
from reknit.training.rounds.audit import Sums, bad_copy, dict_checksums, require_same_dicts
from reknit.training.state.progress import LaneCursor
from reknit.training.step.metrics import MicroBatchResult


class Contribution(Struct, array_like=True):
    """All that a member adds to the sum, other than tensors."""

    results: list[MicroBatchResult]
    touched: bytes
    """A bit for each parameter that it gave a gradient."""
    has_late_gradient: bool
    lanes: dict[int, LaneCursor]
    weight_per_sample: float
    due: Maintenance
    standing: Standing
    spot_checks: list[Result]
    writes: Writes
    resized_buffers: Shapes
    timing: Timing
    # The rest must be the same on every member. Most are checksums.
    outline: Outline
    dicts: int
    bucket_layout: int
    buffer_layout: int


def require_agreement(context: Context, plan: BatchPlan, group: Group, parts: list[Contribution], step: int) -> None:
    """A worker in a hidden join has run the code above the inner loop without the weights, so it may differ."""
    joining = context.rounds.member.joining
    members = [part for part in parts if part.standing.worker not in joining]
    outlines = {part.standing.worker: part.outline for part in members}
    require_same_outlines(outlines, step, context.state.progress, plan, context.warn)
    if len({part.dicts for part in members}) > 1:
        sums = dict(
            zip(group.members, group.exchange("dicts", dict_checksums(context.state.tracked), Sums), strict=True)
        )
        require_same_dicts([part.standing for part in members], list(map(sums.__getitem__, outlines)), step)
    _require_same_layouts(members, step)
    for part in parts if joining else ():
        if (part.bucket_layout, part.buffer_layout) != (members[0].bucket_layout, members[0].buffer_layout):
            raise bad_copy(group, part.standing.worker, "set of trained parameters", step)


def _require_same_layouts(parts: list[Contribution], step: int) -> None:
    first, *others = parts
    for other in others:
        if other.bucket_layout != first.bucket_layout:
            raise UsageError(
                f"at step {step}, members train different parameters. Change requires_grad and the optimizers' "
                "parameter groups alike on every member, and not under `if job.is_lead`"
            )
        if other.buffer_layout != first.buffer_layout:
            raise UsageError(
                f"at step {step}, members have different buffers. If a layer makes one in its first forward pass, "
                "run one forward pass before the loop"
            )
