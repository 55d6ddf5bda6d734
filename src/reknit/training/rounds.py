"""Carries out the round protocol for one worker. What it may do is `core.member`'s to say."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from msgspec.structs import replace

from reknit.core.events import Event, Kind
from reknit.core.member import Member, Move
from reknit.core.messages import Action, Directive, Place, Position
from reknit.training import device_check
from reknit.training.client import LocalClient, SupervisorClient
from reknit.training.comm.group import Group, GroupBroken
from reknit.training.signals import StopSignals
from reknit.training.state import transfer
from reknit.training.state.manager import Maintenance, StateManager

_SIGNAL_POLL_S = 0.1


class Rounds:
    """A round goes: `begin`, work with the group, `commit`. On `GroupBroken`, call `drop` and begin again."""

    def __init__(
        self,
        client: SupervisorClient | LocalClient,
        manager: StateManager,
        device: torch.device,
        rank: int,
        world_size: int,
        is_lead: bool,
    ) -> None:
        self.rank, self.world_size, self.is_lead = rank, world_size, is_lead
        self.signals = StopSignals()
        self.working_since = time.monotonic()
        """When the present group was ready."""
        self._client, self._manager, self._device = client, manager, device
        self._member = Member(client.worker)
        self._group: Group | None = None
        self._version = 0
        self._position = Position()
        self._recovery = _Stopwatch()
        client.on_new_generation = self._abort_outdated

    def publish_position(self, **changes: Any) -> None:
        """Tell the supervisor where this worker is, and that it has moved."""
        self._position = replace(self._position, round=self._member.round, moves=self._position.moves + 1, **changes)
        self._client.publish_position(self._position)

    @contextmanager
    def allowing(self, extra_s: float) -> Iterator[None]:
        before = self._position.allowance_s
        self.publish_position(allowance_s=before + extra_s)
        try:
            yield
        finally:
            self.publish_position(allowance_s=before)

    def between_steps(self) -> None:
        """Let members come and go if the coordinator wants that, then audit and checkpoint if the lead does."""
        manager = self._manager
        while self._proceed(Place.BOUNDARY) is not Move.ADVANCE and manager.due and self._group:
            if manager.is_catching_up:
                return  # The others are past this point.
            try:
                self._audit(self._group)
            except GroupBroken as error:
                self.drop(error)
                continue
            if manager.due is Maintenance.CHECKPOINT and self.is_lead:
                manager.save(self._member.round, self._version, mid_step=False, background=True)
            manager.due = Maintenance.NOTHING
            return

    def begin(self, place: Place) -> Group:
        self._proceed(place)
        if self._group is None:
            raise RuntimeError(f"reknit has a bug: there is no group at {place}")
        self.publish_position(place=place)
        return self._group

    def commit(self, group: Group) -> bool:
        """Call this holding the whole sum. Return whether the round stands; if not, it must be done again."""
        member, pause = self._member, False
        member.enter_commit()
        try:
            pause = group.commit(self._client.directive.pause or self.signals.received is not None)
        except GroupBroken as error:
            self.drop(error)
            if self._await_directive(self._position.place) is not Move.FINISH:
                return False
        member.complete_round(pause=pause)
        self.publish_position(waiting=False)
        if self._recovery.awaits_commit and member.grouped:
            self._report(None)
            if (event := self._recovery.finish(self._position.step)) and self.is_lead:
                self._client.log_event(event)
        return True

    def drop(self, error: GroupBroken) -> None:
        """Give up a group that has broken. If this worker's GPU was the cause, raise its error."""
        reason = None
        if (group := self._group) is not None:
            reason = str(error) if self._client.directive.generation == group.generation else group.failure
        self._member.lose_group(reason)
        self._recovery.start()
        self.close_group()
        device_check.raise_pending_error(self._device)

    def finish(self) -> None:
        """Return once the final checkpoint is published and the coordinator lets the script go on."""
        while self._await_directive(Place.END) is not Move.RELEASE:
            pass

    def close_group(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.close()

    def _proceed(self, place: Place) -> Move:
        if self._group is not None and self._group.aborted:
            self.drop(GroupBroken("aborted"))
        return self._await_directive(place) if self._member.must_report(place) else Move.TRAIN

    def _await_directive(self, place: Place) -> Move:
        """Report, and obey until an order lets the script go on."""
        self._recovery.start()
        answer: dict[str, Any] = {}
        while True:
            move, directive = self._report_and_wait(self._reported_place(place), answer)
            if not directive.keeps_group:
                self.close_group()
            answer = {}
            if move is Move.DISMISS:
                raise self._client.dismissal(directive, self.signals.received)
            if move is Move.FIND_CHECKPOINT:
                answer["checkpoint"], answer["problem"] = self._manager.seek()
            elif move is Move.SAVE and self._form(directive, place):
                answer["problem"] = self._save(directive, place)
            elif (move is Move.TRAIN and self._form(directive, place)) or move in (Move.FINISH, Move.ADVANCE):
                return move
            elif move is Move.RELEASE:
                self.is_lead = directive.lead == self._client.worker
                return move

    def _reported_place(self, place: Place) -> Place:
        if not self._member.holds_state:
            return Place.OUTSIDE
        return Place.STEP if place is Place.BOUNDARY and self._manager.is_catching_up else place

    def _report_and_wait(self, place: Place, answer: dict[str, Any]) -> tuple[Move, Directive]:
        self.publish_position(place=place, waiting=True, forming=True)
        self._recovery.lap("abort", once=True)
        move = Move.WAIT
        while move is Move.WAIT:
            signalled = self.signals.received
            self._report(place, **answer)
            with self._client.changed:
                while (move := self._member.obey(directive := self._client.directive, place)) is Move.WAIT:
                    if self.signals.received != signalled:
                        break
                    self._client.changed.wait(_SIGNAL_POLL_S)
        self._recovery.lap("agree")
        self.publish_position(waiting=False, forming=move not in (Move.FINISH, Move.ADVANCE, Move.RELEASE))
        return move, directive

    def _report(self, place: Place | None, **answer: Any) -> None:
        report = self._member.report(place, self._manager.progress.step)
        self._client.send(replace(report, leaving=self.signals.received is not None, **answer))

    def _form(self, directive: Directive, place: Place) -> bool:
        """Connect, pass the state on, and check it. Return whether the group is ready."""
        member, manager = self._member, self._manager
        if directive.source == member.worker and not member.holds_state:
            member.loaded(manager.resume() if directive.restore else 0)
            self._report(None)
        try:
            self.publish_position(waiting=True)
            group = self._connect(directive)
            self._recovery.lap("form")
            if directive.joiners and directive.source is not None:
                self._transfer(group, directive.source, directive.joiners, place)
            if directive.joiners or directive.source is None:
                self._audit(group)
            self._recovery.lap("transfer")
        except GroupBroken as error:
            self.drop(error)
            return False
        self.rank, self.world_size, self.is_lead = group.rank, group.size, directive.lead == member.worker
        self._version, self.working_since = directive.version, time.monotonic()
        self._recovery.awaits_commit = True
        member.formed()
        step = manager.progress.step + (self._reported_place(place) is Place.STEP)
        self.publish_position(
            place=self._reported_place(place), step=max(step, self._position.step), waiting=False, forming=False
        )
        if directive.source is not None:
            self._report(None)
        return True

    def _connect(self, directive: Directive) -> Group:
        if directive.keeps_group and self._group is not None:
            self._group.generation = directive.generation
            return self._group
        self._group = group = Group(self._client, directive, self._device)
        group.on_device_collectives = lambda count: self.publish_position(collectives=count)
        self._abort_outdated()
        group.connect()
        if directive.action is Action.TRAIN:
            group.connect_device(uses_all_to_all=self._manager.exact)
        return group

    def _transfer(self, group: Group, source: int, joiners: tuple[int, ...], place: Place) -> None:
        member, receivers = self._member, [group.members.index(joiner) for joiner in joiners]
        if member.worker == source:
            self._manager.tracked.require_loadable()
            self._manager.send(group, receivers, member.round, mid_step=self._reported_place(place) is Place.STEP)
        elif member.worker in joiners:
            member.loaded(self._manager.receive(group, group.members.index(source), receivers))
        else:
            transfer.stand_by(group, group.members.index(source), receivers)

    def _audit(self, group: Group) -> None:
        self.publish_position(waiting=True)
        self._manager.auditor.compare(group, self._manager.progress.step)
        self.publish_position(waiting=False)

    def _save(self, directive: Directive, place: Place) -> str | None:
        if not self.is_lead:
            return None
        mid_step = self._reported_place(place) is Place.STEP
        return self._manager.save(self._member.round, directive.version, mid_step=mid_step, background=False)

    def _abort_outdated(self) -> None:
        """Called from the link's thread as well, which is what frees a member that waits for a dead peer."""
        group, directive = self._group, self._client.directive
        if group is not None and group.generation != directive.generation and not directive.keeps_group:
            self._recovery.start()
            group.abort()


class _Stopwatch:
    """Times the phases from the first sign of trouble to the next committed round."""

    def __init__(self) -> None:
        self.awaits_commit = False
        self._phases: dict[str, float] = {}
        self._last: float | None = None
        self._is_first_group = True

    def start(self) -> None:
        if self._last is None:
            self._last = time.monotonic()

    def lap(self, phase: str, *, once: bool = False) -> None:
        if self._last is not None and not (once and phase in self._phases):
            now = time.monotonic()
            self._phases[phase], self._last = self._phases.get(phase, 0.0) + now - self._last, now

    def finish(self, step: int) -> Event | None:
        """Describe the recovery, unless it was only this worker's start."""
        self.lap("redo")
        phases, is_start = self._phases, self._is_first_group
        self._phases, self._last, self._is_first_group, self.awaits_commit = {}, None, False, False
        seconds = sum(phases.values())
        message = f"step {step} was committed {seconds * 1000:.0f} ms after training paused"
        return (
            None if is_start else Event(kind=Kind.RECOVERED, message=message, step=step, seconds=seconds, phases=phases)
        )
