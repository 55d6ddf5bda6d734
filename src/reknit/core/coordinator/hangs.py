"""Hang detection: the deadlines on members that are alive but make no progress.

A worker publishes its `Position` whenever it gets further. One that stands still in its own code while another waits
for it is *stuck*. One that nobody waits for has only *stalled*, and may be doing long work. (A process that
is frozen outright is its supervisor's business: see `supervisor.freeze_detection`.)
"""

from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.events import Kind
from reknit.core.messages import Action, Place
from reknit.core.record import DesiredState

_MIN_ABORT_GRACE_S = 3.0
_SLOWER_STEP = 10
"""By default, how many times the longest step so far a member may stand still in the loop if nobody waits for it."""
_SLOWER_START = 3
"""How many times longer than the first workers a later one may take to start, as it shares the machine with them."""


def mark_stuck(ctx: CoordinatorContext, workers: list[int]) -> None:
    """Have each of `workers` replaced that has stood still while another waited for the step timeout."""
    still_s = {worker: _still_for(ctx, worker) for worker in workers}
    waiting = _waiting(ctx, workers)
    longest_wait_s = max((still_s[worker] for worker in waiting), default=0.0)
    for worker in workers:
        limit_s, flag = _limit(ctx, worker)
        wait_limit_s = limit_s
        if ctx.record.breaks.is_deadlock and ctx.record.directive.action is Action.REPORT:
            # The step timeout has already passed once. A healthy member reports soon after the abort, so wait briefly.
            wait_limit_s = min(limit_s, max(limit_s / 10, _MIN_ABORT_GRACE_S))
        is_late = still_s[worker] > limit_s and longest_wait_s > wait_limit_s
        if is_late and worker not in waiting:
            _replace(ctx, worker, f"has kept the others waiting for {limit_s:g} s ({flag})")


def watch_stalls(ctx: CoordinatorContext) -> None:
    """At each step timeout, show where every worker is that stands still. In the loop it is replaced in the end.

    Outside the loop, it is replaced only if the user has set the step timeout.
    """
    record, group = ctx.record, ctx.group()
    # Once the lead has finished, the job's end waits for the rest.
    is_lead_done = record.directive.action is Action.RELEASE and record.pending_result is not None
    is_patient = not (record.healing and (ctx.settings.ends_stalls or is_lead_done))
    waiting = _waiting(ctx, group)
    longest_step_s = max((ctx.view(worker).position.longest_step_s for worker in group), default=0.0)
    for worker, spec in record.workers.items():
        view = ctx.view(worker)
        is_waiting = worker in waiting if worker in group else view.position.waiting
        is_running = view.pid is not None and view.exit is None and spec.desired is not DesiredState.DISMISSED
        if is_waiting or not is_running or view.is_held_up or spec.is_stuck:
            continue
        still_s = ctx.lasted("stall", worker, is_patient, view.has_called_init, view.position.moves)
        limit_s, flag = _limit(ctx, worker)
        timeouts = int((still_s - view.position.allowance_s) // ctx.settings.step_timeout_s)
        is_in_loop = worker in group and view.position.place is not Place.OUTSIDE
        if is_patient and is_in_loop and (slower_s := _SLOWER_STEP * longest_step_s) > ctx.settings.step_timeout_s:
            limit_s, flag = slower_s + view.position.allowance_s, f"{_SLOWER_STEP} times the longest step"
        if still_s > limit_s and (is_in_loop or not is_patient):
            _replace(ctx, worker, f"has made no progress {ctx.whereabouts(worker)} for {limit_s:.4g} s ({flag})")
        elif timeouts > 0 and ctx.is_new("stalled", worker, view.position.moves, timeouts):
            spec.dumps += 1
            hint = (
                "" if ctx.settings.ends_stalls or is_in_loop else ". To have such a worker replaced, set --step-timeout"
            )
            message = f"has made no progress {ctx.whereabouts(worker)} for {still_s:.0f} s{hint}"
            ctx.log_worker(Kind.WORKER_STALLED, worker, message, step=view.position.step, seconds=still_s)


def time_the_start(ctx: CoordinatorContext) -> None:
    if ctx.record.start_s is None:
        since_launch_s = ctx.lasted("launch", ctx.record.attempt)
        ctx.record.start_s = since_launch_s if ctx.record.directive.action is Action.TRAIN else None


def is_deadlocked(ctx: CoordinatorContext, group: list[int]) -> bool:
    """Whether every member has waited for the others for the step timeout."""
    positions = [ctx.view(worker).position for worker in group]
    timeout_s = ctx.settings.step_timeout_s + max((at.allowance_s for at in positions if not at.waiting), default=0.0)
    return len(_waiting(ctx, group)) == len(group) and all(_still_for(ctx, worker) > timeout_s for worker in group)


def has_diverged(ctx: CoordinatorContext, group: list[int]) -> bool:
    """Whether members wait in rounds of the same number and different labels, as in a step and an evaluation."""
    positions = [ctx.view(worker).position for worker in group]
    waits = {(at.round, at.label) for at in positions if at.waiting and at.label and not at.forming}
    return len(waits) > len({round_ for round_, _ in waits})


def _limit(ctx: CoordinatorContext, worker: int) -> tuple[float, str]:
    """How long a worker may stand still, and the flag that sets it. A start takes longer than a step."""
    settings, position, start_s = ctx.settings, ctx.view(worker).position, ctx.record.start_s
    limit_s, flag = settings.step_timeout_s, "--step-timeout"
    if position.place is Place.OUTSIDE and not position.forming:
        if start_s is not None:
            limit_s, flag = limit_s + _SLOWER_START * start_s, f"{flag}, and the time that a start takes"
        elif settings.join_timeout_s > limit_s:
            limit_s, flag = settings.join_timeout_s, "--join-timeout"
    return limit_s + position.allowance_s, flag


def _replace(ctx: CoordinatorContext, worker: int, predicate: str) -> None:
    if not (spec := ctx.record.workers[worker]).is_stuck:
        spec.is_stuck, step = True, ctx.view(worker).position.step
        fate = "replaced" if ctx.record.pending_result is None else "ended"
        ctx.log_worker(Kind.WORKER_STUCK, worker, f"{predicate}, and will be {fate}", step=step)


def _still_for(ctx: CoordinatorContext, worker: int) -> float:
    view = ctx.view(worker)
    return 0.0 if view.is_held_up else ctx.lasted("position", worker, view.position.moves)


def _waiting(ctx: CoordinatorContext, workers: list[int]) -> set[int]:
    """Those of `workers` that may be held up by others."""
    directive, positions = ctx.record.directive, {worker: ctx.view(worker).position for worker in workers}
    # A member can also wait in its own code, as in `torch.cuda.synchronize()`: for a collective that a peer has not
    # begun, or for one that all have begun and that a hung GPU never ends.
    begun = {at.collectives for at in positions.values()}
    fewest = min(begun, default=0)
    all_have_begun = len(workers) > 1 and begun == {fewest} and fewest > 0

    def is_waiting(worker: int) -> bool:
        if directive.action is Action.REPORT and worker in directive.group:
            return ctx.has_answered(worker)  # Whatever it was waiting for, nobody else can keep it from answering.
        return positions[worker].waiting or positions[worker].collectives > fewest or all_have_begun

    return set(filter(is_waiting, workers))
