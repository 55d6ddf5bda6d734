"""Which machines take part in the job."""

from collections import Counter

from reknit.core.coordinator import failures, restart
from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.events import Kind
from reknit.core.record import EXIT_USAGE, Failure, Node
from reknit.recipe import compare_commands


def admit(ctx: CoordinatorContext) -> None:
    """Let in every node that shows itself. It stands by until `scheduling` gives it a rank."""
    record = ctx.record
    for view in ctx.views.values():
        if view.id in record.nodes or view.id in record.refused or view.leaving or view.gone:
            continue
        record.command = view.command if record.command is None else record.command
        record.nodes[view.id] = Node(name=view.name, address=view.address, probe_port=view.probe_port)
        if ctx.settings.max_nodes > 1:
            ctx.log(Kind.NODE_JOINED, f"node {view.name} ({view.address}) has arrived", node=view.name)


def refuse_other_commands(ctx: CoordinatorContext) -> None:
    """Call this before any group forms. Scripts that do not heal may differ between nodes, as under torchrun."""
    record = ctx.record
    for view in [view for view in ctx.views.values() if view.id in record.nodes and view.command != record.command]:
        if any(worker.has_called_init and not worker.allows_changes for worker in view.workers.values()):
            difference = compare_commands(view.command, record.command or [])
            reason = (
                f"it may belong to another job, since its command has {difference}. Give each job an --rdzv-id of its "
                "own. If the difference is meant, launch this node with --allow changes"
            )
            failures.expel(ctx, view.id, "was refused", EXIT_USAGE, Failure(EXIT_USAGE, reason, None))


def evict_silent(ctx: CoordinatorContext) -> None:
    timeout_s = ctx.settings.heartbeat_timeout_s
    for node in list(ctx.record.nodes):
        view = ctx.views.get(node)
        if view and view.gone and any(spec.node == node for spec in ctx.record.workers.values()):
            evict(ctx, node, "has exited")
        elif node != ctx.record.coordinator and ctx.lasted("beat", node, view and view.beat) > timeout_s:
            evict(ctx, node, f"was silent for {timeout_s:g} s", timeout_s)


def evict(ctx: CoordinatorContext, node: str, reason: str, unnoticed_s: float = 0.0) -> None:
    _vacate(ctx, node, reason, unnoticed_s)
    del ctx.record.nodes[node]
    ctx.views.pop(node, None)


def _vacate(ctx: CoordinatorContext, node: str, reason: str, unnoticed_s: float = 0.0) -> None:
    """Give up on a node's workers."""
    name = ctx.record.nodes[node].name
    ctx.log(Kind.NODE_LOST, f"node {name} {reason}", node=name)
    if ctx.record.healing:
        failures.lose_node(ctx, node, f"node {name} {reason}", unnoticed_s)
    else:
        restart.lose_node(ctx, node)


def remove_departed(ctx: CoordinatorContext) -> bool:
    """Remove the nodes that asked to leave and have no workers left. Return whether there were any."""
    record = ctx.record
    leaving = {view.id for view in ctx.views.values() if (view.leaving or view.gone) and view.id in record.nodes}
    if leaving:
        leaving -= {spec.node for spec in record.workers.values()}
    for node in sorted(leaving):
        name = record.nodes.pop(node).name
        if ctx.settings.max_nodes > 1:
            ctx.log(Kind.NODE_LEFT, f"node {name} has left", node=name)
    return bool(leaving)


def set_aside_unreachable(ctx: CoordinatorContext) -> bool:
    """After a probe, set nodes aside until the rest can all reach each other. Return whether any was."""
    record = ctx.record
    active = {node for node, entry in record.nodes.items() if entry.rank is not None}
    cuts = {frozenset((node, peer)) for node in active for peer in ctx.views[node].unreachable if peer in active}
    holders = Counter(record.workers[worker].node for worker in record.membership.members)
    lead_node = record.workers[record.lead].node if record.lead in record.workers else None
    any_set_aside = bool(cuts)
    while cuts:
        cut_links = Counter(node for cut in cuts for node in cut)
        worst = max(cut_links, key=lambda node: (cut_links[node], -holders[node], node != lead_node, node))
        cuts = {cut for cut in cuts if worst not in cut}
        _vacate(ctx, worst, "cannot reach its peers, and stands by until it can")
        record.nodes[worst].rank, record.nodes[worst].cut_off = None, True
    return any_set_aside
