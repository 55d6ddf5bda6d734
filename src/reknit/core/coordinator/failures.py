"""What the loss of a worker means for a job that heals: usually a replacement, sometimes the end."""

from reknit.core.coordinator.context import Board
from reknit.core.events import Cause, Kind, Outcome, count
from reknit.core.messages import Action, Blame, Place
from reknit.core.record import EXIT_FAILED, EXIT_REQUEUE, EXIT_USAGE, Exit, Loss, Part, Seat, Verdict, WorkerView

TRIES = 3
"""How often a round may fail, or the replacements in one slot, before the job stops trying."""

_DEVICE_ERRORS = 2
"""After this many, a GPU is not used again."""
_AFTER_THE_LOOP = -1
"""Stands for the code after the loop among the rounds in `Record.strikes`."""
_FROM_OUTSIDE = (128 + 9, 128 + 15)
"""The statuses of SIGKILL and SIGTERM."""


def note_exits(board: Board) -> None:
    record = board.record
    exits = [(exit.order, worker, exit) for worker in record.seats if (exit := board.view(worker).exit)]
    for _, worker, exit in sorted(exits, key=lambda entry: entry[:2]):
        if record.verdict is None and worker in record.seats:
            _note_exit(board, worker, exit)


def lose_node(board: Board, node: str, reason: str, unnoticed_s: float) -> None:
    record = board.record
    workers = [worker for worker, seat in record.seats.items() if seat.node == node]
    exit = Exit(cause=Cause.NODE_LOST, status=EXIT_REQUEUE, summary="was lost with its node", unnoticed_s=unnoticed_s)
    loss = Loss(exit.status, reason, None)
    if any(map(board.is_working, workers)) and not board.is_leaving(node):
        _count_restart(board, loss)
    for worker in workers:
        if board.is_working(worker):
            # Its last view may be old, so it may have trained unseen.
            record.trained |= worker in record.order.group and record.order.action is Action.TRAIN
            _lose(board, worker, exit, loss)
        elif worker == record.lead and record.order.action is Action.RELEASE:
            _note_released_exit(board, worker, board.view(worker).exit or exit)
        if worker in record.seats:
            board.unseat(worker)


def _note_exit(board: Board, worker: int, exit: Exit) -> None:
    record, seat, position = board.record, board.record.seats[worker], board.view(worker).position
    is_member = record.membership.is_member(worker)
    record.trained |= position.round > 0
    if seat.part is Part.RELEASED:
        _note_released_exit(board, worker, exit)
    elif exit.blame is Blame.STATE:
        board.end(failure(_describe(board, worker, exit)))
    elif seat.part is Part.DISMISSED or record.ending or (board.is_leaving(seat.node) and not is_member):
        board.unseat(worker)
    elif exit.status == 0 and position.place is Place.OUTSIDE:
        board.log_worker(Kind.WORKER_LEFT, worker, "has finished without entering the loop")
        record.nodes[seat.node].closed.append(seat.slot)
        board.unseat(worker)
    else:
        note_failure(board, worker, exit)


def note_failure(board: Board, worker: int, exit: Exit) -> None:
    record, seat, view = board.record, board.record.seats[worker], board.view(worker)
    loss = _describe(board, worker, exit)
    if exit.blame in (Blame.JOB, Blame.NODE):
        holders = [peer for peer in record.seats if record.membership.is_member(peer) or peer == record.order.source]
        is_stranger = bool(holders) and worker not in holders and not view.report.holds_state
        if is_stranger and all(record.seats[holder].node != seat.node for holder in holders):
            _expel(board, seat.node, "was refused", EXIT_USAGE, loss)
            return
        if seat.founder or not is_stranger:
            board.plan_end(failure(loss))
    if worker in record.order.group and view.position.place is not Place.OUTSIDE and not view.position.forming:
        record.suspect |= exit.cause is not Cause.FROZEN and exit.status not in _FROM_OUTSIDE
        if not record.struck:
            record.struck = True
            _strike(board, view.position.round, loss)
    if not board.is_leaving(seat.node):
        _count_restart(board, loss)
    _lose(board, worker, exit, loss)
    if record.ending is None and (reason := _count_against_slot(board, seat, view, exit)):
        _retire(board, seat, reason, loss)


def _lose(board: Board, worker: int, exit: Exit, loss: Loss) -> None:
    record, membership = board.record, board.record.membership
    if worker in record.order.group or not membership.size:
        if not record.incident:
            record.incident, record.loss = True, loss
        record.breaks, record.uncharged = (0, 0), False
    left = membership.size - membership.is_member(worker)
    outlook = f" Continuing with {count(left, 'worker')}." if left and record.ending is None else ""
    _log_loss(board, worker, exit, outlook)
    board.unseat(worker)


def _note_released_exit(board: Board, worker: int, exit: Exit) -> None:
    record = board.record
    decides = worker == record.lead and record.order.action is Action.RELEASE and record.ending is None
    if exit.status == 0:
        if decides:
            board.plan_end(Verdict(Outcome.FINISHED, 0, "training is complete"))
        # The seat stays, to show who finished the job, unless something waits for it to empty.
        if record.rerun or board.is_leaving(record.seats[worker].node):
            board.unseat(worker)
        return
    loss = _describe(board, worker, exit)
    if decides and not board.is_leaving(record.seats[worker].node):
        _strike(board, _AFTER_THE_LOOP, loss)
        _count_restart(board, loss)
    if decides:
        record.incident, record.loss = True, loss
    _log_loss(board, worker, exit, "")
    board.unseat(worker)


def _strike(board: Board, rounds_before: int, loss: Loss) -> None:
    strikes = board.record.strikes
    strikes[rounds_before] = strikes.pop(rounds_before, 0) + 1
    if strikes[rounds_before] >= TRIES:
        board.plan_end(failure(loss, f"The job failed {TRIES} times at this point."))
    if len(strikes) > 16:
        del strikes[next(iter(strikes))]


def _count_restart(board: Board, loss: Loss) -> None:
    record, allowed = board.record, board.settings.max_restarts
    record.restarts += 1
    if allowed is not None and record.restarts > allowed:
        board.plan_end(failure(loss, f"--max-restarts {allowed} allows no more."))


def _count_against_slot(board: Board, seat: Seat, view: WorkerView, exit: Exit) -> str | None:
    """Return why the slot should get no further worker, if that is so."""
    node, slot = board.record.nodes[seat.node], seat.slot
    if exit.blame is Blame.UNFIT_DEVICE:
        return f"GPU {view.gpu} failed its check"
    if exit.blame is Blame.DEVICE:
        node.device_errors[slot] = node.device_errors.get(slot, 0) + 1
        if node.device_errors[slot] >= _DEVICE_ERRORS:
            return f"GPU {view.gpu} has had {node.device_errors[slot]} errors"
    if not seat.founder and not view.report.committed:
        node.failures[slot] = node.failures.get(slot, 0) + 1
        if node.failures[slot] >= TRIES:
            return f"{TRIES} replacements failed before their first step"
    return None


def _retire(board: Board, seat: Seat, reason: str, loss: Loss) -> None:
    record, node = board.record, board.record.nodes[seat.node]
    node.failures.pop(seat.slot, None)
    node.closed.append(seat.slot)
    board.log(Kind.SLOT_RETIRED, f"slot {seat.slot} of node {node.name} is retired: {reason}", node=node.name)
    is_empty = all(other.node != seat.node for other in record.seats.values())
    if len(record.nodes) > 1 and is_empty and set(board.views[seat.node].slots) <= set(node.closed):
        _expel(board, seat.node, "has no slot left, and makes way", loss.status or EXIT_FAILED, loss)


def _expel(board: Board, node: str, predicate: str, status: int, loss: Loss) -> None:
    record = board.record
    name = record.nodes[node].name
    reason = f"node {name} {predicate}: {loss.reason}"
    for worker in [worker for worker, seat in record.seats.items() if seat.node == node]:
        board.unseat(worker)
    del record.nodes[node]
    record.refused[node] = Verdict(Outcome.FAILED, status, reason, loss.detail)
    record.breaks = (0, 0)
    board.log(Kind.NODE_LEFT, reason, node=name)


def failure(loss: Loss, consequence: str = "") -> Verdict:
    return Verdict(Outcome.FAILED, loss.status or EXIT_FAILED, f"{loss.reason}. {consequence}".rstrip(), loss.detail)


def _describe(board: Board, worker: int, exit: Exit) -> Loss:
    return Loss(exit.status, f"{board.name(worker)} {_what_happened(board, worker, exit)}", exit.detail)


def _log_loss(board: Board, worker: int, exit: Exit, outlook: str) -> None:
    board.log_worker(
        Kind.WORKER_LOST,
        worker,
        f"{_what_happened(board, worker, exit)}.{outlook}",
        step=board.view(worker).position.step,
        cause=exit.cause,
        status=exit.status,
        detail=exit.detail,
        seconds=exit.unnoticed_s,
    )


def _what_happened(board: Board, worker: int, exit: Exit) -> str:
    position = board.view(worker).position
    if board.record.seats[worker].part is Part.RELEASED:
        when = "after the loop"
    elif position.place is Place.OUTSIDE:
        when = "while joining" if position.forming else "before the loop"
    elif position.place is Place.EVALUATION:
        when = f"in an evaluation at step {position.step}"
    else:
        when = f"in step {position.step}"
    is_unexplained_kill = exit.cause is Cause.KILLED and exit.status == 128 + 9 and not exit.provoked
    hint = ", perhaps out of memory" if is_unexplained_kill else ""
    return f"{exit.summary} {when}{hint}"
