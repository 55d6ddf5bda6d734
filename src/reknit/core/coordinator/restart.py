"""The rules for a script that does not call `reknit.init`: the world fails together and restarts together."""

from reknit.core.coordinator.context import Board
from reknit.core.events import Cause, Kind, Outcome, count
from reknit.core.record import EXIT_REQUEUE, Exit, Verdict

FIRST_CAUSE_WAIT_S = 3.0
"""How long an error that only echoes a peer's failure waits for that failure to show."""
INIT_WAIT_S = 60.0
"""How long a failure waits for some worker to call `reknit.init`, if the script's text says that one will."""


def supervise(board: Board) -> None:
    record = board.record
    exits = {worker: exit for worker in record.seats if (exit := board.view(worker).exit)}
    if leavers := [worker for worker, seat in record.seats.items() if board.is_leaving(seat.node)]:
        # Their supervisor has passed its signal on. Whatever fails meanwhile follows from that.
        if all(worker in exits and not (exits[worker].status or exits[worker].was_asked) for worker in leavers):
            for worker in leavers:
                board.unseat(worker)
        elif all(worker in exits for worker in leavers):
            _start_over(board)
    elif failures := {worker: exit for worker, exit in exits.items() if exit.status}:
        _judge(board, failures, all_exited=len(exits) == len(record.seats))
    elif len(exits) == len(record.seats):
        board.end(Verdict(Outcome.FINISHED, 0, "every worker has finished"))
    elif not exits and _can_grow(board):
        board.log(Kind.REGROUPING, "restarting the workers to take in a new node")
        _start_over(board)


def _judge(board: Board, failures: dict[int, Exit], *, all_exited: bool) -> None:
    worker = min(failures, key=lambda worker: (failures[worker].knock_on, failures[worker].order))
    first = failures[worker]
    patience_s = 0.0
    if first.knock_on:
        # On several machines the cause may be a dead node, which takes a heartbeat timeout to show.
        several = len(board.record.nodes) > 1
        patience_s = FIRST_CAUSE_WAIT_S + (board.settings.heartbeat_timeout_s if several else 0.0)
    if board.settings.expects_init and board.settings.max_restarts != 0:
        patience_s = INIT_WAIT_S
    if all_exited or board.lasted("failure") >= patience_s:
        fields = {"cause": first.cause, "status": first.status, "detail": first.detail}
        board.log_worker(Kind.WORKER_LOST, worker, first.summary, **fields)
        _restart_or_end(
            board, Verdict(Outcome.FAILED, first.status, f"{board.name(worker)} {first.summary}", first.detail)
        )


def lose_node(board: Board, node: str) -> None:
    record = board.record
    lost = [worker for worker, seat in record.seats.items() if seat.node == node]
    finished = all((exit := board.view(worker).exit) and not exit.status for worker in lost)
    name = record.nodes[node].name
    for worker in lost:
        if not finished:
            board.log_worker(Kind.WORKER_LOST, worker, "was lost with its node", cause=Cause.NODE_LOST)
        board.unseat(worker)
    if finished:
        return
    if board.settings.expects_init and board.settings.max_restarts is None:
        _start_over(board)
    else:
        _restart_or_end(board, Verdict(Outcome.FAILED, EXIT_REQUEUE, f"node {name} was lost"))


def _restart_or_end(board: Board, failure: Verdict) -> None:
    record, allowed = board.record, board.settings.max_restarts or 0
    if record.restarts < allowed:
        record.restarts += 1
        board.log(Kind.REGROUPING, f"restarting the workers ({record.restarts} of {count(allowed, 'restart')})")
        _start_over(board)
    else:
        board.end(failure)


def _can_grow(board: Board) -> bool:
    """Whether a new node has waited out the last call, and a restart would give it workers."""
    record, settings = board.record, board.settings
    active = sum(node.rank is not None for node in record.nodes.values())
    if active >= min(len(record.nodes), settings.max_nodes) or len(record.seats) == settings.max_workers:
        return False
    return board.lasted("newcomer") >= (INIT_WAIT_S if settings.expects_init else settings.last_call_s)


def _start_over(board: Board) -> None:
    record = board.record
    for worker in list(record.seats):
        board.unseat(worker)
    record.attempt += 1
    record.launched = False
