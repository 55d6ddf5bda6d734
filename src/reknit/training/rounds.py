"""Carries out the round protocol for one worker. What it may do is `core.member`'s to say."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from msgspec.structs import replace

from reknit.core.events import Event, Kind
from reknit.core.member import Member, Move
from reknit.core.messages import Action, Order, Place, Position
from reknit.training import device_check
from reknit.training.client import Link, SoloLink
from reknit.training.comm.group import Group, GroupBroken
from reknit.training.signals import StopSignals
from reknit.training.state import transfer
from reknit.training.state.manager import Due, Keeper

_SIGNAL_POLL_S = 0.1


class Rounds:
    """A round goes: `begin`, work with the group, `commit`. On `GroupBroken`, call `drop` and begin again."""

    def __init__(
        self, link: Link | SoloLink, keeper: Keeper, device: torch.device, rank: int, world_size: int, is_lead: bool
    ) -> None:
        self.rank, self.world_size, self.is_lead = rank, world_size, is_lead
        self.signals = StopSignals()
        self.working_since = time.monotonic()
        """When the present group was ready."""
        self._link, self._keeper, self._device = link, keeper, device
        self._member = Member(link.worker)
        self._group: Group | None = None
        self._version = 0
        self._position = Position()
        self._recovery = _Stopwatch()
        link.on_new_turn = self._abort_outdated

    def show(self, **changes: Any) -> None:
        """Tell the supervisor where this worker is, and that it has moved."""
        self._position = replace(self._position, round=self._member.round, moves=self._position.moves + 1, **changes)
        self._link.show(self._position)

    @contextmanager
    def allowing(self, extra_s: float) -> Iterator[None]:
        before = self._position.allowance_s
        self.show(allowance_s=before + extra_s)
        try:
            yield
        finally:
            self.show(allowance_s=before)

    def between_steps(self) -> None:
        """Let members come and go if the coordinator wants that, then audit and checkpoint if the lead does."""
        keeper = self._keeper
        while self._proceed(Place.BOUNDARY) is not Move.ADVANCE and keeper.due and self._group:
            if keeper.is_catching_up:
                return  # The others are past this point.
            try:
                self._audit(self._group)
            except GroupBroken as error:
                self.drop(error)
                continue
            if keeper.due is Due.CHECKPOINT and self.is_lead:
                keeper.save(self._member.round, self._version, mid_step=False, background=True)
            keeper.due = Due.NOTHING
            return

    def begin(self, place: Place) -> Group:
        self._proceed(place)
        if self._group is None:
            raise RuntimeError(f"reknit has a bug: there is no group at {place}")
        self.show(place=place)
        return self._group

    def commit(self, group: Group) -> bool:
        """Call this holding the whole sum. Return whether the round stands; if not, it must be done again."""
        member, pause = self._member, False
        member.enter_commit()
        try:
            pause = group.commit(self._link.order.pause or self.signals.received is not None)
        except GroupBroken as error:
            self.drop(error)
            if self._await_order(self._position.place) is not Move.FINISH:
                return False
        member.complete_round(pause=pause)
        self.show(waiting=False)
        if self._recovery.awaits_commit and member.grouped:
            self._report(None)
            if (event := self._recovery.finish(self._position.step)) and self.is_lead:
                self._link.note(event)
        return True

    def drop(self, error: GroupBroken) -> None:
        """Give up a group that has broken. If this worker's GPU was the cause, raise its error."""
        reason = None
        if (group := self._group) is not None:
            reason = str(error) if self._link.order.turn == group.turn else group.failure
        self._member.lose_group(reason)
        self._recovery.start()
        self.close_group()
        device_check.raise_pending_error(self._device)

    def finish(self) -> None:
        """Return once the final checkpoint is published and the coordinator lets the script go on."""
        while self._await_order(Place.END) is not Move.RELEASE:
            pass

    def close_group(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.close()

    def _proceed(self, place: Place) -> Move:
        if self._group is not None and self._group.aborted:
            self.drop(GroupBroken("aborted"))
        return self._await_order(place) if self._member.must_report(place) else Move.TRAIN

    def _await_order(self, place: Place) -> Move:
        """Report, and obey until an order lets the script go on."""
        self._recovery.start()
        answer: dict[str, Any] = {}
        while True:
            move, order = self._report_and_wait(self._whereabouts(place), answer)
            if not order.keeps_group:
                self.close_group()
            answer = {}
            if move is Move.DISMISS:
                raise self._link.dismissal(order, self.signals.received)
            if move is Move.SEEK:
                answer["checkpoint"], answer["problem"] = self._keeper.seek()
            elif move is Move.SAVE and self._form(order, place):
                answer["problem"] = self._save(order, place)
            elif (move is Move.TRAIN and self._form(order, place)) or move in (Move.FINISH, Move.ADVANCE):
                return move
            elif move is Move.RELEASE:
                self.is_lead = order.lead == self._link.worker
                return move

    def _whereabouts(self, place: Place) -> Place:
        if not self._member.holds_state:
            return Place.OUTSIDE
        return Place.STEP if place is Place.BOUNDARY and self._keeper.is_catching_up else place

    def _report_and_wait(self, place: Place, answer: dict[str, Any]) -> tuple[Move, Order]:
        self.show(place=place, waiting=True, forming=True)
        self._recovery.lap("abort", once=True)
        move = Move.WAIT
        while move is Move.WAIT:
            signalled = self.signals.received
            self._report(place, **answer)
            with self._link.changed:
                while (move := self._member.obey(order := self._link.order, place)) is Move.WAIT:
                    if self.signals.received != signalled:
                        break
                    self._link.changed.wait(_SIGNAL_POLL_S)
        self._recovery.lap("agree")
        self.show(waiting=False, forming=move not in (Move.FINISH, Move.ADVANCE, Move.RELEASE))
        return move, order

    def _report(self, place: Place | None, **answer: Any) -> None:
        report = self._member.report(place, self._keeper.progress.step)
        self._link.send(replace(report, leaving=self.signals.received is not None, **answer))

    def _form(self, order: Order, place: Place) -> bool:
        """Connect, pass the state on, and check it. Return whether the group is ready."""
        member, keeper = self._member, self._keeper
        if order.source == member.worker and not member.holds_state:
            member.loaded(keeper.resume() if order.restore else 0)
            self._report(None)
        try:
            self.show(waiting=True)
            group = self._connect(order)
            self._recovery.lap("form")
            if order.joiners and order.source is not None:
                self._transfer(group, order.source, order.joiners, place)
            if order.joiners or order.source is None:
                self._audit(group)
            self._recovery.lap("transfer")
        except GroupBroken as error:
            self.drop(error)
            return False
        self.rank, self.world_size, self.is_lead = group.rank, group.size, order.lead == member.worker
        self._version, self.working_since = order.version, time.monotonic()
        self._recovery.awaits_commit = True
        member.formed()
        step = keeper.progress.step + (self._whereabouts(place) is Place.STEP)
        self.show(place=self._whereabouts(place), step=max(step, self._position.step), waiting=False, forming=False)
        if order.source is not None:
            self._report(None)
        return True

    def _connect(self, order: Order) -> Group:
        if order.keeps_group and self._group is not None:
            self._group.turn = order.turn
            return self._group
        self._group = group = Group(self._link, order, self._device)
        group.on_device_collectives = lambda count: self.show(collectives=count)
        self._abort_outdated()
        group.connect()
        if order.action is Action.TRAIN:
            group.connect_device(uses_all_to_all=self._keeper.exact)
        return group

    def _transfer(self, group: Group, source: int, joiners: tuple[int, ...], place: Place) -> None:
        member, receivers = self._member, [group.members.index(joiner) for joiner in joiners]
        if member.worker == source:
            self._keeper.tracked.require_loadable()
            self._keeper.send(group, receivers, member.round, mid_step=self._whereabouts(place) is Place.STEP)
        elif member.worker in joiners:
            member.loaded(self._keeper.receive(group, group.members.index(source), receivers))
        else:
            transfer.stand_by(group, group.members.index(source), receivers)

    def _audit(self, group: Group) -> None:
        self.show(waiting=True)
        self._keeper.auditor.compare(group, self._keeper.progress.step)
        self.show(waiting=False)

    def _save(self, order: Order, place: Place) -> str | None:
        if not self.is_lead:
            return None
        mid_step = self._whereabouts(place) is Place.STEP
        return self._keeper.save(self._member.round, order.version, mid_step=mid_step, background=False)

    def _abort_outdated(self) -> None:
        """Called from the link's thread as well, which is what frees a member that waits for a dead peer."""
        group, order = self._group, self._link.order
        if group is not None and group.turn != order.turn and not order.keeps_group:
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
