"""Where the state comes from when no worker holds it: at a launch, or after all its holders were lost."""

from reknit.core.coordinator import groups, loops, scheduling
from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.coordinator.failures import as_result
from reknit.core.coordinator.scheduling import TRIES, shortage_among, unusable_slots
from reknit.core.events import Kind, Outcome
from reknit.core.lifecycle import Phase
from reknit.core.messages import Action
from reknit.core.record import EXIT_FAILED, JobResult

_EXITED = JobResult(Outcome.FINISHED, 0, "the script has exited from inside the loop")
_EXITED_UNSAVED = JobResult(
    Outcome.FAILED,
    EXIT_FAILED,
    "the script has exited from inside the loop, and its last step is not saved, as happens with os._exit. End the "
    "loop with `break` or job.end_loop() first",
)
_UNREAD = (
    f"the checkpoints of node {{}} cannot be read: {TRIES} workers were lost while they tried, perhaps out of memory"
)


def find_state(ctx: CoordinatorContext) -> None:
    """Take the newest checkpoint, or start afresh if that loses nothing."""
    record = ctx.record
    workers = scheduling.expected_workers(ctx)
    arrived, needy = list(filter(ctx.is_at_the_loop, workers)), loops.needing_finals(ctx)
    if goes_on := _come_from_the_last_loop(ctx, arrived):
        workers = arrived  # They need not wait for a replacement.
    if record.pending_result:
        ctx.end(record.pending_result)
    elif ctx.in_incident and record.failure and record.failure.status == 0:
        ctx.end(_EXITED if record.lead in record.saved_at_exit else _EXITED_UNSAVED)
    elif record.lost_preparers >= TRIES and record.failure and record.lifecycle.phase is not Phase.RERUN:
        ctx.end(as_result(record.failure, f"{TRIES} leads in a row were lost before the loop."))
    elif not workers and not any(map(ctx.is_leaving, record.nodes)) and _has_no_usable_slot(ctx):
        idle = JobResult(Outcome.FINISHED, 0, "every worker has finished")
        ctx.end(as_result(record.failure, "No worker is left.") if ctx.in_incident and record.failure else idle)
    elif shortage := shortage_among(ctx, workers):
        scheduling.wait_for_more(ctx, shortage)
    elif not goes_on and (awaited := scheduling.awaited_slots(ctx)):
        if arrived == workers and ctx.is_new("awaited node"):
            name = record.nodes[min(awaited)[0]].name
            ctx.log(Kind.WAITING, f"waiting for a new worker on node {name}, which may have the newest checkpoint")
    elif _have_searched(ctx, workers):
        _start_from_what_was_found(ctx, workers)
    elif arrived == workers:
        _search(ctx, workers)
    elif needy and len(arrived) + len(needy) == len(workers):
        loops.copy_finals(ctx, workers)


def take_later_checkpoint(ctx: CoordinatorContext) -> None:
    """A node that comes late may have the newest checkpoint. Only early in a launch is that surely this job's own."""
    record = ctx.record
    if record.is_early and ctx.lasted("early") > ctx.settings.join_timeout_s:
        record.is_early = False
    if not record.is_early or record.pending_result:
        return
    offers = {worker: ctx.report(worker).later_checkpoint or 0 for worker in ctx.group()}
    if offers and (step := max(offers.values())) > record.late_checkpoint:
        record.run = ""
        record.late_checkpoint, spec = step, record.workers[max(offers, key=offers.__getitem__)]
        node = record.nodes[spec.node]
        node.failures.pop(spec.slot, None)  # Otherwise the search might not wait for this very slot.
        message = f"node {node.name} came late with the checkpoint of {ctx.name_step(step)}"
        ctx.log(Kind.WARNING, f"{message}, so all workers are replaced, and resume from that")
        for worker in ctx.group():
            ctx.dismiss(worker)


def _come_from_the_last_loop(ctx: CoordinatorContext, arrived: list[int]) -> bool:
    """Whether enough workers have gone straight on to this loop, with the lead that ended the last one."""
    record = ctx.record
    has_its_lead = record.loop > 1 and record.preparer in arrived and not record.lost_preparers
    return has_its_lead and not ctx.in_incident and not shortage_among(ctx, arrived)


def _search(ctx: CoordinatorContext, workers: list[int]) -> None:
    record = ctx.record
    if ctx.settings.max_nodes > 1:
        names = {name for worker in workers for name in ctx.report(worker).rolled_back}
        record.rolled_back = tuple(sorted(names.union(record.rolled_back)))
    # Checking a checkpoint means reading all of it.
    able = [worker for worker in workers if record.nodes[record.workers[worker].node].lost_searchers < TRIES]
    chosen = {record.lead, *{record.workers[worker].node: worker for worker in reversed(able)}.values()}
    ctx.direct(Action.FIND_CHECKPOINT, workers, searchers=tuple(each for each in able if each in chosen))


def _have_searched(ctx: CoordinatorContext, workers: list[int]) -> bool:
    """A searcher that is lost takes its answer with it."""
    directive = ctx.record.directive
    has_all_answers = all(map(ctx.is_working, directive.searchers))
    return directive.action is Action.FIND_CHECKPOINT and ctx.group() == workers and has_all_answers


def _has_no_usable_slot(ctx: CoordinatorContext) -> bool:
    """A job that has trained waits for a retired slot. In one that never has, the script is more likely at fault."""
    is_fresh = ctx.record.lifecycle.phase is Phase.FRESH
    return all(
        node in ctx.views and set(ctx.views[node].slots) <= (unusable_slots(entry) if is_fresh else set(entry.closed))
        for node, entry in ctx.record.nodes.items()
    )


def _start_from_what_was_found(ctx: CoordinatorContext, workers: list[int]) -> None:
    record = ctx.record
    found = {worker: step for worker in workers if (step := ctx.report(worker).checkpoint) is not None}
    unread = [_UNREAD.format(node.name) for node in record.nodes.values() if node.lost_searchers >= TRIES]
    problem = next(filter(None, [*(ctx.report(worker).problem for worker in workers), *unread]), None)
    lead = record.lead if record.lead in workers else workers[0]
    record.saved_step = 0
    if set(record.last_nodes) - ctx.nodes_of(workers):
        record.late_checkpoint = 0  # The node that has it may be the one that is missing, and may offer it again.
    if found:
        source = max(found, key=lambda each: (not ctx.report(each).has_other_command, found[each], each == lead))
        if _count_resume(ctx, found[source]):
            for message in unread:
                ctx.log(Kind.WARNING, message)
            ctx.log(Kind.RESUMED, f"resuming from the checkpoint of {ctx.name_step(found[source])}", step=found[source])
            record.errors.of_last_lead = None
            groups.train(ctx, [source], [worker for worker in workers if worker != source], restore=True)
    elif problem:
        ctx.end(JobResult(Outcome.FAILED, EXIT_FAILED, problem))
    elif record.loop > 1:  # Every worker has the final state of the last loop, which is as good as a checkpoint.
        if _is_prepared(ctx, workers) and _count_resume(ctx, 0):
            ctx.log(Kind.LOOP_STARTED, f"starting loop {record.loop}", step=0)
            _begin_afresh(ctx, workers)
    elif record.goes_back and record.verdict and record.verdict.may_start_over:
        if _is_prepared(ctx, workers):
            ctx.log(Kind.RESUMED, "starting from the beginning, as no verified step has a checkpoint yet", step=0)
            _begin_afresh(ctx, workers)
    elif record.lifecycle.phase is not Phase.FRESH:
        reason = "No worker holds the state, and there is no checkpoint to resume from."
        if ctx.settings.max_nodes > 1:
            reason += " If the run folders are not shared, look in those of the nodes that have left."
        ctx.end(as_result(record.failure, reason) if record.failure else JobResult(Outcome.FAILED, EXIT_FAILED, reason))
    elif _is_prepared(ctx, workers):
        _begin_afresh(ctx, workers)


def _is_prepared(ctx: CoordinatorContext, workers: list[int]) -> bool:
    """Whether one of these has run the code before the loop as the lead. If none is going to, make room for one."""
    preparer = ctx.record.preparer
    if preparer is None or not ctx.is_working(preparer):
        scheduling.replace_with_a_lead(ctx, workers)
    return preparer in workers


def _begin_afresh(ctx: CoordinatorContext, workers: list[int]) -> None:
    ctx.record.lead = preparer = ctx.record.preparer
    groups.train(ctx, [each for each in workers if each == preparer], [each for each in workers if each != preparer])


def _count_resume(ctx: CoordinatorContext, step: int) -> bool:
    """Return whether the job may resume. One that never reaches a newer checkpoint would do so for ever."""
    record = ctx.record
    # Each return for wrong arithmetic has retired a device, so those come to an end by themselves.
    if record.failure is None or not ctx.in_incident or record.goes_back:
        return True
    newest, times = record.resumes
    record.resumes = (step, 1) if step > newest else (newest, times + 1)
    if record.resumes[1] > TRIES:
        consequence = f"The job has resumed from step {step} {TRIES} times, and never reached a newer checkpoint."
        ctx.end(as_result(record.failure, consequence))
    return record.result is None
