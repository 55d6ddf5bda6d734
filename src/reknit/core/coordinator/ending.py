"""The end of a job that heals: its last checkpoint, and the code after the loop."""

from msgspec.structs import replace

from reknit.core.coordinator import groups
from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.coordinator.failures import as_result
from reknit.core.events import Kind, Outcome
from reknit.core.lifecycle import SaveStatus, Trigger
from reknit.core.membership import WorkerState
from reknit.core.messages import Action, Place
from reknit.core.record import EXIT_FAILED, DesiredState, JobResult, SaveAnswer, dismissal


def finish(ctx: CoordinatorContext, holders: list[int], *, finished: bool) -> None:
    record = ctx.record
    if record.lifecycle.checkpoint is not SaveStatus.CURRENT:
        reason = "training is complete" if finished else "the job is ending"
        groups.save(ctx, holders, reason, is_final=finished or not _can_refuse_stop(ctx))
    elif record.pending_result:
        ctx.end(record.pending_result)
    else:
        released = set(holders)
        for worker in ctx.working():
            record.workers[worker].desired = DesiredState.RELEASED if worker in released else DesiredState.DISMISSED
        record.dismissal = dismissal("training was complete before this worker could join")
        if (last := record.errors.of_last_lead) and last[0] == ctx.report(holders[0]).round:
            record.errors.unhealed = last[1]  # It died below the last inner loop, where it may have been saving.
        ctx.direct(Action.RELEASE, holders)
        step = ctx.report(holders[0]).step
        record.final_steps[record.loop - 1 :] = [step]
        ctx.log(Kind.RELEASED, f"training is complete after {ctx.name_step(step)}", step=step, worker=record.lead)


def finish_save(ctx: CoordinatorContext) -> None:
    """Every member has carried out SAVE. If the write failed, only a job that can still train goes on."""
    record = ctx.record
    if record.lead is None:
        return
    report = ctx.report(record.lead)
    for node in asking_to_save(ctx) if report.round else ():
        record.nodes[node].saved = SaveAnswer(ctx.views[node].saves, report.step, report.problem)
    if record.lifecycle.checkpoint is SaveStatus.CURRENT:
        return
    ctx.fire(Trigger.SAVE_FAILED if report.problem else Trigger.SAVED)
    if not report.problem:
        record.saved_step = report.step
        return
    if record.pending_result and record.pending_result.outcome is Outcome.FAILED:
        ctx.end(replace(record.pending_result, reason=f"{record.pending_result.reason} Also, {report.problem}"))
    elif report.at is not Place.END and _can_refuse_stop(ctx):
        _refuse_stop(ctx, report.problem)
    elif record.pending_result or report.at is Place.END or _all_leave(ctx):
        ctx.end(JobResult(Outcome.FAILED, EXIT_FAILED, report.problem))


def asking_to_save(ctx: CoordinatorContext) -> list[str]:
    """The nodes on which a `reknit checkpoint save` waits for its answer."""
    nodes = ctx.record.nodes
    return [node for node, view in ctx.views.items() if node in nodes and view.saves > nodes[node].saved.request]


def _all_leave(ctx: CoordinatorContext) -> bool:
    return all(ctx.record.membership.states[worker] is WorkerState.LEAVING for worker in ctx.group())


def _can_refuse_stop(ctx: CoordinatorContext) -> bool:
    """`reknit stop` can be refused, but a signal cannot."""
    result = ctx.record.pending_result
    is_asked = any(view.stop and view.stops for view in ctx.views.values())
    return result is not None and result.outcome is Outcome.STOPPED and is_asked and not _all_leave(ctx)


def _refuse_stop(ctx: CoordinatorContext, problem: str) -> None:
    record = ctx.record
    record.pending_result = None
    for node in record.nodes.keys() & ctx.views.keys():
        record.nodes[node].refused_stop = ctx.views[node].stops, problem
    ctx.log(Kind.STOP_REFUSED, f"the job does not stop, since its state would be lost: {problem}")


def after_release(ctx: CoordinatorContext) -> None:
    """The job succeeds when the lead has run the code after the loop. If the lead is lost, one worker reruns it."""
    record = ctx.record
    if record.pending_result is None:
        if record.lead not in record.workers:
            ctx.fire(Trigger.LEAD_LOST_AFTER_LOOP)
            record.errors.unhealed = None
            for worker in record.membership.members:
                record.membership.forget(worker)
            ctx.direct(Action.REPORT, [])
            ctx.log(Kind.REGROUPING, "the lead was lost after the loop: one worker reruns from the final checkpoint")
        return
    released = [worker for worker, spec in record.workers.items() if spec.desired is DesiredState.RELEASED]
    is_success = record.pending_result.outcome is Outcome.FINISHED
    if is_success and any(ctx.view(worker).exit is None for worker in released):
        return  # `hangs.watch_stalls` has the deadline.
    if is_success and record.loop < record.last_loop:
        reason = (
            f"the script has ended after loop {record.loop}, but this run has got as far as loop {record.last_loop}, "
            "so the result is not the run's. Every launch must begin every loop, even one that is finished"
        )
        record.pending_result = JobResult(Outcome.FAILED, EXIT_FAILED, reason)
    failure = record.errors.unhealed if is_success else None
    ctx.end(as_result(failure, "No other worker has done that work.") if failure else record.pending_result)
