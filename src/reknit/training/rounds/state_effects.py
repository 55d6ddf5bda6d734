"""Performs those effects of `core.member.Member` that are about the state: audits, joins, loads and saves."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, assert_never

from reknit.core import effects
from reknit.core.debt import Named
from reknit.core.member import Member
from reknit.core.messages import Directive
from reknit.core.voting import Standing
from reknit.errors import CheckpointError
from reknit.training.comm.group import Group
from reknit.training.process.client import Client
from reknit.training.rounds import transfer
from reknit.training.rounds.audit import Auditor
from reknit.training.rounds.folders import Folders
from reknit.training.rounds.placement import Placement
from reknit.training.rounds.resume import Resume
from reknit.training.rounds.saving import Saver
from reknit.training.state.training_state import TrainingState
from reknit.training.warn import WarnOnce

StateEffect = (
    effects.Audit
    | effects.CheckCopies
    | effects.Transfer
    | effects.CopyWeights
    | effects.Reshard
    | effects.FindCheckpoint
    | effects.LoadCheckpoint
    | effects.LoadShards
    | effects.CopyFinals
    | effects.CopyNamed
    | effects.SaveCheckpoint
)


class Checkpoints(NamedTuple):
    saver: Saver
    resume: Resume
    folders: Folders


class StateEffects:
    def __init__(
        self,
        member: Member,
        client: Client,
        state: TrainingState,
        placement: Placement,
        auditor: Auditor,
        checkpoints: Checkpoints | None,
        warn: WarnOnce,
        *,
        before_save: Callable[[bool], None],
        exact: bool,
        may_hide_joins: bool,
    ) -> None:
        """Under plain `python`, a job may have no `checkpoints`. `before_save(is_final)` raises for a bad state."""
        self.holding = placement.holding
        self.progress = state.progress
        self.needs_all_to_all = exact or placement.is_sharded
        self._member = member
        self._client = client
        self._state = state
        self._placement = placement
        self._auditor = auditor
        self._checkpoints = checkpoints
        self._warn = warn
        self._before_save = before_save
        self._may_hide_joins = may_hide_joins
        self._left_out: transfer.LeftOut | None = None
        """What a hidden join has yet to copy."""

    def perform(self, effect: StateEffect, group: Callable[[], Group]) -> object:
        """Not every effect has a group."""
        match effect:
            case effects.Audit():
                self._audit(group(), effect)
            case effects.CheckCopies(joining):
                self._auditor.check_copies(group(), self._member.step, joining)
            case effects.Transfer():
                return self._transfer(group(), effect)
            case effects.CopyWeights():
                left_out = self._left_out
                self._left_out = None
                if left_out is not None:
                    left_out.copy()
            case effects.Reshard(directive, may_move):
                self._placement.reshard(group(), directive, may_move=may_move)
            case effects.FindCheckpoint():
                self._follow_rollback()
                return (
                    self._checkpoints.resume.find(self._member.directive.run) if self._checkpoints else effects.Found()
                )
            case effects.LoadCheckpoint():
                return self._resume().load()
            case effects.LoadShards(directive):
                source = self._member.worker if directive.source is None else directive.source
                checkpoint = self._placement.read_together(group(), source, self._state.terms.fixed)
                return checkpoint and self._resume().load(checkpoint)
            case effects.CopyFinals():
                if self._checkpoints:
                    loop = max(self._member.loop, len(self._client.welcome.final_steps) + 1)
                    self._checkpoints.folders.copy_finals(group(), loop)
            case effects.CopyNamed():
                if self._checkpoints and self._checkpoints.folders.are_separate:
                    self._checkpoints.folders.copy_named(group(), self._state.progress)
            case effects.SaveCheckpoint():
                self._before_save(effect.is_final)
                return self._checkpoints.saver.save(group(), effect) if self._checkpoints else None
            case _:
                assert_never(effect)
        return None

    def save_for_the_script(self, group: Group, names: Sequence[str]) -> list[Named]:
        """The work of a round. So a new lead does it again, if the last one is lost in it."""
        self._audit(group, effects.Audit(self._member.joining, are_ready=False))
        if self._member.writes_checkpoints:
            self._before_save(False)
        return self._checkpoints.saver.save_for_the_script(group, names) if self._checkpoints else []

    def note_group(self, group: Group, directive: Directive) -> None:
        """Every member calls this when a directive has formed a group, or kept one."""
        if self._checkpoints is None:
            return
        member = self._member
        saver, resume, folders = self._checkpoints
        folders.compare(group, directive)
        folders.choose_writers(directive)
        saver.note_members(group.members)
        if self._placement.is_sharded and directive.source is not None and directive.joiners and directive.spans_nodes:
            folders.require_shared(group, directive.source)
        if directive.source == member.worker and not (directive.restore or member.round or member.loop > 1):
            resume.reader.set_aside_named()

    def mark_untracked(self, reason: str) -> None:
        if self._checkpoints and self._member.holds_state:
            self._checkpoints.resume.mark_untracked(reason)

    def forget_transfer(self) -> None:
        self._left_out = None
        self._placement.forget_read()

    def _resume(self) -> Resume:
        if self._checkpoints is None:
            raise CheckpointError("told to resume, but this worker has no checkpoint folder")
        return self._checkpoints.resume

    def _audit(self, group: Group, effect: effects.Audit) -> None:
        self._auditor.standing.is_lead = self._member.directive.lead == self._member.worker
        self._auditor.compare(group, self._member.step, effect)
        self._client.share_sources()

    def _transfer(self, group: Group, effect: effects.Transfer) -> effects.Transferred:
        member = self._member
        effect = effect._replace(may_hide=effect.may_hide and self._may_hide_joins)
        received, self._left_out = transfer.copy_state(group, self._state, effect, self._warn)
        if received:
            self._placement.drop_shards()
            self._follow_rollback()
            joined_after = None if self._client.welcome.is_initial else received.step
            self._auditor.standing = Standing(member.worker, joined_after=joined_after)
        if self._checkpoints and self._checkpoints.folders.has_new:
            _, resume, folders = self._checkpoints
            member.later_checkpoint = resume.review_folder() if folders.is_new else member.later_checkpoint
            folders.copy_named(group, self._state.progress)
        return effects.Transferred(received, is_hidden=self._left_out is not None)

    def _follow_rollback(self) -> None:
        if self._checkpoints:
            self._checkpoints.resume.folder.mark_rolled_back(self._member.directive.rolled_back)
