"""The coordinator's side of the protocol. Read `core.member` first: it is the worker's side, and has the commit rule.

    REPORT ──► TRAIN ──► REPORT ──► ... ──► SAVE ──► RELEASE
      │          ▲
      └─► FIND_CHECKPOINT      when no worker holds the state

A failure leads to REPORT. For a join, a drain or a stop, the members pause and report by themselves, as they also do
after the last step. Once every surviving member has reported and waits, `_regroup` decides what comes next.
"""

from msgspec.structs import replace

from reknit.core.coordinator import (
    broken_groups,
    debts,
    ending,
    failures,
    groups,
    hangs,
    loops,
    scheduling,
    sharding,
    startup,
    verdicts,
)
from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.coordinator.scheduling import TRIES, shortage_among
from reknit.core.events import Kind, Outcome
from reknit.core.lifecycle import SaveStatus, Trigger
from reknit.core.member import rounds_that_stand
from reknit.core.membership import WorkerState
from reknit.core.messages import Action, Place

_PAUSE_WAIT_S = 1.0
"""Members all pause at the same place. If some take longer than this to get there, they are told to report."""
_SUCCESSOR_WAIT_SHARE = 2 / 3
"""The share of the shutdown timeout for `_awaits_successor`. The rest is for the last step, the save and the exit."""
_WHAT_IT_DID = {"step": "went on to a training step", "evaluation": "called job.evaluate", Place.END: "left the loop"}
"""The label of any other round says that itself."""


def heal(ctx: CoordinatorContext) -> None:
    record = ctx.record
    if record.directive.action is Action.RELEASE:
        loops.await_next(ctx)
    if record.result is not None:
        return
    if record.directive.action is Action.RELEASE:
        ending.after_release(ctx)
        return
    _admit_joiners(ctx)
    startup.take_later_checkpoint(ctx)
    leavers = _find_leavers(ctx)
    if record.untracked:
        verdicts.keep_all_out(ctx)
    elif record.pending_result is None:
        scheduling.fill_slots(ctx)
        loops.make_room_for_a_rerun(ctx)

    group, action = ctx.group(), record.directive.action
    awaits_everyone = not record.membership.size and action in (Action.REPORT, Action.FIND_CHECKPOINT)
    hangs.mark_stuck(ctx, ctx.working() if awaits_everyone else group)
    answered = [worker for worker in group if ctx.has_answered(worker)]
    if action.forms_group and _interrupt(ctx, group, answered):
        group, answered, action = ctx.group(), [], Action.REPORT
    if len(answered) == len(group):
        if action is Action.SAVE:
            ending.finish_save(ctx)
        if verdict := verdicts.find_new(ctx, group):
            verdicts.carry_out(ctx, verdict)
        else:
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
        record.run = report.run or record.run
        record.last_loop = max(record.last_loop, report.last_loop)
        if report.round:
            ctx.fire(Trigger.ROUND_COMPLETED)
        if report.holds_state and not record.membership.is_member(worker):
            record.membership.join(worker)
            record.preparer = record.preparer if record.preparer in record.directive.group else None
            record.hidden_joiners = [each for each in record.hidden_joiners if each != worker]
            if not spec.is_initial and not report.has_committed:  # Otherwise it comes from the last loop.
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
            ctx.dismiss(worker)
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
    elif verdicts.find_new(ctx, answered):
        reason = "the members differ"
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
    requests = ending.asking_to_save(ctx) or loops.needing_finals(ctx)
    return bool(ctx.record.pending_result or changes or requests or shortage_among(ctx, list(group)))


def _regroup(ctx: CoordinatorContext, group: list[int], leavers: set[int]) -> None:
    """Decide what comes next. Every holder of the state waits for this."""
    record = ctx.record
    holders = [worker for worker in group if ctx.report(worker).holds_state]
    for worker in leavers - set(holders):
        ctx.dismiss(worker)
    for worker in [worker for worker in ctx.group() if ctx.report(worker).is_half_joined]:
        ctx.dismiss(worker, "is replaced, since the step in which it joined was interrupted")
    if not holders:
        startup.find_state(ctx)
    elif lost := sharding.count_lost(ctx, holders):
        sharding.give_up_state(ctx, holders, lost)
    elif _are_aligned(ctx, holders) and broken_groups.can_regroup(ctx, ctx.report(holders[0]).round):
        place = ctx.report(holders[0]).at
        failures.count_clean_exit(ctx, ctx.report(holders[0]).round)
        if record.lead not in holders:
            record.lead = min(holders, key=lambda worker: (worker in leavers, worker))
            if ctx.settings.max_nodes > 1:
                ctx.fire(Trigger.LEAD_DISK_LOST)
        if place and place.is_within_step:
            _within_a_step(ctx, holders)
        elif place is Place.STEP and _can_finish_the_step(ctx, holders):
            _finish_the_step(ctx, holders)
        elif record.pending_result or place is Place.END:
            ending.finish(ctx, holders, finished=place is Place.END)
        else:
            _before_a_step(ctx, holders, leavers)


def _are_aligned(ctx: CoordinatorContext, holders: list[int]) -> bool:
    """Groups form only among members at the same place in the same round. Bring them there if they are not."""
    reports = {worker: ctx.report(worker) for worker in holders}
    newest = rounds_that_stand(reports.values())
    # A joiner with the state of an inner loop has no label until its script gets there.
    labels = {report.at: report.label for report in reports.values() if report.label}
    places = {each.label or labels.get(each.at, str(each.at)): worker for worker, each in reversed(reports.items())}
    if any(report.round < newest for report in reports.values()):
        ctx.direct(Action.REPORT, holders, committed_rounds=newest)
        ctx.log(Kind.REGROUPING, f"round {newest} stands: the members behind it finish it")
    elif len(places) == 1:
        return True
    elif Place.BOUNDARY in places:
        ctx.direct(Action.REPORT, holders, advance=True)
        ctx.log(Kind.REGROUPING, "the members between two steps catch up with the others")
    else:
        deeds = " while ".join(f"worker {n} {_WHAT_IT_DID.get(at, at)}" for at, n in places.items())
        ctx.end_for_misuse(
            f"after {ctx.name_step(reports[holders[0]].step)}, {deeds}. Make such calls and `break` on every member "
            "alike: decide by what they share, such as the whole step's loss, and never on the lead alone"
        )
    return False


def _within_a_step(ctx: CoordinatorContext, holders: list[int]) -> None:
    """Nobody can join, leave or save, so the members go on even if they are too few."""
    result = ctx.record.pending_result
    if result and result.outcome is Outcome.FAILED and (ctx.in_incident or ctx.record.breaks.count >= TRIES):
        ctx.end(result)
    else:
        groups.train(ctx, holders)


def _can_finish_the_step(ctx: CoordinatorContext, holders: list[int]) -> bool:
    """A job that is ending tries only if it has something to save, and the step itself is not what has gone wrong."""
    record, report = ctx.record, ctx.report(holders[0])
    failures_here = max(record.round_failures.get(report.round, 0), record.breaks.count)
    is_disputed = record.verdict is not None and record.verdict.step > report.step
    is_hopeful = record.lifecycle.checkpoint is SaveStatus.STALE and failures_here < TRIES and not is_disputed
    is_worth_it = record.pending_result is None or (is_hopeful and report.round > 0)
    return is_worth_it and len(holders) >= ctx.fewest_that_fit()


def _finish_the_step(ctx: CoordinatorContext, holders: list[int]) -> None:
    """The script has run the code above its inner loop, which a joiner or a resume would run again on the result.

    So nobody comes or goes until the step's end, even if the members are too few.
    """
    if ctx.record.lifecycle.checkpoint is SaveStatus.NEEDED and len(holders) == 1:
        groups.save(ctx, holders, "the last member may fail as well", is_final=False)
    else:
        groups.train(ctx, holders)


def _before_a_step(ctx: CoordinatorContext, holders: list[int], leavers: set[int]) -> None:
    """Here, and only here, members come and go. This is inside a step only if a sharded state no longer fits."""
    staying = [worker for worker in holders if worker not in leavers]
    leaving = leavers.intersection(holders)
    joiners = _ready_joiners(ctx, leavers, set(holders))
    shortage = shortage_among(ctx, staying + joiners)
    is_asked_to_save = ending.asking_to_save(ctx) and ctx.report(holders[0]).round
    if needy := [worker for worker in loops.needing_finals(ctx) if worker not in leavers]:
        loops.copy_finals(ctx, holders + needy)
    elif is_asked_to_save and staying:
        groups.save(ctx, holders, "`reknit checkpoint save` asks for it", is_final=False)
    elif leaving and debts.unpaid(ctx, holders) and ctx.record.lifecycle.checkpoint is not SaveStatus.FAILED:
        groups.save(ctx, holders, "a member is leaving, and a named checkpoint is still unwritten", is_final=False)
    elif sharding.must_hand_over(ctx, leaving, staying + joiners):
        groups.train(ctx, holders, joiners, leaving=tuple(sorted(leaving)))
    elif not staying and not shortage:
        groups.train(ctx, holders, joiners)  # A handover: the last holders leave once the joiners have the state.
    elif _should_save(ctx.record.lifecycle.checkpoint, len(staying), is_short=bool(shortage)):
        reason = f"too few members are left ({shortage})" if shortage else "the last member may fail as well"
        groups.save(ctx, holders, reason if staying else "every member is leaving", is_final=not staying)
    elif staying or not _awaits_successor(ctx, holders, leavers):
        for worker in leaving:
            ctx.dismiss(worker)
        if shortage:
            scheduling.wait_for_more(ctx, shortage)
        else:
            groups.train(ctx, staying, joiners, may_hide_join=bool(joiners) and _may_hide_join(ctx, staying))


def _should_save(status: SaveStatus, staying: int, *, is_short: bool) -> bool:
    if status is SaveStatus.FAILED:
        return not staying
    return status is not SaveStatus.CURRENT and (is_short or (status is SaveStatus.NEEDED and staying == 1))


def _may_hide_join(ctx: CoordinatorContext, holders: list[int]) -> bool:
    """The holders must be able to compute a step alone. After a hidden join that failed, the next is an open one."""
    record, report = ctx.record, ctx.report(holders[0])
    if record.hidden_joiners or not record.hides_joins or ctx.is_sharded(holders) or shortage_among(ctx, holders):
        return False
    return report.at is Place.BOUNDARY and report.round > 0


def _awaits_successor(ctx: CoordinatorContext, holders: list[int], leavers: set[int]) -> bool:
    """The last holders have saved, but a worker that is starting on another node may not reach their folder."""
    specs = ctx.record.workers
    homes = ctx.nodes_of(holders)
    successors = [worker for worker in ctx.working() if worker not in leavers and specs[worker].node not in homes]
    timeout_s = min((ctx.views[node].shutdown_timeout_s for node in homes if node in ctx.views), default=0.0)
    return not shortage_among(ctx, successors) and ctx.lasted("successor") < _SUCCESSOR_WAIT_SHARE * timeout_s


def _ready_joiners(ctx: CoordinatorContext, leavers: set[int], present: set[int]) -> list[int]:
    """The workers that wait at the loop for the state."""
    others = (worker for worker in ctx.working() if worker not in present and worker not in leavers)
    return list(filter(ctx.is_at_the_loop, others))
