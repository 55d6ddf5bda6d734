"""What is different when no member holds the whole state. `core.placement` decides who owns which shard.

Each report says which shards the worker holds. Members move shards by themselves, whenever a group forms before a
step, and drop one only once its new owners have it. That leaves two things to the coordinator: a leaver must hand its
shards over before it goes, and a shard that nobody holds ends the members' state.
"""

from reknit.core.coordinator import failures
from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.events import Kind, Outcome
from reknit.core.lifecycle import Phase, SaveStatus, Trigger
from reknit.core.record import EXIT_FAILED, Failure, dismissal


def count_lost(ctx: CoordinatorContext, holders: list[int]) -> int:
    """How many shards none of these workers holds."""
    held, total = 0, 0
    for holding in filter(None, (ctx.report(worker).shards for worker in holders)):
        held, total = held | int.from_bytes(holding.held, "little"), holding.total
    return total - held.bit_count()


def must_hand_over(ctx: CoordinatorContext, leavers: set[int], others: list[int]) -> bool:
    """Whether some leaver holds a shard, and the others have the memory for all of them."""
    holdings = filter(None, (ctx.report(worker).shards for worker in leavers))
    return any(any(holding.held) for holding in holdings) and len(others) >= ctx.fewest_that_fit()


def give_up_state(ctx: CoordinatorContext, holders: list[int], lost: int) -> None:
    """What is left is of no use, so the job goes on as if every member had been lost."""
    record = ctx.record
    what = f"every owner of {lost} of the sharded parameters"
    if record.lifecycle.checkpoint is SaveStatus.CURRENT:
        reason = f"{what} has gone, so the job will resume from the checkpoint that it has just saved"
    else:
        reason = f"{what} was lost at once, so the job can only go on from a checkpoint"
        reason += " or from its start" * (record.lifecycle.phase is Phase.FRESH)
        first = record.failure if ctx.in_incident else None
        cause = f"{first.reason}, and {what} was lost with it" if first else f"{what} was lost"
        record.failure = Failure((first and first.status) or EXIT_FAILED, cause, first.detail if first else None)
        ctx.fire(Trigger.WORKER_LOST)
        if record.pending_result and record.pending_result.outcome is Outcome.STOPPED:
            record.pending_result = failures.as_result(record.failure, "The job had not yet saved its state.")
    if record.pending_result is None:
        ctx.log(Kind.WARNING, reason, step=ctx.report(holders[0]).step)
    for worker in holders:
        ctx.dismiss(worker)
        record.workers[worker].dismissal = dismissal(reason)
