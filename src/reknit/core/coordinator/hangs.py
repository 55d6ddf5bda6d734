"""Hang detection: the deadlines on members that are alive but make no progress.

A worker publishes its `Position` whenever it gets further. One that stands still in its own code while another waits
for it is stuck. (A process that is frozen outright is its supervisor's business: see `supervisor.freeze_detection`.)
"""

from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.events import Kind
from reknit.core.messages import Action, Place
from reknit.core.record import DesiredState

_MIN_ABORT_GRACE_S = 3.0


def mark_stuck(ctx: CoordinatorContext, workers: list[int]) -> None:
    """Have each of `workers` replaced that has stood still while another waited for the step timeout."""
    still_s = {worker: _still_for(ctx, worker) for worker in workers}
    waiting = _waiting(ctx, workers)
    longest_wait_s = max((still_s[worker] for worker in waiting), default=0.0)
    for worker in workers:
        spec, position = ctx.record.workers[worker], ctx.view(worker).position
        limit_s, flag = ctx.settings.step_timeout_s, "--step-timeout"
        if position.place is Place.OUTSIDE and not position.forming and ctx.settings.join_timeout_s > limit_s:
            limit_s, flag = ctx.settings.join_timeout_s, "--join-timeout"  # A start takes longer than a step.
        limit_s += position.allowance_s
        wait_limit_s = limit_s
        if ctx.record.breaks.is_deadlock and ctx.record.directive.action is Action.REPORT:
            # The step timeout has already passed once. A healthy member reports soon after the abort, so wait briefly.
            wait_limit_s = min(limit_s, max(limit_s / 10, _MIN_ABORT_GRACE_S))
        is_late = still_s[worker] > limit_s and longest_wait_s > wait_limit_s
        if is_late and worker not in waiting and spec.desired is DesiredState.WORK:
            spec.desired = DesiredState.STUCK
            message = f"has kept the others waiting for {limit_s:g} s ({flag}), and will be replaced"
            ctx.log_worker(Kind.WORKER_STUCK, worker, message, step=position.step)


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


def _still_for(ctx: CoordinatorContext, worker: int) -> float:
    return ctx.lasted("position", worker, ctx.view(worker).position.moves)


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
