"""Deadlines on members that are alive but get nowhere."""

from reknit.core.board import Board
from reknit.core.events import Kind
from reknit.core.messages import Action, Place
from reknit.core.record import Part


def mark_stuck(board: Board, workers: list[int]) -> None:
    """Condemn each of `workers` that has not moved in its own code while another waited out the step timeout."""
    still_s = {worker: _still_for(board, worker) for worker in workers}
    waiting = {worker for worker in workers if _is_waiting(board, worker)}
    longest_wait_s = max((still_s[worker] for worker in waiting), default=0.0)
    for worker in workers:
        seat, position = board.record.seats[worker], board.view(worker).position
        limit_s, flag = board.settings.step_timeout_s, "--step-timeout"
        if position.place is Place.OUTSIDE and not position.forming and board.settings.join_timeout_s > limit_s:
            limit_s, flag = board.settings.join_timeout_s, "--join-timeout"  # A start takes longer than a step.
        limit_s += position.allowance_s
        if worker not in waiting and seat.part is Part.WORK and min(longest_wait_s, still_s[worker]) > limit_s:
            seat.part = Part.STUCK
            message = f"has kept the others waiting for {limit_s:g} s ({flag}), and will be replaced"
            board.log_worker(Kind.WORKER_STUCK, worker, message, step=position.step)


def is_deadlocked(board: Board, group: list[int]) -> bool:
    """Whether every member has waited out the step timeout for the others."""
    return all(
        _is_waiting(board, worker) and _still_for(board, worker) > board.settings.step_timeout_s for worker in group
    )


def has_diverged(board: Board, group: list[int]) -> bool:
    """Whether one member waits in a step and another in an evaluation, both taking it for the same round."""
    positions = [board.view(worker).position for worker in group]
    waits = {(at.round, at.place) for at in positions if at.waiting and not at.forming}
    return any(place is Place.STEP and (round_, Place.EVALUATION) in waits for round_, place in waits)


def _still_for(board: Board, worker: int) -> float:
    return board.lasted("position", worker, board.view(worker).position.moves)


def _is_waiting(board: Board, worker: int) -> bool:
    order, view = board.record.order, board.view(worker)
    if order.action is Action.REPORT and worker in order.group:
        # Nothing but its own trouble keeps a member from answering, whatever it was waiting for.
        return board.has_answered(worker)
    return view.position.waiting
