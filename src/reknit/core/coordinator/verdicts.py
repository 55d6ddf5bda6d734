"""What follows when members find that they differ, in their state or in their arithmetic. `core.voting` has the vote.

The odd members are put out. If a wrong gradient may have reached the others, all are replaced, and the job resumes from
a checkpoint. A difference that returns is the script's, and ends the job. If joiners lack state that the script has
not tracked, the members are right: they train on, and no worker may join them or take their place.
"""

from msgspec.structs import replace

from reknit.core.coordinator import failures
from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.events import Cause, Kind
from reknit.core.lifecycle import Trigger
from reknit.core.messages import Blame, Fault, Verdict
from reknit.core.record import EXIT_FAILED, EXIT_REQUEUE, Exit, Failure, dismissal

_DIVERGED = Exit(cause=Cause.EVICTED, status=EXIT_REQUEUE, summary="was evicted for differing from the others")
_MISCALCULATED = Exit(
    cause=Cause.EVICTED,
    status=EXIT_REQUEUE,
    summary="was evicted for computing a wrong gradient",
    blame=Blame.UNFIT_DEVICE,
)


def find_new(ctx: CoordinatorContext, workers: list[int]) -> Verdict | None:
    """A member goes on reporting a verdict until it has a new group."""
    acted_on = ctx.record.verdict.generation if ctx.record.verdict else -1
    verdicts = filter(None, (ctx.report(worker).verdict for worker in workers))
    is_hiding = ctx.record.hides_joins
    return next((each for each in verdicts if (is_hiding if each.is_bad_copy else each.generation > acted_on)), None)


def carry_out(ctx: CoordinatorContext, verdict: Verdict) -> None:
    """Call this once the whole group has reported."""
    if verdict.is_bad_copy:
        ctx.record.hides_joins = False
        ctx.log(Kind.WARNING, verdict.reason, step=verdict.step)
        return
    record, failure = ctx.record, Failure(EXIT_FAILED, f"reknit.ReplicaError: {verdict.reason}", None)
    blames_lead = not verdict.is_arithmetic and record.lead in verdict.odd
    has_returned = _has_returned(verdict, record.verdict) or (blames_lead and record.blamed_lead)
    record.verdict, record.blamed_lead = verdict, record.blamed_lead or blames_lead
    odd = list(filter(ctx.is_working, verdict.odd))
    if verdict.is_tainted:
        message = f"a wrong gradient may have reached every member since step {verdict.sound_after}"
        ctx.log(Kind.WARNING, message, step=verdict.step, cause=Cause.TAINTED)
    if verdict.is_untracked:
        _close_to_joiners(ctx, verdict, odd, failure)
    elif has_returned and not verdict.is_tainted and _are_newcomers(verdict):
        _keep_out(ctx, verdict, odd, failure)
    elif verdict.is_arithmetic and not verdict.odd and not verdict.is_tainted:
        ctx.plan_end(failures.as_result(failure))
    elif has_returned or _cannot_go_back(ctx, verdict):
        record.dismissal = dismissal(verdict.reason, Fault.REPLICAS)
        again = "The members have differed before. " if has_returned else ""
        ctx.end(failures.as_result(failure, f"{again}This state was not checkpointed."))
    else:
        ctx.log(Kind.WARNING, verdict.reason, step=verdict.step)
        _put_out(ctx, verdict, odd)
        if verdict.is_tainted:
            _go_back(ctx, verdict, failure)


def keep_all_out(ctx: CoordinatorContext) -> None:
    for worker in set(ctx.working()).difference(ctx.group()):
        ctx.dismiss(worker, "is kept out, since it would lack the script's untracked state")


def _close_to_joiners(ctx: CoordinatorContext, verdict: Verdict, odd: list[int], failure: Failure) -> None:
    record = ctx.record
    record.untracked = verdict.reason
    if verdict.is_tainted:
        record.dismissal = replace(dismissal(verdict.reason, Fault.REPLICAS), untracked=verdict.reason)
        ctx.end(failures.as_result(failure, "This state was not checkpointed."))
        return
    ctx.log(Kind.WARNING, f"{verdict.reason}. The others train on, but no worker can join them", step=verdict.step)
    for worker in odd:
        ctx.dismiss(worker, "is kept out")


def _has_returned(verdict: Verdict, earlier: Verdict | None) -> bool:
    """Whether the job has not got past the last difference, or no newcomer has done better than the last odd one."""
    if earlier is None or earlier.is_arithmetic or verdict.is_arithmetic:
        return False
    if _are_newcomers(verdict) and _are_newcomers(earlier):
        return verdict.newest_voter < min(earlier.odd)
    return verdict.sound_after <= earlier.step


def _are_newcomers(verdict: Verdict) -> bool:
    return bool(verdict.odd) and set(verdict.odd).isdisjoint(verdict.voters)


def _cannot_go_back(ctx: CoordinatorContext, verdict: Verdict) -> bool:
    is_undecided = verdict.is_arithmetic and not verdict.odd  # The wrong device would get a new worker.
    is_ending = ctx.record.pending_result is not None
    return verdict.is_tainted and (is_undecided or is_ending or not verdict.has_checkpoint)


def _keep_out(ctx: CoordinatorContext, verdict: Verdict, odd: list[int], failure: Failure) -> None:
    """Newcomers keep differing. If they have a machine to themselves it is at fault, and otherwise the script is."""
    homes = ctx.nodes_of(odd)
    if homes.isdisjoint(ctx.nodes_of(ctx.record.workers.keys() & verdict.voters)):
        for node in sorted(homes):
            failures.expel(ctx, node, "was refused", EXIT_FAILED, failure)
    elif verdict.may_be_untracked:
        _close_to_joiners(ctx, verdict, odd, failure)
    else:
        ctx.plan_end(failures.as_result(failure, "The last worker that joined came out different too."))
        _put_out(ctx, verdict, odd)


def _put_out(ctx: CoordinatorContext, verdict: Verdict, odd: list[int]) -> None:
    exit = _MISCALCULATED if verdict.is_arithmetic else _DIVERGED
    for worker in odd:
        if ctx.is_working(worker):  # An eviction can take a whole node with it.
            failures.handle_failure(ctx, worker, exit, is_alone=not verdict.is_tainted)


def _go_back(ctx: CoordinatorContext, verdict: Verdict, failure: Failure) -> None:
    record = ctx.record
    for worker in ctx.group():
        ctx.dismiss(worker, "is replaced")
        record.workers[worker].dismissal = dismissal(verdict.reason, Fault.REPLICAS)
    ctx.fire(Trigger.WORKER_LOST)
    record.failure, record.goes_back = failure, verdict.is_arithmetic
