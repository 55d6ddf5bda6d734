"""Deadlines on members that are alive but get nowhere."""

from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.events import Kind
from reknit.core.messages import Action, Place
from reknit.core.record import DesiredState


def mark_stuck(ctx: CoordinatorContext, workers: list[int]) -> None:
    """Condemn each of `workers` that has not moved in its own code while another waited out the step timeout."""
    still_s = {worker: _still_for(ctx, worker) for worker in workers}
    waiting = _waiting(ctx, workers)
    longest_wait_s = max((still_s[worker] for worker in waiting), default=0.0)
    for worker in workers:
        spec, position = ctx.record.workers[worker], ctx.view(worker).position
        limit_s, flag = ctx.settings.step_timeout_s, "--step-timeout"
        if position.place is Place.OUTSIDE and not position.forming and ctx.settings.join_timeout_s > limit_s:
            limit_s, flag = ctx.settings.join_timeout_s, "--join-timeout"  # A start takes longer than a step.
        limit_s += position.allowance_s
        if (
            worker not in waiting
            and spec.desired is DesiredState.WORK
            and min(longest_wait_s, still_s[worker]) > limit_s
        ):
            spec.desired = DesiredState.STUCK
            message = f"has kept the others waiting for {limit_s:g} s ({flag}), and will be replaced"
            ctx.log_worker(Kind.WORKER_STUCK, worker, message, step=position.step)


def is_deadlocked(ctx: CoordinatorContext, group: list[int]) -> bool:
    """Whether every member has waited out the step timeout for the others."""
    positions, timeout_s = [ctx.view(worker).position for worker in group], ctx.settings.step_timeout_s
    if len(_waiting(ctx, group)) < len(group):
        # They may all be waiting on their GPUs, for collectives that all have begun and that never end.
        begun = {0 if at.waiting else at.collectives for at in positions}
        if len(group) == 1 or len(begun) > 1 or 0 in begun:
            return False
        timeout_s += max(at.allowance_s for at in positions)
    return all(_still_for(ctx, worker) > timeout_s for worker in group)


def has_diverged(ctx: CoordinatorContext, group: list[int]) -> bool:
    """Whether one member waits in a step and another in an evaluation, both taking it for the same round."""
    positions = [ctx.view(worker).position for worker in group]
    waits = {(at.round, at.place) for at in positions if at.waiting and not at.forming}
    return any(place is Place.STEP and (round_, Place.EVALUATION) in waits for round_, place in waits)


def _still_for(ctx: CoordinatorContext, worker: int) -> float:
    return ctx.lasted("position", worker, ctx.view(worker).position.moves)


def _waiting(ctx: CoordinatorContext, workers: list[int]) -> set[int]:
    """Those of `workers` whom others may be holding up."""
    fewest = min((ctx.view(worker).position.collectives for worker in workers), default=0)
    return {worker for worker in workers if _is_waiting(ctx, worker, fewest)}


def _is_waiting(ctx: CoordinatorContext, worker: int, fewest_collectives: int) -> bool:
    directive, position = ctx.record.directive, ctx.view(worker).position
    if directive.action is Action.REPORT and worker in directive.group:
        # Nothing but its own trouble keeps a member from answering, whatever it was waiting for.
        return ctx.has_answered(worker)
    # In its own code too, as in `torch.cuda.synchronize()`, it can wait for a collective that a peer has not begun.
    return position.waiting or position.collectives > fewest_collectives
