"""The two directives that form a group: to train, and to save."""

from typing import Any

from msgspec.structs import replace

from reknit.core.coordinator import debts
from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.coordinator.scheduling import TRIES, shortage_among
from reknit.core.events import Kind, count
from reknit.core.lifecycle import Trigger
from reknit.core.membership import WorkerState
from reknit.core.messages import Action


def train(
    ctx: CoordinatorContext,
    holders: list[int],
    joiners: list[int] | None = None,
    *,
    restore: bool = False,
    may_hide_join: bool = False,
    leaving: tuple[int, ...] = (),
) -> None:
    record = ctx.record
    record.goes_back = False
    group = sorted(holders + (joiners or []))
    # In the first group the lead may be a joiner, so `--lead-rank` applies even if another worker has the checkpoint.
    if record.lead not in (holders if record.membership.size else group):
        record.lead = holders[0]
    if debts.go_back_if_lost(ctx, holders):
        return
    source = record.lead if record.lead in holders else holders[0]
    report = ctx.report(source)
    step = report.checkpoint if restore else report.step
    if joiners:
        record.hidden_joiners = joiners if may_hide_join else []
    state = {"source": source, "joiners": tuple(joiners or ()), "may_hide_join": may_hide_join, "restore": restore}
    is_short = shortage_among(ctx, group) is not None
    record.planned_size = record.planned_size if is_short else len(group)
    record.lost_preparers = 0
    for node in record.nodes.values():
        node.lost_searchers = 0
    _form(ctx, Action.TRAIN, group, leaving=leaving, planned_size=record.planned_size * is_short, **state)
    if leaving:
        ctx.log(Kind.REGROUPING, f"moving the shards of {count(len(leaving), 'leaving worker')} to the others")
        return
    size = count(len(group), "worker")
    message = f"training with {size} after {ctx.name_step(step or 0)}; the lead is worker {record.lead}"
    ctx.log(Kind.GROUPED, message, step=step, world_size=len(group), worker=record.lead)


def save(ctx: CoordinatorContext, holders: list[int], reason: str, *, is_final: bool) -> None:
    record = ctx.record
    step = ctx.report(holders[0]).step
    lasting = [worker for worker in holders if not ctx.is_leaving(record.workers[worker].node)]
    if lasting and record.lead not in lasting and not debts.unpaid(ctx, holders):
        record.lead = lasting[0]  # The checkpoint belongs on a disk that stays.
    if debts.go_back_if_lost(ctx, holders):
        return
    cannot_meet = record.breaks.count >= TRIES and record.directive.action is Action.REPORT
    if cannot_meet and ctx.is_sharded(holders) and (result := record.pending_result):
        ctx.end(replace(result, reason=f"{result.reason}. No member can save a sharded state alone"))
        return
    if cannot_meet and not ctx.is_sharded(holders) and record.lead is not None:
        # They cannot form a group, so the lead saves without an audit.
        for worker in set(holders) - {record.lead}:
            ctx.dismiss(worker)
        holders = [record.lead]
    is_leaving = any(record.membership.states.get(worker) is WorkerState.LEAVING for worker in holders)
    _form(ctx, Action.SAVE, holders, is_final=is_final, is_urgent=is_leaving or record.pending_result is not None)
    ctx.log(Kind.SAVING, f"saving {ctx.name_step(step)}: {reason}", step=step, worker=record.lead)


def _form(ctx: CoordinatorContext, action: Action, group: list[int], **fields: Any) -> None:
    record = ctx.record
    ctx.fire(Trigger.TOLD_TO_TRAIN if action is Action.TRAIN else Trigger.TOLD_TO_SAVE)
    record.saved_at_exit = []
    # A group that was formed only to save has no NCCL, so it cannot be kept for training.
    can_train = record.directive.action is Action.TRAIN or record.directive.keeps_group
    keeps_group = can_train and record.directive.group == tuple(group)
    nodes = [record.workers[worker].node for worker in group]
    record.last_nodes = sorted(set(nodes))
    fields["spans_nodes"] = len(record.last_nodes) > 1
    if ctx.is_sharded(group):
        fields["machines"] = tuple(map(nodes.index, nodes))
    ctx.direct(action, group, lead=record.lead, breaks=record.breaks.count, keeps_group=keeps_group, **fields)
