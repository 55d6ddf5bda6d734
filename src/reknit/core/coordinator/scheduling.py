"""Which workers should run: the launch of a whole world, and the filling of empty slots afterwards."""

import itertools

from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.events import Kind, Outcome, count
from reknit.core.lifecycle import Phase
from reknit.core.membership import Membership
from reknit.core.record import EXIT_FAILED, EXIT_REQUEUE, EXIT_USAGE, DesiredState, JobResult, Node, WorkerSpec

TRIES = 3
"""How often a round may fail, or the replacements in one slot, before the job stops trying or tries less often."""
_RETIRED_S, _LONGEST_RETIRED_S = 10.0, 300.0


def launch(ctx: CoordinatorContext) -> None:
    """Add the workers of a whole world, once enough nodes are ready for it."""
    record, settings = ctx.record, ctx.settings
    views = [ctx.views[node] for node in record.nodes if node in ctx.views and not ctx.is_leaving(node)]
    views = sorted(views[: settings.max_nodes], key=lambda view: view.rank or 0)
    slots = [(view.id, slot) for view in views for slot in view.slots][: settings.max_workers]
    if shortage := _describe_shortage(ctx, len(views), len(slots)):
        wait_for_more(ctx, shortage)
        return
    if len(views) < settings.max_nodes and ctx.lasted("last call", record.attempt) < settings.last_call_s:
        return
    if any(view.attempt != record.attempt for view in views):
        return
    if objection := _objection([view.rank for view in views], settings.lead_rank, len(slots)):
        ctx.end(JobResult(Outcome.FAILED, EXIT_USAGE, objection))
        return

    for node in record.nodes.values():
        node.rank = None
    for rank, view in enumerate(views):
        record.nodes[view.id].rank = rank
    record.launched, record.master = True, (views[0].address, views[0].port)
    record.first_world_size = record.first_world_size or len(slots)
    record.membership = Membership(settings.min_workers, settings.max_workers)
    workers = [
        _add_worker(ctx, WorkerSpec(*slot, rank, len(slots), is_initial=True)) for rank, slot in enumerate(slots)
    ]
    record.lead = record.preparer = workers[settings.lead_rank]
    record.planned_size = len(workers)
    where = f" on {count(len(views), 'node')}" if settings.max_nodes > 1 else ""
    ctx.log(Kind.LAUNCHED, f"starting {count(len(slots), 'worker')}{where}", world_size=len(slots))


def _objection(node_ranks: list[int | None], lead_rank: int, world_size: int) -> str | None:
    for rank, following in itertools.pairwise(node_ranks):
        if rank is not None and rank == following:
            return f"two nodes were started with --node-rank {rank}"
    if lead_rank >= world_size:
        return f"--lead-rank {lead_rank} lies outside a world of {world_size}"
    return None


def _describe_shortage(ctx: CoordinatorContext, nodes: int, workers: int) -> str | None:
    if nodes < ctx.settings.min_nodes:
        return f"{count(nodes, 'node')} present, {ctx.settings.min_nodes} needed"
    if workers < ctx.settings.min_workers:
        return f"{count(workers, 'worker')} present, {ctx.settings.min_workers} needed"
    return None


def shortage_among(ctx: CoordinatorContext, workers: list[int]) -> str | None:
    """Why these workers would be too few to train, if they would."""
    if ctx.record.lifecycle.phase is Phase.RERUN and workers:
        return None
    # Where one node is enough, it is workers that are missing, and the message should say so.
    nodes = 1 if ctx.settings.min_nodes == 1 else len(ctx.nodes_of(workers))
    shortage = _describe_shortage(ctx, nodes, len(workers))
    if not shortage and len(workers) < (fewest := ctx.fewest_that_fit()):
        return f"{count(len(workers), 'worker')} present, {fewest} needed for the sharded state to fit in memory"
    return shortage


def wait_for_more(ctx: CoordinatorContext, shortage: str) -> None:
    timeout_s = ctx.settings.join_timeout_s
    if all(map(ctx.is_leaving, ctx.record.nodes)):
        return
    if ctx.record.untracked:
        ctx.end(JobResult(Outcome.FAILED, EXIT_FAILED, f"{shortage}, and no worker can join: {ctx.record.untracked}"))
        return
    is_brief = any(0 < failures < TRIES for node in ctx.record.nodes.values() for failures in node.failures.values())
    if ctx.is_new("shortage", shortage) and not is_brief:  # The next try in a slot is only seconds away.
        ctx.log(Kind.WAITING, f"waiting up to {timeout_s:g} s: {shortage}")
    if ctx.lasted("shortage") > timeout_s:
        reason, detail = f"gave up after waiting {timeout_s:g} s: {shortage}", None
        if (last := ctx.record.errors.last) and any(node.failures for node in ctx.record.nodes.values()):
            reason, detail = f"{reason}. Replacements keep failing: {last.reason}", last.detail
        ctx.end(JobResult(Outcome.FAILED, EXIT_REQUEUE, reason, detail))


def retry_delay_s(failures: int) -> float:
    """How long a slot stays empty after that many replacements in a row have failed in it."""
    return failures if failures < TRIES else min(_RETIRED_S * 2.0 ** min(failures - TRIES, 16), _LONGEST_RETIRED_S)


def unusable_slots(node: Node) -> set[int]:
    """The slots that were drained or retired, even if only for a while."""
    return {*node.closed, *(slot for slot, failures in node.failures.items() if failures >= TRIES)}


def fill_slots(ctx: CoordinatorContext) -> None:
    """In a job that heals, add a joiner to every open slot that has no worker."""
    record = ctx.record
    _fill_node_vacancies(ctx)
    for node, entry in record.nodes.items():
        if _takes_workers(ctx, node):
            wanted = ctx.views[node].slots
            entry.closed = [slot for slot in entry.closed if slot in wanted]
            entry.failures = {slot: failures for slot, failures in entry.failures.items() if slot in wanted}
    taken = {(spec.node, spec.slot) for spec in record.workers.values()}
    empty = [slot for slot in _open_slots(ctx) if slot not in taken and _has_rested(ctx, *slot)]
    if not empty:
        return

    working, room = ctx.working(), _room(ctx)
    world_size = max(len(working) + len(empty[:room]), ctx.settings.lead_rank + 1)
    if room is not None and (awaited := awaited_slots(ctx)):  # No other slot may take those nodes' places.
        by_node = itertools.groupby((slot for slot in empty if slot in awaited), key=lambda slot: slot[0])
        empty = [next(slots) for _, slots in by_node]
    used = {record.workers[worker].rank for worker in working}
    free_ranks = (rank for rank in itertools.count() if rank not in used)
    for slot in empty[:room]:
        prepares = _needs_a_preparer(ctx)
        rank = ctx.settings.lead_rank if prepares and ctx.settings.lead_rank not in used else next(free_ranks)
        used.add(rank)
        _add_replacement(ctx, WorkerSpec(*slot, rank, world_size, is_initial=False), prepares=prepares)


def replace_with_a_lead(ctx: CoordinatorContext, workers: list[int]) -> None:
    """Start a lead in the slot of one of these, on the node where the fewest replacements have failed."""
    record, rank, working = ctx.record, ctx.settings.lead_rank, ctx.working()
    specs = {worker: record.workers[worker] for worker in working}
    failures = {worker: sum(record.nodes[specs[worker].node].failures.values()) for worker in workers}
    chosen = min(reversed(workers), key=lambda worker: (failures[worker], specs[worker].rank != rank))
    for worker in working:
        if worker == chosen or specs[worker].rank == rank:
            ctx.log_worker(Kind.WORKER_LEFT, worker, "makes way for a new lead, which runs the code before the loop")
            ctx.remove_worker(worker)
    spec = WorkerSpec(specs[chosen].node, specs[chosen].slot, rank, max(len(working), rank + 1), is_initial=False)
    _add_replacement(ctx, spec, prepares=True)


def expected_workers(ctx: CoordinatorContext) -> list[int]:
    """Those that are at the loop or worth waiting for, which another try in a retired slot is not."""
    return [worker for worker in ctx.working() if ctx.report(worker).at or not _is_retry(ctx, worker)]


def awaited_slots(ctx: CoordinatorContext) -> set[tuple[str, int]]:
    """While nobody holds the state, the slots of the last group's nodes that have yet to get a new worker.

    Such a node may have the newest checkpoint, but its old worker must first exit, or its slot rest.
    """
    record = ctx.record
    if record.membership.size or record.untracked or _room(ctx) == 0:
        return set()
    nodes = set(record.last_nodes) - ctx.nodes_of(expected_workers(ctx))
    slots = {(node, slot) for node, slot in _open_slots(ctx) if node in nodes}
    slots -= {(spec.node, spec.slot) for spec in record.workers.values() if spec.desired is DesiredState.RELEASED}
    return {(node, slot) for node, slot in slots if slot not in unusable_slots(record.nodes[node])}


def _room(ctx: CoordinatorContext) -> int | None:
    """How many workers may be added, if there is a limit."""
    limit = 1 if ctx.record.lifecycle.phase is Phase.RERUN else ctx.settings.max_workers
    return None if limit is None else max(0, limit - len(ctx.working()))


def _is_retry(ctx: CoordinatorContext, worker: int) -> bool:
    spec = ctx.record.workers[worker]
    return spec.slot in unusable_slots(ctx.record.nodes[spec.node])


def _takes_workers(ctx: CoordinatorContext, node: str) -> bool:
    return ctx.record.nodes[node].rank is not None and node in ctx.views and not ctx.is_leaving(node)


def _open_slots(ctx: CoordinatorContext) -> list[tuple[str, int]]:
    nodes = {node: entry for node, entry in ctx.record.nodes.items() if _takes_workers(ctx, node)}
    return [(node, slot) for node, entry in nodes.items() for slot in ctx.views[node].slots if slot not in entry.closed]


def _needs_a_preparer(ctx: CoordinatorContext) -> bool:
    """Whether the loop may have to begin from the script's state, and the lead's work before it is lost.

    A checkpoint would make a lead needless, and a node whose workers all fail would be given each new one. So a job
    that has trained tries one, and leaves it to `replace_with_a_lead` after that.
    """
    record = ctx.record
    may_begin_afresh = record.loop > 1 or record.lifecycle.phase is Phase.FRESH or record.goes_back
    is_lost = record.preparer is None or not ctx.is_working(record.preparer)
    searches_first = record.lost_preparers and record.last_nodes and record.lifecycle.phase is not Phase.RERUN
    return may_begin_afresh and is_lost and not record.membership.size and not searches_first


def _has_rested(ctx: CoordinatorContext, node: str, slot: int) -> bool:
    failures = ctx.record.nodes[node].failures.get(slot, 0)
    return ctx.lasted("empty", node, slot, failures) >= retry_delay_s(failures)


def _fill_node_vacancies(ctx: CoordinatorContext) -> None:
    nodes = ctx.record.nodes
    standing_by = [node for node, entry in nodes.items() if entry.rank is None and node in ctx.views]
    if not standing_by:
        return
    used = {entry.rank for node, entry in nodes.items() if not ctx.is_leaving(node)}
    vacancies = [rank for rank in range(ctx.settings.max_nodes) if rank not in used]
    for node in standing_by:
        entry = nodes[node]
        if entry.cut_off and nodes.keys() & ctx.views[node].unreachable:
            continue
        entry.cut_off = False
        if vacancies:
            entry.rank = vacancies.pop(0)
        elif ctx.is_new("standing by", node):
            ctx.log(Kind.WAITING, f"node {entry.name} stands by: the job has its maximum of nodes")


def _add_replacement(ctx: CoordinatorContext, spec: WorkerSpec, *, prepares: bool) -> None:
    worker = _add_worker(ctx, spec)
    if prepares:
        ctx.record.preparer = worker
        ctx.record.lost_preparers += 1
    ctx.log_worker(Kind.WORKER_ADDED, worker, "is starting" + " as the lead" * prepares)


def _add_worker(ctx: CoordinatorContext, spec: WorkerSpec) -> int:
    record = ctx.record
    worker, record.next_worker = record.next_worker, record.next_worker + 1
    record.workers[worker] = spec
    record.membership.announce(worker)
    return worker
