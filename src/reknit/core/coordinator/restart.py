"""The rules for a script that does not call `reknit.init`: the world fails together and restarts together."""

from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.events import Cause, Kind, Outcome, count
from reknit.core.record import EXIT_REQUEUE, Exit, JobResult

FIRST_CAUSE_WAIT_S = 3.0
"""How long an error that only echoes a peer's failure waits for that failure to show."""
INIT_WAIT_S = 60.0
"""How long a failure waits for some worker to call `reknit.init`, if the script's text says that one will."""


def supervise(ctx: CoordinatorContext) -> None:
    record = ctx.record
    exits = {worker: exit for worker in record.workers if (exit := ctx.view(worker).exit)}
    if leavers := [worker for worker, spec in record.workers.items() if ctx.is_leaving(spec.node)]:
        # Their supervisor has passed its signal on. Whatever fails meanwhile follows from that.
        if all(worker in exits and not (exits[worker].status or exits[worker].was_asked) for worker in leavers):
            for worker in leavers:
                ctx.remove_worker(worker)
        elif all(worker in exits for worker in leavers):
            _start_over(ctx)
    elif failures := {worker: exit for worker, exit in exits.items() if exit.status}:
        _judge(ctx, failures, all_exited=len(exits) == len(record.workers))
    elif len(exits) == len(record.workers):
        ctx.end(JobResult(Outcome.FINISHED, 0, "every worker has finished"))
    elif not exits and _can_grow(ctx):
        ctx.log(Kind.REGROUPING, "restarting the workers to take in a new node")
        _start_over(ctx)


def _judge(ctx: CoordinatorContext, failures: dict[int, Exit], *, all_exited: bool) -> None:
    worker = min(failures, key=lambda worker: (failures[worker].is_secondary, failures[worker].onset))
    first = failures[worker]
    patience_s = 0.0
    if first.is_secondary:
        # On several machines the cause may be a dead node, which takes a heartbeat timeout to show.
        several = len(ctx.record.nodes) > 1
        patience_s = FIRST_CAUSE_WAIT_S + (ctx.settings.heartbeat_timeout_s if several else 0.0)
    if ctx.settings.expects_init and ctx.settings.max_restarts != 0:
        patience_s = INIT_WAIT_S
    if all_exited or ctx.lasted("failure") >= patience_s:
        ctx.record.errors.count += first.is_error
        fields = {"cause": first.cause, "status": first.status, "detail": first.detail}
        ctx.log_worker(Kind.WORKER_LOST, worker, first.summary, **fields)
        _restart_or_end(
            ctx, JobResult(Outcome.FAILED, first.status, f"{ctx.name(worker)} {first.summary}", first.detail)
        )


def lose_node(ctx: CoordinatorContext, node: str) -> None:
    record = ctx.record
    lost = [worker for worker, spec in record.workers.items() if spec.node == node]
    finished = all((exit := ctx.view(worker).exit) and not exit.status for worker in lost)
    name = record.nodes[node].name
    for worker in lost:
        if not finished:
            ctx.log_worker(Kind.WORKER_LOST, worker, "was lost with its node", cause=Cause.NODE_LOST)
        ctx.remove_worker(worker)
    if finished:
        return
    if ctx.settings.expects_init and ctx.settings.max_restarts is None:
        _start_over(ctx)
    else:
        _restart_or_end(ctx, JobResult(Outcome.FAILED, EXIT_REQUEUE, f"node {name} was lost"))


def _restart_or_end(ctx: CoordinatorContext, failure: JobResult) -> None:
    record, allowed = ctx.record, ctx.settings.max_restarts or 0
    if record.restarts < allowed:
        record.restarts += 1
        ctx.log(Kind.REGROUPING, f"restarting the workers ({record.restarts} of {count(allowed, 'restart')})")
        _start_over(ctx)
    else:
        ctx.end(failure)


def _can_grow(ctx: CoordinatorContext) -> bool:
    """Whether a new node has waited out the last call, and a restart would give it workers."""
    record, settings = ctx.record, ctx.settings
    active = sum(node.rank is not None for node in record.nodes.values())
    if active >= min(len(record.nodes), settings.max_nodes) or len(record.workers) == settings.max_workers:
        return False
    return ctx.lasted("newcomer") >= (INIT_WAIT_S if settings.expects_init else settings.last_call_s)


def _start_over(ctx: CoordinatorContext) -> None:
    record = ctx.record
    for worker in list(record.workers):
        ctx.remove_worker(worker)
    record.attempt += 1
    record.launched = False
