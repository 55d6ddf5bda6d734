"""Deadlines on members that are alive but get nowhere."""

from reknit.core.coordinator.context import Board
from reknit.core.events import Kind
from reknit.core.messages import Action, Place
from reknit.core.record import Part


def mark_stuck(board: Board, workers: list[int]) -> None:
    """Condemn each of `workers` that has not moved in its own code while another waited out the step timeout."""
    still_s = {worker: _still_for(board, worker) for worker in workers}
    waiting = _waiting(board, workers)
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
    positions, timeout_s = [board.view(worker).position for worker in group], board.settings.step_timeout_s
    if len(_waiting(board, group)) < len(group):
        # They may all be waiting on their GPUs, for collectives that all have begun and that never end.
        begun = {0 if at.waiting else at.collectives for at in positions}
        if len(group) == 1 or len(begun) > 1 or 0 in begun:
            return False
        timeout_s += max(at.allowance_s for at in positions)
    return all(_still_for(board, worker) > timeout_s for worker in group)


def has_diverged(board: Board, group: list[int]) -> bool:
    """Whether one member waits in a step and another in an evaluation, both taking it for the same round."""
    positions = [board.view(worker).position for worker in group]
    waits = {(at.round, at.place) for at in positions if at.waiting and not at.forming}
    return any(place is Place.STEP and (round_, Place.EVALUATION) in waits for round_, place in waits)


def _still_for(board: Board, worker: int) -> float:
    return board.lasted("position", worker, board.view(worker).position.moves)


def _waiting(board: Board, workers: list[int]) -> set[int]:
    """Those of `workers` whom others may be holding up."""
    fewest = min((board.view(worker).position.collectives for worker in workers), default=0)
    return {worker for worker in workers if _is_waiting(board, worker, fewest)}


def _is_waiting(board: Board, worker: int, fewest_collectives: int) -> bool:
    order, position = board.record.order, board.view(worker).position
    if order.action is Action.REPORT and worker in order.group:
        # Nothing but its own trouble keeps a member from answering, whatever it was waiting for.
        return board.has_answered(worker)
    # In its own code too, as in `torch.cuda.synchronize()`, it can wait for a collective that a peer has not begun.
    return position.waiting or position.collectives > fewest_collectives
