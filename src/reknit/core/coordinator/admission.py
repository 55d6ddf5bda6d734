"""Which machines take part in the job."""

from collections import Counter

from reknit.core.coordinator import failures, restart
from reknit.core.coordinator.context import Board
from reknit.core.events import Kind, Outcome
from reknit.core.record import EXIT_USAGE, Node, NodeView, Verdict


def admit(board: Board) -> None:
    """Let in every node that shows itself. It stands by until `seating` gives it a rank."""
    record = board.record
    for view in board.views.values():
        if view.id in record.nodes or view.id in record.refused or view.leaving or view.gone:
            continue
        if objection := _objection(board, view):
            reason = f"node {view.name} was refused: {objection}"
            record.refused[view.id] = Verdict(Outcome.FAILED, EXIT_USAGE, reason)
            board.log(Kind.NODE_LEFT, reason, node=view.name)
            continue
        record.nodes[view.id] = Node(name=view.name, address=view.address, probe_port=view.probe_port)
        if board.settings.max_nodes > 1:
            board.log(Kind.NODE_JOINED, f"node {view.name} ({view.address}) has arrived", node=view.name)


def _objection(board: Board, view: NodeView) -> str | None:
    if view.protocol != board.record.protocol:
        return f"it speaks protocol {view.protocol} and the job speaks {board.record.protocol}"
    return None


def evict_silent(board: Board) -> None:
    timeout_s = board.settings.heartbeat_timeout_s
    for node in list(board.record.nodes):
        view = board.views.get(node)
        if view and view.gone and any(seat.node == node for seat in board.record.seats.values()):
            evict(board, node, "has exited")
        elif node != board.record.coordinator and board.lasted("beat", node, view and view.beat) > timeout_s:
            evict(board, node, f"was silent for {timeout_s:g} s", timeout_s)


def evict(board: Board, node: str, reason: str, unnoticed_s: float = 0.0) -> None:
    _vacate(board, node, reason, unnoticed_s)
    del board.record.nodes[node]
    board.views.pop(node, None)


def _vacate(board: Board, node: str, reason: str, unnoticed_s: float = 0.0) -> None:
    """Give up on a node's workers."""
    name = board.record.nodes[node].name
    board.log(Kind.NODE_LOST, f"node {name} {reason}", node=name)
    if board.record.healing:
        failures.lose_node(board, node, f"node {name} {reason}", unnoticed_s)
    else:
        restart.lose_node(board, node)


def see_off(board: Board) -> bool:
    """Remove the nodes that asked to leave and have no workers left. Return whether there were any."""
    record = board.record
    leaving = {view.id for view in board.views.values() if (view.leaving or view.gone) and view.id in record.nodes}
    if leaving:
        leaving -= {seat.node for seat in record.seats.values()}
    for node in sorted(leaving):
        name = record.nodes.pop(node).name
        if board.settings.max_nodes > 1:
            board.log(Kind.NODE_LEFT, f"node {name} has left", node=name)
    return bool(leaving)


def bench_cut_off(board: Board) -> bool:
    """After a probe, set nodes aside until the rest can all reach each other. Return whether any was."""
    record = board.record
    active = {node for node, entry in record.nodes.items() if entry.rank is not None}
    cuts = {frozenset((node, peer)) for node in active for peer in board.views[node].unreachable if peer in active}
    holders = Counter(record.seats[worker].node for worker in record.membership.members)
    lead_node = record.seats[record.lead].node if record.lead in record.seats else None
    benched = bool(cuts)
    while cuts:
        cut_links = Counter(node for cut in cuts for node in cut)
        worst = max(cut_links, key=lambda node: (cut_links[node], -holders[node], node != lead_node, node))
        cuts = {cut for cut in cuts if worst not in cut}
        _vacate(board, worst, "cannot reach its peers, and stands by until it can")
        record.nodes[worst].rank, record.nodes[worst].cut_off = None, True
    return benched
