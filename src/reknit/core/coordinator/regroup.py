"""The coordinator's side of the protocol. Read `core.member` first: it is the worker's side, and has the commit rule.

    REPORT ──► TRAIN ──► REPORT ──► ... ──► SAVE ──► RELEASE
      │          ▲
      └─► FIND_CHECKPOINT      when no worker holds the state

A failure leads to REPORT. For a join, a drain or a stop, the members pause and report by themselves, as they also do
after the last step. Once every surviving member has reported and waits, `_regroup` decides what comes next.
"""

from typing import Any

from msgspec.structs import replace

from reknit.core.coordinator import broken_groups, hangs, scheduling
from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.coordinator.failures import TRIES, as_result
from reknit.core.coordinator.scheduling import shortage_among
from reknit.core.events import Kind, Outcome, count
from reknit.core.lifecycle import Phase, SaveStatus, Trigger
from reknit.core.member import rounds_that_stand
from reknit.core.membership import WorkerState, WorldSizeError
from reknit.core.messages import Action, Place
from reknit.core.record import EXIT_FAILED, DesiredState, JobResult, dismissal

_PAUSE_WAIT_S = 1.0
"""Members all pause at the same place. If some take longer than this to get there, they are told to report."""
_SUCCESSOR_WAIT_SHARE = 2 / 3
"""The share of the shutdown timeout for `_awaits_successor`. The rest is for the last step, the save and the exit."""
_WHAT_IT_DID = {"step": "went on to a training step", "evaluation": "called job.evaluate", Place.END: "left the loop"}


def heal(ctx: CoordinatorContext) -> None:
    record = ctx.record
    if record.directive.action is Action.RELEASE:
        _after_release(ctx)
        return
    _admit_joiners(ctx)
    leavers = _find_leavers(ctx)
    if record.pending_result is None:
        scheduling.fill_slots(ctx)

    group, action = ctx.group(), record.directive.action
    hangs.mark_stuck(ctx, group if record.membership.size or action is not Action.REPORT else ctx.working())
    answered = [worker for worker in group if ctx.has_answered(worker)]
    if action in (Action.TRAIN, Action.SAVE) and _interrupt(ctx, group, answered):
        group, answered, action = ctx.group(), [], Action.REPORT
    if len(answered) == len(group):
        if action is Action.SAVE:
            _finish_save(ctx)
        broken_groups.charge(ctx, group)
        if record.result is None:
            _regroup(ctx, ctx.group(), leavers.intersection(record.workers))
    if record.directive.action is Action.TRAIN and not record.directive.pause and _should_pause(ctx, leavers):
        record.directive = replace(record.directive, pause=True)


def _admit_joiners(ctx: CoordinatorContext) -> None:
    """A joiner is a member once it has the state. Once it completes a round, its slot's failures are forgiven."""
    record = ctx.record
    for worker in ctx.group():
        spec, report = record.workers[worker], ctx.report(worker)
        if report.round:
            ctx.fire(Trigger.ROUND_COMPLETED)
        if report.holds_state and not record.membership.is_member(worker):
            record.membership.join(worker)
            if not spec.is_initial:
                ctx.log_worker(Kind.WORKER_JOINED, worker, f"has joined after step {report.step}", step=report.step)
        if report.has_committed:
            record.nodes[spec.node].failures.pop(spec.slot, None)


def _find_leavers(ctx: CoordinatorContext) -> set[int]:
    """Give notice to the workers that are to go, and return those that must first reach the end of a step."""
    record = ctx.record
    drains = {worker for node in record.nodes if node in ctx.views for worker in ctx.views[node].drains}
    addressed, leavers = set(record.directive.group), set()
    for worker in ctx.working():
        spec, state = record.workers[worker], record.membership.states[worker]
        node, view = record.nodes[spec.node], ctx.views.get(spec.node)
        if worker in drains and spec.slot not in node.closed:
            node.closed.append(spec.slot)
        unwanted = view is not None and (view.leaving or spec.slot not in view.slots)
        if not (unwanted or worker in drains or ctx.report(worker).leaving or state is WorkerState.LEAVING):
            continue
        if worker not in addressed:
            _dismiss(ctx, worker)
            continue
        leavers.add(worker)
        if state is WorkerState.ACTIVE:
            record.membership.give_notice(worker)
            ctx.log_worker(Kind.WORKER_LEAVING, worker, "will leave after its step")
    return leavers


def _interrupt(ctx: CoordinatorContext, group: list[int], answered: list[int]) -> bool:
    """Call for reports if the group cannot go on as it is, and return whether that was so."""
    directive = ctx.record.directive
    broken = next((worker for worker in answered if ctx.report(worker).broken), None)
    if len(group) < len(directive.group):
        reason = "a member was lost"
    elif broken is not None:
        reason = f"the group broke: {ctx.report(broken).broken}"
        broken_groups.count(ctx, ctx.report(broken).round, reason)
    elif len(answered) == len(group):
        return False
    elif hangs.is_deadlocked(ctx, group):
        reason = f"every member has waited for {ctx.settings.step_timeout_s:g} s"
        broken_groups.count(ctx, ctx.view(group[0]).position.round, reason, is_deadlock=True)
    elif hangs.has_diverged(ctx, group):
        reason = "members disagree on what comes next"
    elif answered and directive.action is Action.TRAIN and ctx.lasted("pause", directive.generation) > _PAUSE_WAIT_S:
        reason = f"worker {answered[0]} has paused and the others have not"
    else:
        return False
    ctx.direct(Action.REPORT, group)
    ctx.log(Kind.REGROUPING, f"calling for reports: {reason}")
    return True


def _should_pause(ctx: CoordinatorContext, leavers: set[int]) -> bool:
    """Whether the group that is training should pause before its next step."""
    group = ctx.record.directive.group
    changes = leavers & set(group) or _ready_joiners(ctx, leavers, set(group))
    return bool(ctx.record.pending_result or changes or shortage_among(ctx, list(group)))


def _regroup(ctx: CoordinatorContext, group: list[int], leavers: set[int]) -> None:
    """Decide what comes next. Every holder of the state waits for this."""
    record = ctx.record
    holders = [worker for worker in group if ctx.report(worker).holds_state]
    for worker in leavers - set(holders):
        _dismiss(ctx, worker)
    if not holders:
        _find_state(ctx)
    elif _are_aligned(ctx, holders) and broken_groups.can_regroup(ctx, ctx.report(holders[0]).round):
        place = ctx.report(holders[0]).at
        if record.lead not in holders:
            record.lead = min(holders, key=lambda worker: (worker in leavers, worker))
            if ctx.settings.max_nodes > 1:
                ctx.fire(Trigger.LEAD_DISK_LOST)
        if place is Place.EVALUATION:
            _within_a_step(ctx, holders)
        elif record.pending_result or place is Place.END:
            _finish(ctx, holders, finished=place is Place.END)
        else:
            _before_a_step(ctx, holders, leavers)


def _are_aligned(ctx: CoordinatorContext, holders: list[int]) -> bool:
    """Groups form only among members at the same place in the same round. Bring them there if they are not."""
    reports = {worker: ctx.report(worker) for worker in holders}
    newest = rounds_that_stand(reports.values())
    places = {report.label or str(report.at): worker for worker, report in reversed(reports.items())}
    if any(report.round < newest for report in reports.values()):
        ctx.direct(Action.REPORT, holders, committed_rounds=newest)
        ctx.log(Kind.REGROUPING, f"round {newest} stands: the members behind it finish it")
    elif len(places) == 1:
        return True
    elif Place.BOUNDARY in places:
        ctx.direct(Action.REPORT, holders, advance=True)
        ctx.log(Kind.REGROUPING, "the members between two steps catch up with the others")
    else:
        deeds = " while ".join(f"worker {n} {_WHAT_IT_DID.get(at, f'began {at}')}" for at, n in places.items())
        reason = (
            f"after step {reports[holders[0]].step}, {deeds}. Call job.evaluate and `break` on every member alike: "
            "decide by step.loss, step.metrics or tracked state, and not under `if job.is_lead`"
        )
        ctx.record.dismissal = dismissal(reason, misuse=True)
        ctx.end(ctx.record.pending_result or JobResult(Outcome.FAILED, EXIT_FAILED, f"reknit.UsageError: {reason}"))
    return False


def _within_a_step(ctx: CoordinatorContext, holders: list[int]) -> None:
    """At an evaluation the script is half way through a step's code, so nobody can join, leave or save."""
    result = ctx.record.pending_result
    if result and result.outcome is Outcome.FAILED and (ctx.in_incident or ctx.record.breaks.count >= TRIES):
        ctx.end(result)
    else:
        _train(ctx, holders)


def _finish(ctx: CoordinatorContext, holders: list[int], *, finished: bool) -> None:
    record = ctx.record
    if record.lifecycle.checkpoint is not SaveStatus.CURRENT:
        _save(ctx, holders, "training is complete" if finished else "the job is ending")
    elif record.pending_result:
        ctx.end(record.pending_result)
    else:
        released = set(holders)
        for worker in ctx.working():
            record.workers[worker].desired = DesiredState.RELEASED if worker in released else DesiredState.DISMISSED
        record.dismissal = dismissal("training was complete before this worker could join")
        ctx.direct(Action.RELEASE, holders)
        step = ctx.report(holders[0]).step
        ctx.log(Kind.RELEASED, f"training is complete after step {step}", step=step, worker=record.lead)


def _before_a_step(ctx: CoordinatorContext, holders: list[int], leavers: set[int]) -> None:
    """Here, and only here, members come and go."""
    checkpoint = ctx.record.lifecycle.checkpoint
    staying = [worker for worker in holders if worker not in leavers]
    joiners = _ready_joiners(ctx, leavers, set(holders))
    shortage = shortage_among(ctx, staying + joiners)
    if not staying and not shortage:
        _train(ctx, holders, joiners)  # A handover: the last holders leave once the joiners have the state.
    elif checkpoint is not SaveStatus.CURRENT and (shortage or (checkpoint is SaveStatus.NEEDED and len(staying) == 1)):
        reason = "too few members are left" if shortage else "the last member may fail as well"
        _save(ctx, holders, reason if staying else "every member is leaving")
    elif staying or not _awaits_successor(ctx, holders, leavers):
        for worker in leavers.intersection(holders):
            _dismiss(ctx, worker)
        if shortage:
            scheduling.wait_for_more(ctx, shortage)
        else:
            _train(ctx, staying, joiners)


def _awaits_successor(ctx: CoordinatorContext, holders: list[int], leavers: set[int]) -> bool:
    """The last holders have saved, but a worker that is starting on another node may not reach their folder."""
    specs = ctx.record.workers
    homes = {specs[worker].node for worker in holders}
    successors = [worker for worker in ctx.working() if worker not in leavers and specs[worker].node not in homes]
    timeout_s = min((ctx.views[node].shutdown_timeout_s for node in homes if node in ctx.views), default=0.0)
    return not shortage_among(ctx, successors) and ctx.lasted("successor") < _SUCCESSOR_WAIT_SHARE * timeout_s


def _find_state(ctx: CoordinatorContext) -> None:
    """Nobody holds the state. Take the newest checkpoint, or start afresh if that loses nothing."""
    record, workers = ctx.record, ctx.working()
    if record.pending_result:
        ctx.end(record.pending_result)
    elif ctx.in_incident and record.failure and record.failure.status == 0:
        ctx.end(JobResult(Outcome.FINISHED, 0, "the script has exited from inside the loop"))
    elif not record.workers and not any(map(ctx.is_leaving, record.nodes)) and _has_no_open_slot(ctx):
        idle = JobResult(Outcome.FINISHED, 0, "every worker has finished")
        ctx.end(as_result(record.failure, "No worker is left.") if ctx.in_incident and record.failure else idle)
    elif shortage := shortage_among(ctx, workers):
        scheduling.wait_for_more(ctx, shortage)
    elif record.directive.action is Action.FIND_CHECKPOINT and ctx.group() == workers:
        _start_from_what_was_found(ctx, workers)
    elif all(ctx.report(worker).at for worker in workers):
        ctx.direct(Action.FIND_CHECKPOINT, workers)


def _has_no_open_slot(ctx: CoordinatorContext) -> bool:
    return all(
        node in ctx.views and set(ctx.views[node].slots) <= set(entry.closed)
        for node, entry in ctx.record.nodes.items()
    )


def _start_from_what_was_found(ctx: CoordinatorContext, workers: list[int]) -> None:
    record = ctx.record
    found = {worker: step for worker in workers if (step := ctx.report(worker).checkpoint) is not None}
    problem = next(filter(None, (ctx.report(worker).problem for worker in workers)), None)
    lead = record.lead if record.lead is not None and record.lead in workers else workers[0]
    if found:
        source = max(found, key=lambda worker: (found[worker], worker == lead))
        ctx.log(Kind.RESUMED, f"resuming from the checkpoint of step {found[source]}", step=found[source])
        _train(ctx, [source], [worker for worker in workers if worker != source], restore=True)
    elif problem:
        ctx.end(JobResult(Outcome.FAILED, EXIT_FAILED, problem))
    elif record.lifecycle.phase is not Phase.FRESH:
        reason = "No worker holds the state, and there is no checkpoint to resume from."
        if ctx.settings.max_nodes > 1:
            reason += " If the run folders are not shared, look in those of the nodes that have left."
        ctx.end(as_result(record.failure, reason) if record.failure else JobResult(Outcome.FAILED, EXIT_FAILED, reason))
    else:
        _train(ctx, [lead], [worker for worker in workers if worker != lead])


def _finish_save(ctx: CoordinatorContext) -> None:
    """Every member has carried out SAVE. If the write failed, only a job that can still train goes on."""
    record = ctx.record
    if record.lifecycle.checkpoint is SaveStatus.CURRENT or record.lead is None:
        return
    ctx.fire(Trigger.SAVE_ENDED)
    report = ctx.report(record.lead)
    states = record.membership.states
    all_leave = all(states[worker] is WorkerState.LEAVING for worker in ctx.group())
    if report.problem and record.pending_result and record.pending_result.outcome is Outcome.FAILED:
        ctx.end(replace(record.pending_result, reason=f"{record.pending_result.reason} Also, {report.problem}"))
    elif report.problem and (record.pending_result or report.at is Place.END or all_leave):
        ctx.end(JobResult(Outcome.FAILED, EXIT_FAILED, report.problem))


def _after_release(ctx: CoordinatorContext) -> None:
    """The job succeeds when the lead has run the code after the loop. If the lead is lost, one worker reruns it."""
    record = ctx.record
    if record.pending_result is None:
        if record.lead not in record.workers:
            ctx.fire(Trigger.LEAD_LOST_AFTER_LOOP)
            for worker in record.membership.members:
                record.membership.forget(worker)
            ctx.direct(Action.REPORT, [])
            ctx.log(Kind.REGROUPING, "the lead was lost after the loop: one worker reruns from the final checkpoint")
        return
    released = [worker for worker, spec in record.workers.items() if spec.desired is DesiredState.RELEASED]
    running = any(ctx.view(worker).exit is None for worker in released)
    is_success = record.pending_result.outcome is Outcome.FINISHED
    if not (running and is_success and ctx.lasted("finished") <= ctx.settings.step_timeout_s):
        ctx.end(record.pending_result)


def _train(
    ctx: CoordinatorContext, holders: list[int], joiners: list[int] | None = None, *, restore: bool = False
) -> None:
    record = ctx.record
    group = sorted(holders + (joiners or []))
    # In the first group the lead may be a joiner, so `--lead-rank` applies even if another worker has the checkpoint.
    if record.lead not in (holders if record.membership.size else group):
        record.lead = holders[0]
    source = record.lead if record.lead in holders else holders[0]
    report = ctx.report(source)
    step = report.checkpoint if restore else report.step
    _form(ctx, Action.TRAIN, group, source=source, joiners=tuple(joiners or ()), restore=restore)
    message = f"training with {count(len(group), 'worker')} after step {step}; the lead is worker {record.lead}"
    ctx.log(Kind.GROUPED, message, step=step, world_size=len(group), worker=record.lead)


def _save(ctx: CoordinatorContext, holders: list[int], reason: str) -> None:
    record = ctx.record
    step = ctx.report(holders[0]).step
    lasting = [worker for worker in holders if not ctx.is_leaving(record.workers[worker].node)]
    if lasting and record.lead not in lasting:
        record.lead = lasting[0]  # The checkpoint belongs on a disk that stays.
    if record.breaks.count >= TRIES and record.directive.action is Action.REPORT and record.lead is not None:
        # They cannot form a group, so the lead saves without an audit.
        for worker in set(holders) - {record.lead}:
            _dismiss(ctx, worker)
        holders = [record.lead]
    _form(ctx, Action.SAVE, holders)
    ctx.log(Kind.SAVING, f"saving step {step}: {reason}", step=step, worker=record.lead)


def _form(ctx: CoordinatorContext, action: Action, group: list[int], **fields: Any) -> None:
    record = ctx.record
    ctx.fire(Trigger.TOLD_TO_TRAIN if action is Action.TRAIN else Trigger.TOLD_TO_SAVE)
    # A group that was formed only to save has no NCCL, so it cannot be kept for training.
    can_train = record.directive.action is Action.TRAIN or record.directive.keeps_group
    keeps_group = can_train and record.directive.group == tuple(group)
    ctx.direct(action, group, lead=record.lead, breaks=record.breaks.count, keeps_group=keeps_group, **fields)


def _ready_joiners(ctx: CoordinatorContext, leavers: set[int], present: set[int]) -> list[int]:
    """The workers that wait at the loop for the state."""
    return [
        worker for worker in ctx.working() if worker not in present and worker not in leavers and ctx.report(worker).at
    ]


def _dismiss(ctx: CoordinatorContext, worker: int) -> None:
    membership = ctx.record.membership
    if membership.is_member(worker):
        try:
            membership.leave(worker)
        except WorldSizeError:
            membership.fail(worker)  # A spot notice cannot be refused. The job has saved, or has joiners.
    ctx.record.workers[worker].desired = DesiredState.DISMISSED
    membership.forget(worker)
    ctx.log_worker(Kind.WORKER_LEFT, worker, "has left")
