"""Asks for an audit or a checkpoint after a step, when one is due."""

import time
from datetime import timedelta

from reknit.core.debt import Statement
from reknit.core.effects import Maintenance
from reknit.core.member import Member
from reknit.training.rounds.audit import Auditor
from reknit.training.rounds.folders import Folders
from reknit.training.rounds.saving import Saver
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
    """Keeps the job's `Debt` from step to step."""

    report_type = Statement | None

    def __init__(self, member: Member, saver: Saver, folders: Folders, every: int | timedelta) -> None:
        self._member = member
        self._saver = saver
        self._folders = folders
        self._every = every
        self._statement: Statement | None = None
        self._last_step_at = self._this_step_at = time.monotonic()
        self._has_lost_newest = False

    def maintenance_after(self, step: int) -> Maintenance:
        """Training does not wait for a bucket, so there a checkpoint stays owed until the last upload has ended."""
        member, writer = self._member, self._saver.writer
        self._this_step_at = time.monotonic()
        self._statement = None
        self._saver.follow_debt()
        if not member.is_lead:
            return Maintenance.NOTHING
        passed_s = self._this_step_at - self._last_step_at
        self._has_lost_newest |= writer.has_lost_newest(step)
        every = 1 if self._has_lost_newest else self._every
        self._statement = member.debt.statement(step, every, passed_s, writer.published)
        debt = member.debt.after(step, self._statement)
        if debt.named != member.debt.named and self._folders.are_separate:
            return Maintenance.COPIES
        is_due = debt.calls_for_a_save(writer.step_in_hand)
        return Maintenance.CHECKPOINT if is_due and not writer.is_uploading else Maintenance.NOTHING

    def report(self, attempt: Attempt) -> Statement | None:
        return None if attempt.is_further else self._statement

    def judge(self, attempt: Attempt, reports: dict[int, Statement | None]) -> bool:
        self._statement = reports[self._member.lead]
        return True

    def after_commit(self, attempt: Attempt, committed: Committed) -> None:
        if self._statement:
            self._member.debt = self._member.debt.after(attempt.step, self._statement)
            self._last_step_at = self._this_step_at
            self._has_lost_newest = False
