"""What the failure of a worker means for a job that heals: usually a replacement, sometimes the end."""

from msgspec.structs import replace

from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.coordinator.scheduling import TRIES, retry_delay_s, unusable_slots
from reknit.core.events import Cause, Kind, Outcome, count
from reknit.core.lifecycle import Incident, Phase, SaveStatus, Trigger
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

_DEVICE_ERRORS = 2
"""After this many, a GPU is not used again."""
_REMEMBERED = 16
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
    is_in_loop = position.place is not Place.OUTSIDE and not position.forming
    if exit.is_error and is_in_loop and worker in record.hidden_joiners and not ctx.report(worker).holds_state:
        exit = _stop_hiding_joins(ctx, worker, exit)
    if spec.desired is DesiredState.RELEASED:
        _handle_released_exit(ctx, worker, exit)
    elif spec.desired is DesiredState.DISMISSED:
        ctx.remove_worker(worker)
    elif exit.blame is Blame.STATE:
        ctx.end(as_result(_describe(ctx, worker, exit)))
    elif record.pending_result or is_unwanted:
        _lose_on_the_way_out(ctx, worker, exit)
    elif exit.status == 0 and position.place is Place.OUTSIDE:
        ctx.log_worker(Kind.WORKER_LEFT, worker, "has finished without entering the loop")
        record.nodes[spec.node].closed.append(spec.slot)
        ctx.remove_worker(worker)
    else:
        handle_failure(ctx, worker, exit)


def _stop_hiding_joins(ctx: CoordinatorContext, joiner: int, exit: Exit) -> Exit:
    """The joiner's error may come from its missing weights or its empty share, and then says nothing about the job."""
    ctx.record.hides_joins = False
    ctx.log(
        Kind.WARNING,
        f"worker {joiner} failed in its first step, which it ran with no micro-batch while the weights were being "
        "copied to it. In case that was the cause, training will now pause until each new worker has the weights",
    )
    return replace(exit, blame=Blame.WORKER) if exit.blame in (Blame.JOB, Blame.STATE) else exit


def handle_failure(ctx: CoordinatorContext, worker: int, exit: Exit, *, is_alone: bool = True) -> None:
    """Without `is_alone`, the other members are about to go too."""
    record, spec, view = ctx.record, ctx.record.workers[worker], ctx.view(worker)
    failure = _describe(ctx, worker, exit)
    if exit.has_saved and not exit.status:
        record.saved_at_exit.append(worker)
    if exit.blame in (Blame.JOB, Blame.NODE):
        holders = record.workers.keys() & {*record.membership.members, record.directive.source}
        is_joiner = bool(holders) and worker not in holders and not view.report.holds_state
        is_launch_error = spec.is_initial and exit.blame is Blame.JOB  # Whichever worker is seen to raise it first.
        if is_joiner and not is_launch_error and spec.node not in ctx.nodes_of(holders):
            expel(ctx, spec.node, "was refused", EXIT_USAGE, failure)
            return
        if spec.is_initial or not is_joiner:
            ctx.plan_end(as_result(failure))
    if worker in record.directive.group and view.position.place is not Place.OUTSIDE and not view.position.forming:
        _open_incident(ctx, failure)
        if exit.cause is not Cause.FROZEN and exit.status not in _FROM_OUTSIDE:
            ctx.fire(Trigger.SCRIPT_FAILED)
        if exit.status:
            _count_incident(ctx, view.position.round, failure)
        _count_lead_error(ctx, worker, exit, failure)
    if worker in record.directive.searchers and not (ctx.has_answered(worker) and view.report.checkpoint is None):
        record.nodes[spec.node].lost_searchers += 1
    if exit.status and not ctx.is_leaving(spec.node):
        _count_restart(ctx, failure)
    _lose(ctx, worker, exit, failure, is_alone=is_alone)
    if record.pending_result is None:
        _count_against_slot(ctx, spec, view, exit, failure)


def count_clean_exit(ctx: CoordinatorContext, rounds_before: int) -> None:
    """Call this when members are left to regroup. Only now is it plain that not all were leaving with status 0."""
    failure = ctx.record.failure
    if ctx.record.lifecycle.incident is Incident.OPEN and failure and not failure.status:
        _count_incident(ctx, rounds_before, failure)
        _count_restart(ctx, failure)


def _lose_on_the_way_out(ctx: CoordinatorContext, worker: int, exit: Exit) -> None:
    """The job is ending anyway. But a stop has failed if the last copy of the state is lost before it is saved."""
    record, failure = ctx.record, _describe(ctx, worker, exit)
    is_stopping = record.pending_result is not None and record.pending_result.outcome is Outcome.STOPPED
    is_unsaved = record.lifecycle.checkpoint is not SaveStatus.CURRENT and ctx.report(worker).has_committed
    if is_stopping and is_unsaved and exit.status and list(record.membership.members) == [worker]:
        record.pending_result = as_result(failure, "The job was stopping, and had not yet saved its state.")
    ctx.remove_worker(worker)


def _lose(ctx: CoordinatorContext, worker: int, exit: Exit, failure: Failure, *, is_alone: bool = True) -> None:
    record, membership = ctx.record, ctx.record.membership
    if worker in record.directive.group or not membership.size:
        _open_incident(ctx, failure)
        record.breaks = Breaks()
    left = membership.size - membership.is_member(worker) if is_alone else 0
    outlook = f" Continuing with {count(left, 'worker')}." if left and record.pending_result is None else ""
    _log_failure(ctx, worker, exit, outlook)
    ctx.remove_worker(worker)


def _open_incident(ctx: CoordinatorContext, failure: Failure) -> None:
    """An incident keeps its first failure, unless that was an exit with status 0."""
    first = ctx.record.failure
    if not (ctx.in_incident and first and (first.status or not failure.status)):
        ctx.record.failure = failure
    ctx.fire(Trigger.WORKER_LOST)


def _handle_released_exit(ctx: CoordinatorContext, worker: int, exit: Exit) -> None:
    record = ctx.record
    decides = worker == record.lead and record.directive.action is Action.RELEASE and record.pending_result is None
    if exit.status == 0 and decides and exit.stays_aside and _AFTER_THE_LOOP not in record.round_failures:
        record.round_failures[_AFTER_THE_LOOP] = 0
        ctx.log_worker(
            Kind.WORKER_LEFT, worker, "did not start as the main process, so a new one runs the script's end"
        )
        ctx.remove_worker(worker)
        return
    if exit.status == 0:
        if decides:
            ctx.plan_end(JobResult(Outcome.FINISHED, 0, "training is complete"))
        # It stays in the record, to show who finished the job, unless something waits for it to go.
        if record.lifecycle.phase is Phase.RERUN or ctx.is_leaving(record.workers[worker].node):
            ctx.remove_worker(worker)
        return
    failure = _describe(ctx, worker, exit)
    if decides and exit.blame in (Blame.JOB, Blame.STATE):
        ctx.plan_end(as_result(failure))
    elif worker != record.lead and exit.is_error and record.lifecycle.phase is not Phase.RERUN:
        record.errors.unhealed = record.errors.unhealed or failure
    elif decides and not ctx.is_leaving(record.workers[worker].node):
        _count_round_failure(ctx, _AFTER_THE_LOOP, failure)
        _count_restart(ctx, failure)
    if decides:
        record.failure = failure
        ctx.fire(Trigger.WORKER_LOST)
    _log_failure(ctx, worker, exit, "")
    ctx.remove_worker(worker)


def _count_incident(ctx: CoordinatorContext, rounds_before: int, failure: Failure) -> None:
    if ctx.record.lifecycle.incident is not Incident.COUNTED:
        ctx.fire(Trigger.ROUND_FAILED)
        _count_round_failure(ctx, rounds_before, failure)


def _count_lead_error(ctx: CoordinatorContext, worker: int, exit: Exit, failure: Failure) -> None:
    """A new lead begins after the step that killed the last, so a bug under `if job.is_lead` fails no round twice."""
    errors, signature = ctx.record.errors, exit.signature or exit.summary
    if worker != ctx.record.lead:
        if exit.is_error and signature not in errors.of_others:
            errors.of_others = [*errors.of_others[1 - _REMEMBERED :], signature]
        return
    if exit.is_error:
        errors.of_last_lead = ctx.view(worker).position.round, failure
    if len(ctx.record.workers) == 1:
        return  # The error may have nothing to do with being the lead.
    last, leads = errors.of_leads
    leads = leads + 1 if signature == last else 1
    errors.of_leads = (signature, leads) if exit.is_error else ("", 0)
    if exit.is_error and leads >= TRIES and signature not in errors.of_others:
        ctx.plan_end(as_result(failure, f"{TRIES} leads in a row have died of this error, and no other member has."))


def _count_round_failure(ctx: CoordinatorContext, rounds_before: int, failure: Failure) -> None:
    round_failures = ctx.record.round_failures
    round_failures[rounds_before] = round_failures.pop(rounds_before, 0) + 1
    if round_failures[rounds_before] >= TRIES:
        ctx.plan_end(as_result(failure, f"The job failed {TRIES} times at this point."))
    if len(round_failures) > _REMEMBERED:
        del round_failures[next(iter(round_failures))]


def _count_restart(ctx: CoordinatorContext, failure: Failure) -> None:
    record, allowed = ctx.record, ctx.settings.max_restarts
    record.restarts += 1
    if allowed is not None and record.restarts > allowed:
        ctx.plan_end(as_result(failure, f"--max-restarts {allowed} allows no more."))


def _count_against_slot(
    ctx: CoordinatorContext, spec: WorkerSpec, view: WorkerView, exit: Exit, failure: Failure
) -> None:
    """A bad device retires its slot for good. Replacements that fail retire it for a while, as the cause may pass."""
    node, slot = ctx.record.nodes[spec.node], spec.slot
    if exit.blame is Blame.DEVICE and view.gpu:
        node.device_errors[view.gpu] = node.device_errors.get(view.gpu, 0) + 1
    if exit.blame is Blame.UNFIT_DEVICE:
        _retire(ctx, spec, f"{f'GPU {view.gpu}' if view.gpu else 'its processor'} failed its check", failure)
    elif exit.blame is Blame.DEVICE and (errors := node.device_errors.get(view.gpu or "", 0)) >= _DEVICE_ERRORS:
        _retire(ctx, spec, f"GPU {view.gpu} has had {errors} errors", failure)
    elif not spec.is_initial and not view.report.has_committed:
        tries = node.failures[slot] = node.failures.get(slot, 0) + 1
        ctx.record.errors.last = failure
        if tries >= TRIES:
            reason = f"{tries} replacements failed before their first step"
            _retire(ctx, spec, reason, failure, for_s=retry_delay_s(tries))


def _retire(ctx: CoordinatorContext, spec: WorkerSpec, reason: str, failure: Failure, for_s: float = 0.0) -> None:
    record, node = ctx.record, ctx.record.nodes[spec.node]
    if not for_s:
        node.failures.pop(spec.slot, None)
        node.closed.append(spec.slot)
    message = f"slot {spec.slot} of node {node.name} is retired{f' for {for_s:g} s' if for_s else ''}: {reason}"
    ctx.log(Kind.SLOT_RETIRED, message, node=node.name, seconds=for_s or None)
    # A node whose slots will be tried again makes way only for one that stands by.
    has_rival = any(other.rank is None for other in record.nodes.values()) if for_s else len(record.nodes) > 1
    is_empty = all(other.node != spec.node for other in record.workers.values())
    if has_rival and is_empty and set(ctx.views[spec.node].slots) <= unusable_slots(node):
        expel(ctx, spec.node, "has no slot left, and makes way", failure.status or EXIT_FAILED, failure)


def expel(ctx: CoordinatorContext, node: str, predicate: str, status: int, failure: Failure) -> None:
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
    ctx.record.errors.count += exit.is_error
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
    is_unexplained_kill = exit.cause is Cause.KILLED and exit.status == 128 + 9 and not exit.sent_by_supervisor
    hint = ", perhaps out of memory" if is_unexplained_kill else ""
    return f"{exit.summary} {ctx.whereabouts(worker)}{hint}"
