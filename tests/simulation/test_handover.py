import pytest

from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.coordinator.regroup import heal
from reknit.core.events import Kind
from reknit.core.lifecycle import Lifecycle, Phase, SaveStatus
from reknit.core.messages import Action, Directive, Place, Report
from reknit.core.record import Node, NodeView, Record, Settings, WorkerSpec, WorkerView


@pytest.mark.parametrize("timeout_s", [3, 30, 120])
def test_the_last_holder_waits_for_a_successor_but_leaves_before_its_supervisor_would_kill_it(timeout_s):
    nodes = {name: Node(name=name, address="", rank=rank) for rank, name in enumerate("ab")}
    specs = {0: WorkerSpec("a", 0, 0, 1, is_initial=True), 1: WorkerSpec("b", 0, 1, 2, is_initial=False)}
    record = Record(job="j", settings=Settings(max_nodes=2), healing=True, nodes=nodes, workers=specs, lead=0)
    record.lifecycle = Lifecycle(Phase.TRAINED, SaveStatus.CURRENT)
    record.directive = Directive(generation=1, action=Action.REPORT, group=(0,))
    record.membership.join(0)
    record.membership.announce(1)
    holder = WorkerView(report=Report(generation=1, at=Place.BOUNDARY, round=5, step=5, holds_state=True))
    ctx = CoordinatorContext(record)
    ctx.views = {name: NodeView(id=name, name=name, address="", slots=[0]) for name in nodes}
    leaver = ctx.views["a"]
    leaver.leaving, leaver.shutdown_timeout_s, leaver.workers = True, timeout_s, {0: holder}

    def has_left_at(share):
        ctx.begin_pass(share * timeout_s)
        heal(ctx)
        return any(decision.kind is Kind.WORKER_LEFT for decision in ctx.end_pass())

    assert [has_left_at(share) for share in (0, 0.6, 0.7)] == [False, False, True]
