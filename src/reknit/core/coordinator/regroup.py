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
from reknit.core.coordinator.context import Board
from reknit.core.coordinator.failures import TRIES, failure
from reknit.core.events import Kind, Outcome, count
from reknit.core.membership import WorkerState, WorldSizeError
from reknit.core.messages import Action, Order, Place
from reknit.core.record import EXIT_FAILED, EXIT_REQUEUE, Part, Verdict, dismissal

_PAUSE_WAIT_S = 1.0
"""Members that pause do so at the same place, and need no call to get there unless the script has diverged."""
_HEIR_WAIT_SHARE = 2 / 3
"""Of the shutdown timeout, which must also hold the last step, the checkpoint and the exit."""
_DIVERGED = {
    Place.STEP: "went on to a training step",
    Place.EVALUATION: "called job.evaluate",
    Place.END: "left the loop",
}


def heal(board: Board) -> None:
    record = board.record
    if record.order.action is Action.RELEASE:
        _after_release(board)
        return
    _note_arrivals(board)
    leavers = _note_departures(board)
    if record.ending is None:
        scheduling.fill_slots(board)

    group, action = board.group(), record.order.action
    hangs.mark_stuck(board, group if record.membership.size or action is not Action.REPORT else board.working())
    answered = [worker for worker in group if board.has_answered(worker)]
    if action in (Action.TRAIN, Action.SAVE) and _interrupt(board, group, answered):
        group, answered, action = board.group(), [], Action.REPORT
    if len(answered) == len(group):
        if action is Action.SAVE:
            _note_save(board)
        broken_groups.charge(board, group)
        if record.verdict is None:
            _regroup(board, board.group(), leavers.intersection(record.seats))
    if record.order.action is Action.TRAIN and not record.order.pause and _has_business(board, leavers):
        record.order = replace(record.order, pause=True)


def _note_arrivals(board: Board) -> None:
    """A joiner counts once it has loaded all state, and clears its slot's name once it completes a round."""
    record = board.record
    for worker in board.group():
        seat, report = record.seats[worker], board.report(worker)
        record.trained |= report.round > 0
        if report.holds_state and not record.membership.is_member(worker):
            record.membership.join(worker)
            if not seat.founder:
                board.log_worker(Kind.WORKER_JOINED, worker, f"has joined after step {report.step}", step=report.step)
        if report.committed:
            record.nodes[seat.node].failures.pop(seat.slot, None)


def _note_departures(board: Board) -> set[int]:
    """Give notice to the workers that are to go, and return those that must first reach the end of a step."""
    record = board.record
    drains = {worker for node in record.nodes if node in board.views for worker in board.views[node].drains}
    addressed, leavers = set(record.order.group), set()
    for worker in board.working():
        seat, state = record.seats[worker], record.membership.states[worker]
        node, view = record.nodes[seat.node], board.views.get(seat.node)
        if worker in drains and seat.slot not in node.closed:
            node.closed.append(seat.slot)
        unwanted = view is not None and (view.leaving or seat.slot not in view.slots)
        if not (unwanted or worker in drains or board.report(worker).leaving or state is WorkerState.LEAVING):
            continue
        if worker not in addressed:
            _dismiss(board, worker)
            continue
        leavers.add(worker)
        if state is WorkerState.ACTIVE:
            record.membership.give_notice(worker)
            board.log_worker(Kind.WORKER_LEAVING, worker, "will leave after its step")
    return leavers


def _interrupt(board: Board, group: list[int], answered: list[int]) -> bool:
    """Call for reports if the group cannot go on as it is."""
    record = board.record
    broken = next((worker for worker in answered if board.report(worker).broken), None)
    if len(group) < len(record.order.group):
        reason = "a member was lost"
    elif broken is not None:
        reason = f"the group broke: {board.report(broken).broken}"
        broken_groups.count(board, board.report(broken).round, reason)
    elif len(answered) == len(group):
        return False
    elif hangs.is_deadlocked(board, group):
        reason = f"every member has waited for {board.settings.step_timeout_s:g} s"
        broken_groups.count(board, board.view(group[0]).position.round, reason)
    elif hangs.has_diverged(board, group):
        reason = "members disagree on what comes next"
    elif answered and record.order.action is Action.TRAIN and board.lasted("pause", record.order.turn) > _PAUSE_WAIT_S:
        reason = f"worker {answered[0]} has paused and the others have not"
    else:
        return False
    _order(board, Action.REPORT, group)
    board.log(Kind.REGROUPING, f"calling for reports: {reason}")
    return True


def _has_business(board: Board, leavers: set[int]) -> bool:
    """Whether the group that is training should pause before its next step."""
    group = board.record.order.group
    return bool(board.record.ending or leavers & set(group) or _ready_joiners(board, leavers, set(group))) or bool(
        _shortage(board, list(group))
    )


def _regroup(board: Board, group: list[int], leavers: set[int]) -> None:
    """Decide what comes next. Every holder of the state waits for this."""
    record = board.record
    holders = [worker for worker in group if board.report(worker).holds_state]
    for worker in leavers - set(holders):
        _dismiss(board, worker)
    if not holders:
        _find_state(board)
    elif _are_level(board, holders) and _are_connected(board, holders):
        place = board.report(holders[0]).at
        if record.lead not in holders:
            record.lead = min(holders, key=lambda worker: (worker in leavers, worker))
            record.saved &= board.settings.max_nodes == 1  # The checkpoint may have gone with the old lead's disk.
        if place is Place.EVALUATION:
            _within_a_step(board, holders)
        elif record.ending or place is Place.END:
            _wind_up(board, holders, finished=place is Place.END)
        else:
            _before_a_step(board, holders, leavers)


def _are_level(board: Board, holders: list[int]) -> bool:
    """Groups form only among members at the same place in the same round. Bring them there if they are not."""
    reports = {worker: board.report(worker) for worker in holders}
    newest = max(report.round for report in reports.values())
    places = {report.at: worker for worker, report in reversed(reports.items()) if report.at}
    if any(report.round < newest for report in reports.values()):
        # A survivor has left this round's commit, so everyone holds its sum.
        _order(board, Action.REPORT, holders, standing=newest)
        board.log(Kind.REGROUPING, f"round {newest} stands: the members behind it finish it")
    elif len(places) == 1:
        return True
    elif Place.BOUNDARY in places:
        _order(board, Action.REPORT, holders, advance=True)
        board.log(Kind.REGROUPING, "the members between two steps catch up with the others")
    else:
        deeds = " while ".join(f"worker {worker} {_DIVERGED[place]}" for place, worker in places.items())
        reason = (
            f"after step {reports[holders[0]].step}, {deeds}. Call job.evaluate and `break` on every member alike: "
            "decide by step.loss, step.metrics or tracked state, and not under `if job.is_lead`"
        )
        board.record.dismissal = dismissal(reason, misuse=True)
        board.end(board.record.ending or Verdict(Outcome.FAILED, EXIT_FAILED, f"reknit.UsageError: {reason}"))
    return False


def _are_connected(board: Board, holders: list[int]) -> bool:
    """After a break with no loss, look for nodes that cannot reach each other, and give up in the end."""
    record = board.record
    round_, times = record.breaks
    if not times or board.report(holders[0]).round > round_ + 1:
        return True
    active = [node for node, entry in record.nodes.items() if entry.rank is not None]
    if len(active) > 1:
        if any(node not in board.views or board.views[node].probed < record.probe for node in active):
            return False
        if admission.bench_cut_off(board):
            return False
    if times >= TRIES:
        board.plan_end(Verdict(Outcome.FAILED, EXIT_REQUEUE, f"{record.last_break} ({times} times in a row)"))
    return True


def _within_a_step(board: Board, holders: list[int]) -> None:
    """At an evaluation the script is half way through a step's code, so nobody can join, leave or save."""
    ending = board.record.ending
    if ending and ending.outcome is Outcome.FAILED and (board.record.incident or board.record.breaks[1] >= TRIES):
        board.end(ending)
    else:
        _train(board, holders)


def _wind_up(board: Board, holders: list[int], *, finished: bool) -> None:
    record = board.record
    if not record.saved:
        _save(board, holders, "training is complete" if finished else "the job is ending")
    elif record.ending:
        board.end(record.ending)
    else:
        released = set(holders)
        for worker in board.working():
            record.seats[worker].part = Part.RELEASED if worker in released else Part.DISMISSED
        record.dismissal = dismissal("training was complete before this worker could join")
        _order(board, Action.RELEASE, holders)
        step = board.report(holders[0]).step
        board.log(Kind.RELEASED, f"training is complete after step {step}", step=step, worker=record.lead)


def _before_a_step(board: Board, holders: list[int], leavers: set[int]) -> None:
    """Here, and only here, members come and go."""
    record = board.record
    staying = [worker for worker in holders if worker not in leavers]
    joiners = _ready_joiners(board, leavers, set(holders))
    shortage = _shortage(board, staying + joiners)
    if not staying and not shortage:
        _train(board, holders, joiners)  # A handover: the last holders leave once the joiners have the state.
    elif not record.saved and (shortage or (record.suspect and len(staying) == 1)):
        reason = "too few members are left" if shortage else "the last member may fail as well"
        _save(board, holders, reason if staying else "every member is leaving")
    elif staying or not _awaits_heir(board, holders, leavers):
        for worker in leavers.intersection(holders):
            _dismiss(board, worker)
        if shortage:
            scheduling.wait_for_more(board, shortage)
        else:
            _train(board, staying, joiners)


def _awaits_heir(board: Board, holders: list[int], leavers: set[int]) -> bool:
    """The last holders have saved, but a worker that is starting on another node may not reach their folder."""
    seats = board.record.seats
    homes = {seats[worker].node for worker in holders}
    heirs = [worker for worker in board.working() if worker not in leavers and seats[worker].node not in homes]
    timeout_s = min((board.views[node].shutdown_timeout_s for node in homes if node in board.views), default=0.0)
    return not _shortage(board, heirs) and board.lasted("heir") < _HEIR_WAIT_SHARE * timeout_s


def _find_state(board: Board) -> None:
    """Nobody holds the state. Take the newest checkpoint, or start afresh if that loses nothing."""
    record, workers = board.record, board.working()
    if record.ending:
        board.end(record.ending)
    elif record.incident and record.loss and record.loss.status == 0:
        board.end(Verdict(Outcome.FINISHED, 0, "the script has exited from inside the loop"))
    elif not record.seats and not any(map(board.is_leaving, record.nodes)) and _has_no_open_slot(board):
        idle = Verdict(Outcome.FINISHED, 0, "every worker has finished")
        board.end(failure(record.loss, "No worker is left.") if record.incident and record.loss else idle)
    elif shortage := _shortage(board, workers):
        scheduling.wait_for_more(board, shortage)
    elif record.order.action is Action.SEEK and board.group() == workers:
        _start_from_what_was_found(board, workers)
    elif all(board.report(worker).at for worker in workers):
        _order(board, Action.SEEK, workers)


def _has_no_open_slot(board: Board) -> bool:
    return all(
        node in board.views and set(board.views[node].slots) <= set(entry.closed)
        for node, entry in board.record.nodes.items()
    )


def _start_from_what_was_found(board: Board, workers: list[int]) -> None:
    record = board.record
    found = {worker: step for worker in workers if (step := board.report(worker).checkpoint) is not None}
    problem = next(filter(None, (board.report(worker).problem for worker in workers)), None)
    lead = record.lead if record.lead is not None and record.lead in workers else workers[0]
    if found:
        source = max(found, key=lambda worker: (found[worker], worker == lead))
        board.log(Kind.RESUMED, f"resuming from the checkpoint of step {found[source]}", step=found[source])
        _train(board, [source], [worker for worker in workers if worker != source], restore=True)
    elif problem:
        board.end(Verdict(Outcome.FAILED, EXIT_FAILED, problem))
    elif record.trained:
        reason = "No worker holds the state, and there is no checkpoint to resume from."
        if board.settings.max_nodes > 1:
            reason += " If the run folders are not shared, look in those of the nodes that have left."
        board.end(failure(record.loss, reason) if record.loss else Verdict(Outcome.FAILED, EXIT_FAILED, reason))
    else:
        _train(board, [lead], [worker for worker in workers if worker != lead])


def _note_save(board: Board) -> None:
    """Every member has carried out SAVE. Without the checkpoint, only a job that loses nothing by it goes on."""
    record = board.record
    if record.saved or record.lead is None:
        return
    record.saved = True
    report = board.report(record.lead)
    states = record.membership.states
    all_leave = all(states[worker] is WorkerState.LEAVING for worker in board.group())
    if report.problem and record.ending and record.ending.outcome is Outcome.FAILED:
        board.end(replace(record.ending, reason=f"{record.ending.reason} Also, {report.problem}"))
    elif report.problem and (record.ending or report.at is Place.END or all_leave):
        board.end(Verdict(Outcome.FAILED, EXIT_FAILED, report.problem))


def _after_release(board: Board) -> None:
    """The job succeeds when the lead has run the code after the loop. If the lead is lost, one worker reruns it."""
    record = board.record
    if record.ending is None:
        if record.lead not in record.seats:
            record.rerun, record.saved = True, False
            for worker in record.membership.members:
                record.membership.forget(worker)
            _order(board, Action.REPORT, [])
            board.log(Kind.REGROUPING, "the lead was lost after the loop: one worker reruns from the final checkpoint")
        return
    released = [worker for worker, seat in record.seats.items() if seat.part is Part.RELEASED]
    running = any(board.view(worker).exit is None for worker in released)
    patient = record.ending.outcome is Outcome.FINISHED and board.lasted("finished") <= board.settings.step_timeout_s
    if not (running and patient):
        board.end(record.ending)


def _train(board: Board, holders: list[int], joiners: list[int] | None = None, *, restore: bool = False) -> None:
    record = board.record
    group = sorted(holders + (joiners or []))
    # Before the first group the lead is one of the joiners, so that `--lead-rank` holds whoever has the checkpoint.
    if record.lead not in (holders if record.membership.size else group):
        record.lead = holders[0]
    source = record.lead if record.lead in holders else holders[0]
    report = board.report(source)
    step = report.checkpoint if restore else report.step
    record.saved = record.suspect = False
    _form(board, Action.TRAIN, group, source=source, joiners=tuple(joiners or ()), restore=restore)
    message = f"training with {count(len(group), 'worker')} after step {step}; the lead is worker {record.lead}"
    board.log(Kind.GROUPED, message, step=step, world_size=len(group), worker=record.lead)


def _save(board: Board, holders: list[int], reason: str) -> None:
    record = board.record
    step = board.report(holders[0]).step
    lasting = [worker for worker in holders if not board.is_leaving(record.seats[worker].node)]
    if lasting and record.lead not in lasting:
        record.lead = lasting[0]  # The checkpoint belongs on a disk that stays.
    if record.breaks[1] >= TRIES and record.order.action is Action.REPORT and record.lead is not None:
        # They cannot form a group, so the lead saves without comparing notes.
        for worker in set(holders) - {record.lead}:
            _dismiss(board, worker)
        holders = [record.lead]
    _form(board, Action.SAVE, holders)
    board.log(Kind.SAVING, f"saving step {step}: {reason}", step=step, worker=record.lead)


def _form(board: Board, action: Action, group: list[int], **fields: Any) -> None:
    record = board.record
    record.incident = record.struck = False
    # A group that was formed only to save has no NCCL, so it cannot be kept for training.
    can_train = record.order.action is Action.TRAIN or record.order.keeps_group
    keeps_group = can_train and record.order.group == tuple(group)
    _order(board, action, group, lead=record.lead, breaks=record.breaks[1], keeps_group=keeps_group, **fields)


def _order(board: Board, action: Action, group: list[int], **fields: Any) -> None:
    record = board.record
    version = record.membership.version
    record.order = Order(turn=record.order.turn + 1, action=action, version=version, group=tuple(group), **fields)


def _ready_joiners(board: Board, leavers: set[int], present: set[int]) -> list[int]:
    """The workers that wait at the loop for the state."""
    return [
        worker
        for worker in board.working()
        if worker not in present and worker not in leavers and board.report(worker).at
    ]


def _shortage(board: Board, workers: list[int]) -> str | None:
    if board.record.rerun and workers:
        return None
    node_count = len({board.record.seats[worker].node for worker in workers})
    if board.settings.min_nodes == 1:
        node_count = 1  # Then it is workers that are missing, and the message should say so.
    return scheduling.describe_shortage(board, node_count, len(workers))


def _dismiss(board: Board, worker: int) -> None:
    membership = board.record.membership
    if membership.is_member(worker):
        try:
            membership.leave(worker)
        except WorldSizeError:
            membership.fail(worker)  # A spot notice cannot be refused. The job has saved, or has joiners.
    board.record.seats[worker].part = Part.DISMISSED
    membership.forget(worker)
    board.log_worker(Kind.WORKER_LEFT, worker, "has left")
