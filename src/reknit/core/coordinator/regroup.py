"""The coordinator's side of the round protocol. `member` is the worker's side.

    REPORT ──► TRAIN ──► REPORT ──► ... ──► SAVE ──► RELEASE
      │          ▲
      └─► SEEK ──┘      when nobody holds the state

A fault leads to REPORT. For a join, a drain or a stop, the members pause and report by themselves, as they do at the
end. Once every surviving member has answered, nothing moves, and `_regroup` decides from the whole picture.
"""

from typing import Any

from msgspec.structs import replace

from reknit.core.coordinator import admission, broken_groups, hangs, scheduling
from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.coordinator.failures import TRIES, as_result
from reknit.core.events import Kind, Outcome, count
from reknit.core.membership import WorkerState, WorldSizeError
from reknit.core.messages import Action, Directive, Place
from reknit.core.record import EXIT_FAILED, EXIT_REQUEUE, DesiredState, JobResult, dismissal

_PAUSE_WAIT_S = 1.0
"""Members that pause do so at the same place, and need no call to get there unless the script has diverged."""
_SUCCESSOR_WAIT_SHARE = 2 / 3
"""Of the shutdown timeout, which must also hold the last step, the checkpoint and the exit."""
_DIVERGED = {
    Place.STEP: "went on to a training step",
    Place.EVALUATION: "called job.evaluate",
    Place.END: "left the loop",
}


def heal(ctx: CoordinatorContext) -> None:
    record = ctx.record
    if record.directive.action is Action.RELEASE:
        _after_release(ctx)
        return
    _note_arrivals(ctx)
    leavers = _note_departures(ctx)
    if record.pending_result is None:
        scheduling.fill_slots(ctx)

    group, action = ctx.group(), record.directive.action
    hangs.mark_stuck(ctx, group if record.membership.size or action is not Action.REPORT else ctx.working())
    answered = [worker for worker in group if ctx.has_answered(worker)]
    if action in (Action.TRAIN, Action.SAVE) and _interrupt(ctx, group, answered):
        group, answered, action = ctx.group(), [], Action.REPORT
    if len(answered) == len(group):
        if action is Action.SAVE:
            _note_save(ctx)
        broken_groups.charge(ctx, group)
        if record.result is None:
            _regroup(ctx, ctx.group(), leavers.intersection(record.workers))
    if record.directive.action is Action.TRAIN and not record.directive.pause and _should_pause(ctx, leavers):
        record.directive = replace(record.directive, pause=True)


def _note_arrivals(ctx: CoordinatorContext) -> None:
    """A joiner counts once it has loaded all state, and clears its slot's name once it completes a round."""
    record = ctx.record
    for worker in ctx.group():
        spec, report = record.workers[worker], ctx.report(worker)
        record.trained |= report.round > 0
        if report.holds_state and not record.membership.is_member(worker):
            record.membership.join(worker)
            if not spec.is_initial:
                ctx.log_worker(Kind.WORKER_JOINED, worker, f"has joined after step {report.step}", step=report.step)
        if report.committed:
            record.nodes[spec.node].failures.pop(spec.slot, None)


def _note_departures(ctx: CoordinatorContext) -> set[int]:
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
    """Call for reports if the group cannot go on as it is."""
    record = ctx.record
    broken = next((worker for worker in answered if ctx.report(worker).broken), None)
    if len(group) < len(record.directive.group):
        reason = "a member was lost"
    elif broken is not None:
        reason = f"the group broke: {ctx.report(broken).broken}"
        broken_groups.count(ctx, ctx.report(broken).round, reason)
    elif len(answered) == len(group):
        return False
    elif hangs.is_deadlocked(ctx, group):
        reason = f"every member has waited for {ctx.settings.step_timeout_s:g} s"
        broken_groups.count(ctx, ctx.view(group[0]).position.round, reason)
    elif hangs.has_diverged(ctx, group):
        reason = "members disagree on what comes next"
    elif (
        answered
        and record.directive.action is Action.TRAIN
        and ctx.lasted("pause", record.directive.generation) > _PAUSE_WAIT_S
    ):
        reason = f"worker {answered[0]} has paused and the others have not"
    else:
        return False
    _directive(ctx, Action.REPORT, group)
    ctx.log(Kind.REGROUPING, f"calling for reports: {reason}")
    return True


def _should_pause(ctx: CoordinatorContext, leavers: set[int]) -> bool:
    """Whether the group that is training should pause before its next step."""
    group = ctx.record.directive.group
    return bool(ctx.record.pending_result or leavers & set(group) or _ready_joiners(ctx, leavers, set(group))) or bool(
        _shortage(ctx, list(group))
    )


def _regroup(ctx: CoordinatorContext, group: list[int], leavers: set[int]) -> None:
    """Decide what comes next. Every holder of the state waits for this."""
    record = ctx.record
    holders = [worker for worker in group if ctx.report(worker).holds_state]
    for worker in leavers - set(holders):
        _dismiss(ctx, worker)
    if not holders:
        _find_state(ctx)
    elif _are_aligned(ctx, holders) and _are_connected(ctx, holders):
        place = ctx.report(holders[0]).at
        if record.lead not in holders:
            record.lead = min(holders, key=lambda worker: (worker in leavers, worker))
            record.saved &= ctx.settings.max_nodes == 1  # The checkpoint may have gone with the old lead's disk.
        if place is Place.EVALUATION:
            _within_a_step(ctx, holders)
        elif record.pending_result or place is Place.END:
            _finish(ctx, holders, finished=place is Place.END)
        else:
            _before_a_step(ctx, holders, leavers)


def _are_aligned(ctx: CoordinatorContext, holders: list[int]) -> bool:
    """Groups form only among members at the same place in the same round. Bring them there if they are not."""
    reports = {worker: ctx.report(worker) for worker in holders}
    newest = max(report.round for report in reports.values())
    places = {report.at: worker for worker, report in reversed(reports.items()) if report.at}
    if any(report.round < newest for report in reports.values()):
        # A survivor has left this round's commit, so everyone holds its sum.
        _directive(ctx, Action.REPORT, holders, standing=newest)
        ctx.log(Kind.REGROUPING, f"round {newest} stands: the members behind it finish it")
    elif len(places) == 1:
        return True
    elif Place.BOUNDARY in places:
        _directive(ctx, Action.REPORT, holders, advance=True)
        ctx.log(Kind.REGROUPING, "the members between two steps catch up with the others")
    else:
        deeds = " while ".join(f"worker {worker} {_DIVERGED[place]}" for place, worker in places.items())
        reason = (
            f"after step {reports[holders[0]].step}, {deeds}. Call job.evaluate and `break` on every member alike: "
            "decide by step.loss, step.metrics or tracked state, and not under `if job.is_lead`"
        )
        ctx.record.dismissal = dismissal(reason, misuse=True)
        ctx.end(ctx.record.pending_result or JobResult(Outcome.FAILED, EXIT_FAILED, f"reknit.UsageError: {reason}"))
    return False


def _are_connected(ctx: CoordinatorContext, holders: list[int]) -> bool:
    """After a break with no loss, look for nodes that cannot reach each other, and give up in the end."""
    record = ctx.record
    round_, times = record.breaks
    if not times or ctx.report(holders[0]).round > round_ + 1:
        return True
    active = [node for node, entry in record.nodes.items() if entry.rank is not None]
    if len(active) > 1:
        if any(node not in ctx.views or ctx.views[node].probed < record.probe for node in active):
            return False
        if admission.set_aside_unreachable(ctx):
            return False
    if times >= TRIES:
        ctx.plan_end(JobResult(Outcome.FAILED, EXIT_REQUEUE, f"{record.last_break} ({times} times in a row)"))
    return True


def _within_a_step(ctx: CoordinatorContext, holders: list[int]) -> None:
    """At an evaluation the script is half way through a step's code, so nobody can join, leave or save."""
    pending_result = ctx.record.pending_result
    if (
        pending_result
        and pending_result.outcome is Outcome.FAILED
        and (ctx.record.incident or ctx.record.breaks[1] >= TRIES)
    ):
        ctx.end(pending_result)
    else:
        _train(ctx, holders)


def _finish(ctx: CoordinatorContext, holders: list[int], *, finished: bool) -> None:
    record = ctx.record
    if not record.saved:
        _save(ctx, holders, "training is complete" if finished else "the job is ending")
    elif record.pending_result:
        ctx.end(record.pending_result)
    else:
        released = set(holders)
        for worker in ctx.working():
            record.workers[worker].desired = DesiredState.RELEASED if worker in released else DesiredState.DISMISSED
        record.dismissal = dismissal("training was complete before this worker could join")
        _directive(ctx, Action.RELEASE, holders)
        step = ctx.report(holders[0]).step
        ctx.log(Kind.RELEASED, f"training is complete after step {step}", step=step, worker=record.lead)


def _before_a_step(ctx: CoordinatorContext, holders: list[int], leavers: set[int]) -> None:
    """Here, and only here, members come and go."""
    record = ctx.record
    staying = [worker for worker in holders if worker not in leavers]
    joiners = _ready_joiners(ctx, leavers, set(holders))
    shortage = _shortage(ctx, staying + joiners)
    if not staying and not shortage:
        _train(ctx, holders, joiners)  # A handover: the last holders leave once the joiners have the state.
    elif not record.saved and (shortage or (record.suspect and len(staying) == 1)):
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
    return not _shortage(ctx, successors) and ctx.lasted("heir") < _SUCCESSOR_WAIT_SHARE * timeout_s


def _find_state(ctx: CoordinatorContext) -> None:
    """Nobody holds the state. Take the newest checkpoint, or start afresh if that loses nothing."""
    record, workers = ctx.record, ctx.working()
    if record.pending_result:
        ctx.end(record.pending_result)
    elif record.incident and record.failure and record.failure.status == 0:
        ctx.end(JobResult(Outcome.FINISHED, 0, "the script has exited from inside the loop"))
    elif not record.workers and not any(map(ctx.is_leaving, record.nodes)) and _has_no_open_slot(ctx):
        idle = JobResult(Outcome.FINISHED, 0, "every worker has finished")
        ctx.end(as_result(record.failure, "No worker is left.") if record.incident and record.failure else idle)
    elif shortage := _shortage(ctx, workers):
        scheduling.wait_for_more(ctx, shortage)
    elif record.directive.action is Action.FIND_CHECKPOINT and ctx.group() == workers:
        _start_from_what_was_found(ctx, workers)
    elif all(ctx.report(worker).at for worker in workers):
        _directive(ctx, Action.FIND_CHECKPOINT, workers)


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
    elif record.trained:
        reason = "No worker holds the state, and there is no checkpoint to resume from."
        if ctx.settings.max_nodes > 1:
            reason += " If the run folders are not shared, look in those of the nodes that have left."
        ctx.end(as_result(record.failure, reason) if record.failure else JobResult(Outcome.FAILED, EXIT_FAILED, reason))
    else:
        _train(ctx, [lead], [worker for worker in workers if worker != lead])


def _note_save(ctx: CoordinatorContext) -> None:
    """Every member has carried out SAVE. Without the checkpoint, only a job that loses nothing by it goes on."""
    record = ctx.record
    if record.saved or record.lead is None:
        return
    record.saved = True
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
            record.rerun, record.saved = True, False
            for worker in record.membership.members:
                record.membership.forget(worker)
            _directive(ctx, Action.REPORT, [])
            ctx.log(Kind.REGROUPING, "the lead was lost after the loop: one worker reruns from the final checkpoint")
        return
    released = [worker for worker, spec in record.workers.items() if spec.desired is DesiredState.RELEASED]
    running = any(ctx.view(worker).exit is None for worker in released)
    patient = (
        record.pending_result.outcome is Outcome.FINISHED and ctx.lasted("finished") <= ctx.settings.step_timeout_s
    )
    if not (running and patient):
        ctx.end(record.pending_result)


def _train(
    ctx: CoordinatorContext, holders: list[int], joiners: list[int] | None = None, *, restore: bool = False
) -> None:
    record = ctx.record
    group = sorted(holders + (joiners or []))
    # Before the first group the lead is one of the joiners, so that `--lead-rank` holds whoever has the checkpoint.
    if record.lead not in (holders if record.membership.size else group):
        record.lead = holders[0]
    source = record.lead if record.lead in holders else holders[0]
    report = ctx.report(source)
    step = report.checkpoint if restore else report.step
    record.saved = record.suspect = False
    _form(ctx, Action.TRAIN, group, source=source, joiners=tuple(joiners or ()), restore=restore)
    message = f"training with {count(len(group), 'worker')} after step {step}; the lead is worker {record.lead}"
    ctx.log(Kind.GROUPED, message, step=step, world_size=len(group), worker=record.lead)


def _save(ctx: CoordinatorContext, holders: list[int], reason: str) -> None:
    record = ctx.record
    step = ctx.report(holders[0]).step
    lasting = [worker for worker in holders if not ctx.is_leaving(record.workers[worker].node)]
    if lasting and record.lead not in lasting:
        record.lead = lasting[0]  # The checkpoint belongs on a disk that stays.
    if record.breaks[1] >= TRIES and record.directive.action is Action.REPORT and record.lead is not None:
        # They cannot form a group, so the lead saves without comparing notes.
        for worker in set(holders) - {record.lead}:
            _dismiss(ctx, worker)
        holders = [record.lead]
    _form(ctx, Action.SAVE, holders)
    ctx.log(Kind.SAVING, f"saving step {step}: {reason}", step=step, worker=record.lead)


def _form(ctx: CoordinatorContext, action: Action, group: list[int], **fields: Any) -> None:
    record = ctx.record
    record.incident = record.struck = False
    # A group that was formed only to save has no NCCL, so it cannot be kept for training.
    can_train = record.directive.action is Action.TRAIN or record.directive.keeps_group
    keeps_group = can_train and record.directive.group == tuple(group)
    _directive(ctx, action, group, lead=record.lead, breaks=record.breaks[1], keeps_group=keeps_group, **fields)


def _directive(ctx: CoordinatorContext, action: Action, group: list[int], **fields: Any) -> None:
    record = ctx.record
    version = record.membership.version
    record.directive = Directive(
        generation=record.directive.generation + 1, action=action, version=version, group=tuple(group), **fields
    )


def _ready_joiners(ctx: CoordinatorContext, leavers: set[int], present: set[int]) -> list[int]:
    """The workers that wait at the loop for the state."""
    return [
        worker for worker in ctx.working() if worker not in present and worker not in leavers and ctx.report(worker).at
    ]


def _shortage(ctx: CoordinatorContext, workers: list[int]) -> str | None:
    if ctx.record.rerun and workers:
        return None
    node_count = len({ctx.record.workers[worker].node for worker in workers})
    if ctx.settings.min_nodes == 1:
        node_count = 1  # Then it is workers that are missing, and the message should say so.
    return scheduling.describe_shortage(ctx, node_count, len(workers))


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
