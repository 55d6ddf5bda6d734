"""Performs those effects of `core.member.Member` that are about the state: audits, joins, loads and saves."""

from collections.abc import Callable, Sequence
from typing import assert_never

from reknit.core import effects
from reknit.core.effects import StateInfo
from reknit.core.member import Member
from reknit.core.messages import Directive
from reknit.core.voting import Standing
from reknit.errors import CheckpointError
from reknit.training.checkpoints.writer import SaveRequest
from reknit.training.comm.group import Group
from reknit.training.process.client import Client
from reknit.training.rounds import finals, transfer
from reknit.training.rounds.audit import Auditor
from reknit.training.rounds.placement import Placement
from reknit.training.rounds.resume import Resume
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
    | effects.CopyFinals
    | effects.SaveCheckpoint
)


class StateEffects:
    def __init__(
        self,
        member: Member,
        client: Client,
        state: TrainingState,
        placement: Placement,
        auditor: Auditor,
        resume: Resume | None,
        warn: WarnOnce,
        *,
        before_save: Callable[[SaveRequest], None],
        exact: bool,
        may_hide_joins: bool,
    ) -> None:
        """A job without checkpoints has no `resume`."""
        self.holding = placement.holding
        self.needs_all_to_all = exact or placement.is_sharded
        self._member = member
        self._client = client
        self._state = state
        self._placement = placement
        self._auditor = auditor
        self._resume = resume
        self._folder = resume.folder if resume else None
        self._warn = warn
        self._before_save = before_save
        self._may_hide_joins = may_hide_joins
        self._left_out: transfer.LeftOut | None = None
        """What a hidden join has yet to copy."""
        self._folders: list[str] = []
        """The identity of each member's checkpoint folder, if the group has several nodes."""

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
                return self._resume.find() if self._resume else (None, None)
            case effects.LoadCheckpoint():
                if self._resume is None:
                    raise CheckpointError("told to resume, but this worker has no checkpoint folder")
                return self._resume.load()
            case effects.CopyFinals():
                finals.copy(group(), self._folder, max(self._member.loop, len(self._client.welcome.final_steps) + 1))
            case effects.SaveCheckpoint(info, version, background, is_final):
                return self._save(group(), SaveRequest(self._state, info, version, (), background, is_final))
            case _:
                assert_never(effect)
        return None

    def save_for_the_script(self, group: Group, names: Sequence[str | None]) -> None:
        """The work of a round. So a new lead does it again, if the last one is lost in it."""
        member = self._member
        self._audit(group, effects.Audit(member.joining, are_ready=False))
        if member.is_lead or (member.keeps_copy and member.holds_state) or self._placement.is_sharded:
            self._save(group, SaveRequest(self._state, StateInfo(member.round + 1, member.step), member.version, names))
        group.exchange("saved", 0, int)

    def compare_folders(self, group: Group, directive: Directive) -> None:
        own = self._folder.identity if self._folder else ""
        self._folders = group.exchange("folders", own, str) if directive.spans_nodes else []

    def choose_second_writer(self, directive: Directive) -> None:
        """A member on another disk saves too, so that the newest checkpoint outlasts the lead's machine."""
        folders = dict(zip(directive.group, self._folders, strict=False))
        leads = next((folder for worker, folder in folders.items() if worker == directive.lead), None)
        second = next((worker for worker, folder in folders.items() if folder != leads), None)
        self._member.keeps_copy = second == self._member.worker

    def forget_transfer(self) -> None:
        self._left_out = None

    def _audit(self, group: Group, effect: effects.Audit) -> None:
        self._auditor.standing.is_lead = self._member.directive.lead == self._member.worker
        self._auditor.compare(group, self._member.step, effect)
        self._client.share_sources()

    def _save(self, group: Group, request: SaveRequest) -> str | None:
        self._before_save(request)
        return self._placement.save(group, request)

    def _transfer(self, group: Group, effect: effects.Transfer) -> effects.Transferred:
        effect = effect._replace(may_hide=effect.may_hide and self._may_hide_joins)
        received, self._left_out = transfer.copy_state(group, self._state, effect, self._warn)
        if received:
            self._placement.drop_shards()
            self._follow_rollback()
            self._member.later_checkpoint = self._resume.find_later(received.step) if self._resume else None
            joined_after = None if self._client.welcome.is_initial else received.step
            self._auditor.standing = Standing(self._member.worker, joined_after=joined_after)
        return effects.Transferred(received, is_hidden=self._left_out is not None)

    def _follow_rollback(self) -> None:
        if self._folder:
            self._folder.mark_rolled_back(self._member.directive.rolled_back)
