import pytest

from reknit.core.coordinator.context import Board
from reknit.core.coordinator.regroup import heal
from reknit.core.events import Kind
from reknit.core.messages import Action, Order, Place, Report
from reknit.core.record import Node, NodeView, Record, Seat, Settings, WorkerView


@pytest.mark.parametrize("timeout_s", [3, 30, 120])
def test_the_last_holder_waits_for_an_heir_but_leaves_before_its_supervisor_would_kill_it(timeout_s):
    nodes = {name: Node(name=name, address="", rank=rank) for rank, name in enumerate("ab")}
    seats = {0: Seat("a", 0, 0, 1, founder=True), 1: Seat("b", 0, 1, 2, founder=False)}
    record = Record(job="j", settings=Settings(max_nodes=2), healing=True, nodes=nodes, seats=seats, lead=0, saved=True)
    record.order = Order(turn=1, action=Action.REPORT, group=(0,))
    record.membership.join(0)
    record.membership.announce(1)
    holder = WorkerView(report=Report(turn=1, at=Place.BOUNDARY, round=5, step=5, holds_state=True))
    board = Board(record)
    board.views = {name: NodeView(id=name, name=name, address="", slots=[0]) for name in nodes}
    leaver = board.views["a"]
    leaver.leaving, leaver.shutdown_timeout_s, leaver.workers = True, timeout_s, {0: holder}

    def has_left_at(share):
        board.begin_pass(share * timeout_s)
        heal(board)
        return any(decision.kind is Kind.WORKER_LEFT for decision in board.end_pass())

    assert [has_left_at(share) for share in (0, 0.6, 0.7)] == [False, False, True]
