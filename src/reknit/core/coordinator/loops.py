"""A job of several loops: how it goes on to the next one, and how late workers get past those that are finished.

At the end of a loop the members are released, as at the end of a job. Only when they report at a further loop does the
job turn out to have one. That loop then begins as a job does, from its newest checkpoint or from the lead's state.

A worker that starts later runs the script from the top. At each finished loop it loads that loop's final checkpoint by
itself. It needs the coordinator only if it cannot read that file.
"""

from reknit.core.coordinator import hangs
from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.events import Kind, Outcome
from reknit.core.lifecycle import Phase, Trigger
from reknit.core.messages import Action
from reknit.core.record import Breaks, DesiredState


def await_next(ctx: CoordinatorContext) -> None:
    """The lead must be among those that arrive, since it may have had work of its own between the loops."""
    record = ctx.record
    if not (ahead := _ahead(ctx)):
        return
    released = [worker for worker, spec in record.workers.items() if spec.desired is DesiredState.RELEASED]
    done = [worker for worker in released if (exit := ctx.view(worker).exit) and not exit.was_asked]
    is_lead_done = record.pending_result is not None and record.pending_result.outcome is Outcome.FINISHED
    if done or is_lead_done:
        record.pending_result = None if is_lead_done else record.pending_result
        ctx.end_for_misuse(
            f"after loop {record.loop}, worker {ahead[0]} began a further job.steps while worker "
            f"{done[0] if done else record.lead} ran the script to its end. Begin each loop on every member alike, "
            "and not under `if job.is_lead`"
        )
    elif any(worker not in ahead and ctx.view(worker).exit is None for worker in released):
        hangs.mark_stuck(ctx, [worker for worker in released if ctx.view(worker).exit is None])
    elif record.lead in ahead and record.pending_result is None:
        _begin_next(ctx, ahead)


def make_room_for_a_rerun(ctx: CoordinatorContext) -> None:
    """If the lead was lost with its node, every slot that is left may have a worker that waits at the next loop."""
    if ctx.record.lifecycle.phase is Phase.RERUN and not ctx.working() and (ahead := _ahead(ctx)):
        ctx.remove_worker(ahead[-1])


def needing_finals(ctx: CoordinatorContext) -> list[int]:
    return [worker for worker in ctx.working() if ctx.report(worker).at and ctx.report(worker).lacks_final]


def copy_finals(ctx: CoordinatorContext, workers: list[int]) -> None:
    ctx.direct(Action.COPY, sorted(workers), spans_nodes=True)
    ctx.log(Kind.REGROUPING, "copying the final checkpoints of earlier loops to the workers that cannot read them")


def _ahead(ctx: CoordinatorContext) -> list[int]:
    """The released workers that wait at the next loop."""
    loop = ctx.record.loop
    return [worker for worker in ctx.record.workers if ctx.report(worker).loop > loop and not ctx.view(worker).exit]


def _begin_next(ctx: CoordinatorContext, workers: list[int]) -> None:
    record = ctx.record
    for worker, spec in list(record.workers.items()):
        record.membership.forget(worker)
        if worker in workers:
            spec.desired = DesiredState.WORK
            record.membership.announce(worker)
        elif spec.desired is DesiredState.RELEASED:
            ctx.remove_worker(worker)
    record.loop += 1
    record.preparer = record.lead
    # All of these are about rounds or steps, which count from the start again.
    record.round_failures, record.resumes, record.breaks, record.verdict = {}, (0, 0), Breaks(), None
    record.late_checkpoint = 0
    record.errors.of_last_lead = record.errors.unhealed = record.dismissal = None
    ctx.fire(Trigger.NEXT_LOOP)
    ctx.direct(Action.REPORT, [])
