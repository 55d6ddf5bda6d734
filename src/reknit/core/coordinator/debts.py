"""The coordinator's part in `core.debt`: it acts when a named checkpoint is owed that the lead cannot write."""

from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.coordinator.failures import as_result
from reknit.core.debt import Named
from reknit.core.events import Kind, Outcome
from reknit.core.lifecycle import Trigger
from reknit.core.record import EXIT_FAILED, Failure, dismissal


def unpaid(ctx: CoordinatorContext, holders: list[int]) -> list[Named]:
    return [each for worker in holders for each in ctx.report(worker).unpaid if each.step > ctx.record.saved_step]


def go_back_if_lost(ctx: CoordinatorContext, holders: list[int]) -> bool:
    """Call this once the next group's lead is chosen. Returns whether the members were dismissed."""
    record = ctx.record
    lost = next((each for each in unpaid(ctx, holders) if not each.can_be_paid(record.lead, holders)), None)
    if lost is None:
        return False
    cause = (
        f"the checkpoint {lost.name!r} of {ctx.name_step(lost.step)} could not be written, and the workers that kept "
        "it have gone"
    )
    record.failure = Failure(EXIT_FAILED, cause, None)
    ctx.fire(Trigger.WORKER_LOST)
    if record.pending_result is None:
        ctx.log(Kind.WARNING, f"{cause}, so the job goes back to its newest checkpoint to save it again")
    elif record.pending_result.outcome is not Outcome.FAILED:
        record.pending_result = as_result(record.failure, "A resume will come by that step again.")
    for worker in holders:
        ctx.dismiss(worker)
        record.workers[worker].dismissal = dismissal(cause)
    return True
