"""A group can break although no worker is lost. These rules count such breaks, and find out who causes them."""

from reknit.core.coordinator import admission, failures
from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.coordinator.scheduling import TRIES
from reknit.core.events import Cause, Outcome
from reknit.core.messages import Blame, Report
from reknit.core.peer_errors import is_surely_own
from reknit.core.record import EXIT_REQUEUE, Breaks, Exit, JobResult


def count(ctx: CoordinatorContext, round_: int, reason: str, *, is_deadlock: bool = False) -> None:
    """Count a break that no lost worker explains so far. If one shows later, that clears the count."""
    record = ctx.record
    earlier = record.breaks if record.breaks.round == round_ else Breaks()
    record.breaks = Breaks(round_, earlier.count + 1, reason, is_deadlock, is_new=True, reporters=earlier.reporters)
    record.probe += len(record.nodes) > 1


def charge(ctx: CoordinatorContext, group: list[int]) -> None:
    """Call this once all of `group` has reported. A worker is evicted when its third break is charged to it."""
    record, breaks = ctx.record, ctx.record.breaks
    if not breaks.is_new:
        return
    reports = {worker: ctx.report(worker) for worker in group}
    errors = {worker: report.broken for worker, report in reports.items() if report.broken}
    breaks.is_new = breaks.is_deadlock = False
    breaks.reporters = sorted({*breaks.reporters, *errors})
    culprits = {worker: each for worker, each in errors.items() if is_surely_own(each)}
    blame = Blame.DEVICE
    charges = 1
    if not culprits:
        culprits, blame = dict.fromkeys(_untried_joiners(reports), breaks.reason), Blame.WORKER
    if not culprits and breaks.count >= TRIES and len(breaks.reporters) == 1:
        # A local fault can be worded like a peer's. Then the same member is the only one to see it, every time.
        culprits, charges = errors, TRIES
    if not (culprits and _can_spare(ctx, group, culprits)):
        return
    # An eviction is the remedy for such breaks, so the job must not give up on the last of them.
    breaks.count = min(breaks.count, TRIES - 1)
    for worker, error in culprits.items():
        if spec := record.workers.get(worker):  # An eviction can take a whole node with it.
            spec.breaks += charges
            if spec.breaks >= TRIES:
                _evict(ctx, worker, error, blame if ctx.view(worker).gpu else Blame.WORKER)


def can_regroup(ctx: CoordinatorContext, round_: int) -> bool:
    """After a break, first look for nodes that cannot reach each other. After too many, plan the job's end."""
    record, breaks = ctx.record, ctx.record.breaks
    if not breaks.count or round_ > breaks.round + 1:
        return True
    active = [node for node, entry in record.nodes.items() if entry.rank is not None]
    if len(active) > 1:
        is_probing = any(node not in ctx.views or ctx.views[node].probed < record.probe for node in active)
        if is_probing or admission.set_aside_unreachable(ctx):
            return False
    if breaks.count >= TRIES:
        ctx.plan_end(JobResult(Outcome.FAILED, EXIT_REQUEUE, f"{breaks.reason} ({breaks.count} times in a row)"))
    return True


def _untried_joiners(reports: dict[int, Report]) -> list[int]:
    """If the others have trained without them, the joiners are the likely cause."""
    has_trained = any(report.has_committed for report in reports.values())
    return [worker for worker, report in reports.items() if has_trained and not report.holds_state]


def _can_spare(ctx: CoordinatorContext, group: list[int], culprits: dict[int, str]) -> bool:
    """Whether others would be left, and no training lost. If all fail alike, replacing them would not help."""
    others = [worker for worker in group if worker not in culprits]
    if any(ctx.report(worker).holds_state for worker in others):
        return True
    return bool(others) and all(_has_not_trained(ctx, each) for each in culprits if ctx.report(each).holds_state)


def _has_not_trained(ctx: CoordinatorContext, worker: int) -> bool:
    """Whether it holds only the script's initial state, or a checkpoint's."""
    has_begun_the_job = ctx.record.workers[worker].is_initial or worker == ctx.record.preparer
    return has_begun_the_job and not ctx.report(worker).has_committed


def _evict(ctx: CoordinatorContext, worker: int, error: str, blame: Blame) -> None:
    summary = f"broke its group {TRIES} times ({error}), and was evicted"
    failures.handle_failure(ctx, worker, Exit(cause=Cause.EVICTED, status=EXIT_REQUEUE, summary=summary, blame=blame))
