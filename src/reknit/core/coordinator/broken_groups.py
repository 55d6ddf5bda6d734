"""A group can break although no worker is lost. These rules count that, and charge it to whoever caused it."""

import re

from reknit.core.coordinator import failures
from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.events import Cause
from reknit.core.messages import Blame
from reknit.core.record import EXIT_REQUEUE, Exit

_SECOND_HAND = re.compile(
    r"peer|remote|connect(ion|FullMesh)|socket|broken pipe|read error|write ?v? error|network|timeout|timed out"
    r"|abort|called this group off|members disagree|collective has failed",
    re.IGNORECASE,
)


def is_first_hand(failure: str) -> bool:
    """Whether a worker's error is its own, as opposed to what Gloo and NCCL say when a peer or the network fails."""
    return not _SECOND_HAND.search(failure)


def count(ctx: CoordinatorContext, round_: int, reason: str) -> None:
    """Count a failure that no loss explains so far. A loss that shows later clears the count."""
    record = ctx.record
    record.breaks = (round_, record.breaks[1] + 1 if record.breaks[0] == round_ else 1)
    record.last_break, record.uncharged = reason, True
    record.probe += len(record.nodes) > 1


def charge(ctx: CoordinatorContext, group: list[int]) -> None:
    """Call this once all of `group` has reported. A worker is evicted at its third charge."""
    record = ctx.record
    if not record.uncharged:
        return
    record.uncharged = False
    culprits = _culprits(ctx, group)
    if not (culprits and _can_spare(ctx, group, culprits)):
        return
    # An eviction is the remedy for such breaks, so the job must not give up on the last of them.
    record.breaks = record.breaks[0], min(record.breaks[1], failures.TRIES - 1)
    for worker in culprits:
        if spec := record.workers.get(worker):  # An eviction can take a whole node with it.
            spec.breaks += 1
            if spec.breaks >= failures.TRIES:
                _evict(ctx, worker, culprits[worker])


def _culprits(ctx: CoordinatorContext, group: list[int]) -> dict[int, str]:
    """Those with an error of their own. Failing that, the joiners, since the others have trained without them."""
    reports = {worker: ctx.report(worker) for worker in group}
    own = {worker: each.broken for worker, each in reports.items() if each.broken and is_first_hand(each.broken)}
    if own or not any(report.committed for report in reports.values()):
        return own
    return {worker: ctx.record.last_break for worker, report in reports.items() if not report.holds_state}


def _can_spare(ctx: CoordinatorContext, group: list[int], culprits: dict[int, str]) -> bool:
    """Whether others would be left, and no training lost. If all fail alike, replacing them would not help."""
    others = [worker for worker in group if worker not in culprits]
    if any(ctx.report(worker).holds_state for worker in others):
        return True
    # A founder that has yet to complete a round holds only the script's initial state, or a checkpoint's.
    holders = [worker for worker in culprits if ctx.report(worker).holds_state]
    return bool(others) and all(ctx.record.workers[w].is_initial and not ctx.report(w).committed for w in holders)


def _evict(ctx: CoordinatorContext, worker: int, failure: str) -> None:
    summary = f"broke its group {failures.TRIES} times ({failure}), and was evicted"
    blame = Blame.WORKER if ctx.view(worker).gpu is None else Blame.DEVICE
    failures.note_failure(ctx, worker, Exit(cause=Cause.EVICTED, status=EXIT_REQUEUE, summary=summary, blame=blame))
