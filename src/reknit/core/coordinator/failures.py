"""What the failure of a worker means for a job that heals: usually a replacement, sometimes the end."""

from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.events import Cause, Kind, Outcome, count
from reknit.core.lifecycle import Incident, Phase, Trigger
from reknit.core.messages import Action, Blame, Place
from reknit.core.record import (
    EXIT_FAILED,
    EXIT_REQUEUE,
    EXIT_USAGE,
    Breaks,
    DesiredState,
    Exit,
    Failure,
    JobResult,
    WorkerSpec,
    WorkerView,
)

TRIES = 3
"""How often a round may fail, or the replacements in one slot, before the job stops trying."""

_DEVICE_ERRORS = 2
"""After this many, a GPU is not used again."""
_AFTER_THE_LOOP = -1
"""Stands for the code after the loop among the rounds in `Record.round_failures`."""
_FROM_OUTSIDE = (128 + 9, 128 + 15)
"""The statuses of SIGKILL and SIGTERM."""


def handle_exits(ctx: CoordinatorContext) -> None:
    record = ctx.record
    exits = [(exit.onset, worker, exit) for worker in record.workers if (exit := ctx.view(worker).exit)]
    for _, worker, exit in sorted(exits, key=lambda entry: entry[:2]):
        if record.result is None and worker in record.workers:
            _handle_exit(ctx, worker, exit)


def lose_node(ctx: CoordinatorContext, node: str, reason: str, unnoticed_s: float) -> None:
    record = ctx.record
    workers = [worker for worker, spec in record.workers.items() if spec.node == node]
    exit = Exit(cause=Cause.NODE_LOST, status=EXIT_REQUEUE, summary="was lost with its node", unnoticed_s=unnoticed_s)
    failure = Failure(exit.status, reason, None)
    if any(map(ctx.is_working, workers)) and not ctx.is_leaving(node):
        _count_restart(ctx, failure)
    for worker in workers:
        if ctx.is_working(worker):
            if worker in record.directive.group and record.directive.action is Action.TRAIN:
                ctx.fire(Trigger.ROUND_COMPLETED)  # Its last view may be old, so it may have trained unseen.
            _lose(ctx, worker, exit, failure)
        elif worker == record.lead and record.directive.action is Action.RELEASE:
            _handle_released_exit(ctx, worker, ctx.view(worker).exit or exit)
        if worker in record.workers:
            ctx.remove_worker(worker)


def _handle_exit(ctx: CoordinatorContext, worker: int, exit: Exit) -> None:
    record, spec, position = ctx.record, ctx.record.workers[worker], ctx.view(worker).position
    is_unwanted = ctx.is_leaving(spec.node) and not record.membership.is_member(worker)
    if position.round:
        ctx.fire(Trigger.ROUND_COMPLETED)
    if spec.desired is DesiredState.RELEASED:
        _handle_released_exit(ctx, worker, exit)
    elif exit.blame is Blame.STATE:
        ctx.end(as_result(_describe(ctx, worker, exit)))
    elif spec.desired is DesiredState.DISMISSED or record.pending_result or is_unwanted:
        ctx.remove_worker(worker)
    elif exit.status == 0 and position.place is Place.OUTSIDE:
        ctx.log_worker(Kind.WORKER_LEFT, worker, "has finished without entering the loop")
        record.nodes[spec.node].closed.append(spec.slot)
        ctx.remove_worker(worker)
    else:
        handle_failure(ctx, worker, exit)


def handle_failure(ctx: CoordinatorContext, worker: int, exit: Exit) -> None:
    record, spec, view = ctx.record, ctx.record.workers[worker], ctx.view(worker)
    failure = _describe(ctx, worker, exit)
    if exit.blame in (Blame.JOB, Blame.NODE):
        holders = record.workers.keys() & {*record.membership.members, record.directive.source}
        is_joiner = bool(holders) and worker not in holders and not view.report.holds_state
        if is_joiner and all(record.workers[holder].node != spec.node for holder in holders):
            _expel(ctx, spec.node, "was refused", EXIT_USAGE, failure)
            return
        if spec.is_initial or not is_joiner:
            ctx.plan_end(as_result(failure))
    if worker in record.directive.group and view.position.place is not Place.OUTSIDE and not view.position.forming:
        _open_incident(ctx, failure)
        if exit.cause is not Cause.FROZEN and exit.status not in _FROM_OUTSIDE:
            ctx.fire(Trigger.SCRIPT_FAILED)
        if record.lifecycle.incident is not Incident.COUNTED:
            ctx.fire(Trigger.ROUND_FAILED)
            _count_round_failure(ctx, view.position.round, failure)
    if not ctx.is_leaving(spec.node):
        _count_restart(ctx, failure)
    _lose(ctx, worker, exit, failure)
    if record.pending_result is None and (reason := _count_against_slot(ctx, spec, view, exit)):
        _retire(ctx, spec, reason, failure)


def _lose(ctx: CoordinatorContext, worker: int, exit: Exit, failure: Failure) -> None:
    record, membership = ctx.record, ctx.record.membership
    if worker in record.directive.group or not membership.size:
        _open_incident(ctx, failure)
        record.breaks = Breaks()
    left = membership.size - membership.is_member(worker)
    outlook = f" Continuing with {count(left, 'worker')}." if left and record.pending_result is None else ""
    _log_failure(ctx, worker, exit, outlook)
    ctx.remove_worker(worker)


def _open_incident(ctx: CoordinatorContext, failure: Failure) -> None:
    if not ctx.in_incident:
        ctx.record.failure = failure
    ctx.fire(Trigger.WORKER_LOST)


def _handle_released_exit(ctx: CoordinatorContext, worker: int, exit: Exit) -> None:
    record = ctx.record
    decides = worker == record.lead and record.directive.action is Action.RELEASE and record.pending_result is None
    if exit.status == 0:
        if decides:
            ctx.plan_end(JobResult(Outcome.FINISHED, 0, "training is complete"))
        # It stays in the record, to show who finished the job, unless something waits for it to go.
        if record.lifecycle.phase is Phase.RERUN or ctx.is_leaving(record.workers[worker].node):
            ctx.remove_worker(worker)
        return
    failure = _describe(ctx, worker, exit)
    if decides and not ctx.is_leaving(record.workers[worker].node):
        _count_round_failure(ctx, _AFTER_THE_LOOP, failure)
        _count_restart(ctx, failure)
    if decides:
        record.failure = failure
        ctx.fire(Trigger.WORKER_LOST)
    _log_failure(ctx, worker, exit, "")
    ctx.remove_worker(worker)


def _count_round_failure(ctx: CoordinatorContext, rounds_before: int, failure: Failure) -> None:
    round_failures = ctx.record.round_failures
    round_failures[rounds_before] = round_failures.pop(rounds_before, 0) + 1
    if round_failures[rounds_before] >= TRIES:
        ctx.plan_end(as_result(failure, f"The job failed {TRIES} times at this point."))
    if len(round_failures) > 16:
        del round_failures[next(iter(round_failures))]


def _count_restart(ctx: CoordinatorContext, failure: Failure) -> None:
    record, allowed = ctx.record, ctx.settings.max_restarts
    record.restarts += 1
    if allowed is not None and record.restarts > allowed:
        ctx.plan_end(as_result(failure, f"--max-restarts {allowed} allows no more."))


def _count_against_slot(ctx: CoordinatorContext, spec: WorkerSpec, view: WorkerView, exit: Exit) -> str | None:
    """Return why the slot should get no further worker, if that is so."""
    node, slot = ctx.record.nodes[spec.node], spec.slot
    if exit.blame is Blame.UNFIT_DEVICE:
        return f"GPU {view.gpu} failed its check"
    if exit.blame is Blame.DEVICE and view.gpu:
        errors = node.device_errors[view.gpu] = node.device_errors.get(view.gpu, 0) + 1
        if errors >= _DEVICE_ERRORS:
            return f"GPU {view.gpu} has had {errors} errors"
    if not spec.is_initial and not view.report.has_committed:
        node.failures[slot] = node.failures.get(slot, 0) + 1
        if node.failures[slot] >= TRIES:
            return f"{TRIES} replacements failed before their first step"
    return None


def _retire(ctx: CoordinatorContext, spec: WorkerSpec, reason: str, failure: Failure) -> None:
    record, node = ctx.record, ctx.record.nodes[spec.node]
    node.failures.pop(spec.slot, None)
    node.closed.append(spec.slot)
    ctx.log(Kind.SLOT_RETIRED, f"slot {spec.slot} of node {node.name} is retired: {reason}", node=node.name)
    is_empty = all(other.node != spec.node for other in record.workers.values())
    if len(record.nodes) > 1 and is_empty and set(ctx.views[spec.node].slots) <= set(node.closed):
        _expel(ctx, spec.node, "has no slot left, and makes way", failure.status or EXIT_FAILED, failure)


def _expel(ctx: CoordinatorContext, node: str, predicate: str, status: int, failure: Failure) -> None:
    record = ctx.record
    name = record.nodes[node].name
    reason = f"node {name} {predicate}: {failure.reason}"
    for worker in [worker for worker, spec in record.workers.items() if spec.node == node]:
        ctx.remove_worker(worker)
    del record.nodes[node]
    record.refused[node] = JobResult(Outcome.FAILED, status, reason, failure.detail)
    record.breaks = Breaks()
    ctx.log(Kind.NODE_LEFT, reason, node=name)


def as_result(failure: Failure, consequence: str = "") -> JobResult:
    reason = f"{failure.reason}. {consequence}".rstrip()
    return JobResult(Outcome.FAILED, failure.status or EXIT_FAILED, reason, failure.detail)


def _describe(ctx: CoordinatorContext, worker: int, exit: Exit) -> Failure:
    return Failure(exit.status, f"{ctx.name(worker)} {_what_happened(ctx, worker, exit)}", exit.detail)


def _log_failure(ctx: CoordinatorContext, worker: int, exit: Exit, outlook: str) -> None:
    ctx.log_worker(
        Kind.WORKER_LOST,
        worker,
        f"{_what_happened(ctx, worker, exit)}.{outlook}",
        step=ctx.view(worker).position.step,
        cause=exit.cause,
        status=exit.status,
        detail=exit.detail,
        seconds=exit.unnoticed_s,
    )


def _what_happened(ctx: CoordinatorContext, worker: int, exit: Exit) -> str:
    position = ctx.view(worker).position
    if ctx.record.workers[worker].desired is DesiredState.RELEASED:
        when = "after the loop"
    elif position.place is Place.OUTSIDE:
        when = "while joining" if position.forming else "before the loop"
    elif position.place is Place.EVALUATION:
        when = f"in an evaluation at step {position.step}"
    else:
        when = f"in step {position.step}"
    is_unexplained_kill = exit.cause is Cause.KILLED and exit.status == 128 + 9 and not exit.sent_by_supervisor
    hint = ", perhaps out of memory" if is_unexplained_kill else ""
    return f"{exit.summary} {when}{hint}"
