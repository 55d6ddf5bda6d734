"""Asks for an audit or a checkpoint after a step, when one is due."""

from reknit.core.effects import Maintenance
from reknit.core.member import Member
from reknit.training.checkpoints.schedule import Schedule
from reknit.training.rounds.audit import Auditor
from reknit.training.step.observer import Attempt, Committed, Observer


class Audits(Observer):
    def __init__(self, member: Member, auditor: Auditor) -> None:
        self._member = member
        self._auditor = auditor

    def maintenance_after(self, step: int) -> Maintenance:
        is_due = self._member.world_size > 1 and self._auditor.is_due(step, is_lead=self._member.is_lead)
        return Maintenance.AUDIT if is_due else Maintenance.NOTHING

    def after_commit(self, attempt: Attempt, committed: Committed) -> None:
        standing = self._auditor.standing
        standing.complete_pass(attempt.step, gave_gradient=bool(attempt.results), is_further=attempt.is_further)


class PeriodicCheckpoints(Observer):
    def __init__(self, member: Member, schedule: Schedule) -> None:
        self._member = member
        self._schedule = schedule

    def maintenance_after(self, step: int) -> Maintenance:
        """An earlier checkpoint is still due if a failure got in its way."""
        member = self._member
        is_due = member.is_lead and (self._schedule.is_due(step) or member.due is Maintenance.CHECKPOINT)
        return Maintenance.CHECKPOINT if is_due else Maintenance.NOTHING

    def after_commit(self, attempt: Attempt, committed: Committed) -> None:
        if self._member.due is Maintenance.CHECKPOINT and not attempt.is_further:
            self._schedule.restart_clock()
