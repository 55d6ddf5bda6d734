"""Which workers should run: the launch of a whole world, and the filling of empty slots afterwards."""

import itertools

from reknit.core.coordinator.context import Board
from reknit.core.events import Kind, Outcome, count
from reknit.core.membership import Membership
from reknit.core.record import EXIT_REQUEUE, EXIT_USAGE, Seat, Verdict


def launch(board: Board) -> None:
    """Seat a whole world, once enough nodes are ready for it."""
    record, settings = board.record, board.settings
    views = [board.views[node] for node in record.nodes if node in board.views and not board.is_leaving(node)]
    views = sorted(views[: settings.max_nodes], key=lambda view: view.rank or 0)
    slots = [(view.id, slot) for view in views for slot in view.slots][: settings.max_workers]
    if shortage := describe_shortage(board, len(views), len(slots)):
        wait_for_more(board, shortage)
        return
    if len(views) < settings.max_nodes and board.lasted("last call", record.attempt) < settings.last_call_s:
        return
    if any(view.attempt != record.attempt for view in views):
        return
    if objection := _objection([view.rank for view in views], settings.lead_rank, len(slots)):
        board.end(Verdict(Outcome.FAILED, EXIT_USAGE, objection))
        return

    for node in record.nodes.values():
        node.rank = None
    for rank, view in enumerate(views):
        record.nodes[view.id].rank = rank
    record.launched, record.master = True, (views[0].address, views[0].port)
    record.membership = Membership(settings.min_workers, settings.max_workers)
    workers = [_seat(board, Seat(*slot, rank, len(slots), founder=True)) for rank, slot in enumerate(slots)]
    record.lead = workers[settings.lead_rank]
    where = f" on {count(len(views), 'node')}" if settings.max_nodes > 1 else ""
    board.log(Kind.LAUNCHED, f"starting {count(len(slots), 'worker')}{where}", world_size=len(slots))


def _objection(node_ranks: list[int | None], lead_rank: int, world_size: int) -> str | None:
    for rank, following in itertools.pairwise(node_ranks):
        if rank is not None and rank == following:
            return f"two nodes were started with --node-rank {rank}"
    if lead_rank >= world_size:
        return f"--lead-rank {lead_rank} lies outside a world of {world_size}"
    return None


def describe_shortage(board: Board, nodes: int, workers: int) -> str | None:
    if nodes < board.settings.min_nodes:
        return f"{count(nodes, 'node')} present, {board.settings.min_nodes} needed"
    if workers < board.settings.min_workers:
        return f"{count(workers, 'worker')} present, {board.settings.min_workers} needed"
    return None


def wait_for_more(board: Board, shortage: str) -> None:
    timeout_s = board.settings.join_timeout_s
    if all(map(board.is_leaving, board.record.nodes)):
        return
    if board.is_news("shortage", shortage):
        board.log(Kind.WAITING, f"waiting up to {timeout_s:g} s: {shortage}")
    if board.lasted("shortage") > timeout_s:
        board.end(Verdict(Outcome.FAILED, EXIT_REQUEUE, f"gave up after waiting {timeout_s:g} s: {shortage}"))


def fill_slots(board: Board) -> None:
    """In a job that heals, seat a joiner in every open slot that has no worker."""
    record = board.record
    _fill_node_vacancies(board)
    taken = {(seat.node, seat.slot) for seat in record.seats.values()}
    empty = []
    for node, entry in record.nodes.items():
        if entry.rank is not None and node in board.views and not board.is_leaving(node):
            wanted = board.views[node].slots
            entry.closed = [slot for slot in entry.closed if slot in wanted]
            empty += [(node, slot) for slot in wanted if slot not in entry.closed and (node, slot) not in taken]
    if not empty:
        return

    working = board.working()
    limit = 1 if record.rerun else board.settings.max_workers
    if limit is not None:
        del empty[max(0, limit - len(working)) :]
    used = {record.seats[worker].rank for worker in working}
    free_ranks = (rank for rank in itertools.count() if rank not in used)
    world_size = max(len(working) + len(empty), board.settings.lead_rank + 1)
    for slot in empty:
        worker = _seat(board, Seat(*slot, next(free_ranks), world_size, founder=False))
        board.log_worker(Kind.WORKER_ADDED, worker, "is starting")


def _fill_node_vacancies(board: Board) -> None:
    nodes = board.record.nodes
    standing_by = [node for node, entry in nodes.items() if entry.rank is None and node in board.views]
    if not standing_by:
        return
    used = {entry.rank for node, entry in nodes.items() if not board.is_leaving(node)}
    vacancies = [rank for rank in range(board.settings.max_nodes) if rank not in used]
    for node in standing_by:
        entry = nodes[node]
        if entry.cut_off and nodes.keys() & board.views[node].unreachable:
            continue
        entry.cut_off = False
        if vacancies:
            entry.rank = vacancies.pop(0)
        elif board.is_news("standing by", node):
            board.log(Kind.WAITING, f"node {entry.name} stands by: the job has its maximum of nodes")


def _seat(board: Board, seat: Seat) -> int:
    record = board.record
    worker, record.next_worker = record.next_worker, record.next_worker + 1
    record.seats[worker] = seat
    record.membership.announce(worker)
    return worker
