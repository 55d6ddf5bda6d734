"""Runs this worker's `core.member.Member`, and performs the effects that it asks for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from reknit.core import effects
from reknit.core.effects import GroupBroken
from reknit.core.member import Dismissed, Effects, Member
from reknit.core.messages import Action, Directive, Place
from reknit.training.comm.group import Group
from reknit.training.process import device_check
from reknit.training.process.client import Client
from reknit.training.process.signals import StopSignals
from reknit.training.process.status import Status
from reknit.training.rounds import outputs
from reknit.training.rounds.recovery_timer import RecoveryTimer
from reknit.training.rounds.state_effects import StateEffects

T = TypeVar("T")

_SIGNAL_POLL_S = 0.1


class Rounds:
    """A round goes: `begin`, work with the group, `commit`. On `GroupBroken`, call `drop_group` and begin again."""

    def __init__(
        self,
        member: Member,
        client: Client,
        status: Status,
        signals: StopSignals,
        timer: RecoveryTimer,
        state_effects: StateEffects,
        device: torch.device,
    ) -> None:
        self.working = 1
        """For how many members the latest round is made. A worker in a hidden join does not count."""
        self.runs_alone_in: str | None = None
        """Names the script's function that is running, if members do not run it alike."""
        self._member = member
        self._client = client
        self._status = status
        self._signals = signals
        self._timer = timer
        self._state_effects = state_effects
        self._device = device
        self._group: Group | None = None
        client.on_new_generation = self._abort_outdated

    def begin(self, place: Place, label: str | None = None) -> Group:
        self.follow(self._member.begin_round(place, label))
        group = self._connected()
        group.label = self._member.label
        self.working = self._member.planned_size - len(self._member.joining)
        return group

    def copy_weights(self) -> None:
        """In a hidden join, the weights travel during a pass."""
        if self._member.joining:
            self.follow(self._member.copy_weights())

    def commit(self) -> bool:
        """Returns whether the round stands."""
        return self.follow(self._member.commit())

    def drop_group(self, error: GroupBroken) -> None:
        self.follow(self._member.drop_group(error))

    def run(self, label: str, work: Callable[[Group], T], place: Place = Place.CALL) -> T:
        """A whole round, as often as it takes. `work` must begin its collectives with an `exchange`."""
        while True:
            try:
                result = work(self.begin(place, label))
            except GroupBroken as error:
                self.drop_group(error)
                continue
            if self.commit():
                self._status.update(place=Place.STEP)
                return result

    def map(
        self, call: str, compute: Callable[[Group], bytes], place: Place = Place.CALL, detail: str = ""
    ) -> list[bytes]:
        """A round in which each member computes some bytes, and all get everybody's, in rank order.

        `call` names what the script has called. `detail` goes into the label, so all members must have the same.
        """

        def work(group: Group) -> list[bytes]:
            with self.without_calls(f"the fn of {call}"):
                own = compute(group)
            return outputs.all_gather(group, own, call)

        return self.run(f"called {call}{detail}", work, place)

    @contextmanager
    def without_calls(self, where: str) -> Iterator[None]:
        """For code of the script's that members do not run alike, and that therefore must not begin a round."""
        before = self.runs_alone_in
        self.runs_alone_in = where
        try:
            yield
        finally:
            self.runs_alone_in = before

    def follow(self, protocol: Effects[T]) -> T:
        """Run one of the member's methods to its end, by performing the effects that it yields."""
        member = self._member
        result: Any = None
        while True:
            member.directive, member.is_leaving = self._inputs()
            member.shards = self._state_effects.holding()
            member.run = self._state_effects.progress.run
            if member.directive.untracked:
                self._state_effects.mark_untracked(member.directive.untracked)
            try:
                effect = protocol.throw(result) if isinstance(result, GroupBroken) else protocol.send(result)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            except Dismissed:
                raise self._client.dismissal(member.directive, self._signals.received) from None
            try:
                result = self._perform(effect)
            except GroupBroken as error:
                result = error.with_traceback(None)  # Its frames may hold whole buckets.
            self._timer.after(effect)

    def hand_over_group(self) -> Group | None:
        """After the loop's end. The caller must close it."""
        group = self._group
        self._group = None
        return group

    def close(self) -> None:
        self._close_group()
        self._client.on_new_generation = lambda: None

    def _perform(self, effect: effects.Effect) -> object:
        match effect:
            case effects.Publish(position):
                self._status.publish(position)
            case effects.Commit(pause):
                return self._connected().commit(pause)
            case effects.Send(report):
                self._client.send(report)
            case effects.Wait():
                with self._client.changed:
                    while self._inputs() == (self._member.directive, self._member.is_leaving):
                        self._client.changed.wait(_SIGNAL_POLL_S)  # A signal handler cannot notify.
            case effects.Connect(directive):
                self._connect(directive)
            case effects.CloseGroup(is_broken):
                self._timer.start()
                self._close_group()
                if is_broken:
                    self._status.stopwatch.is_disturbed = True
                    device_check.raise_pending_error(self._device)
            case effects.Recovered():
                self._client.share_sources()
                if (event := self._timer.finish(self._member.position.step)) and self._member.is_lead:
                    self._client.log_event(event)
            case _:
                return self._state_effects.perform(effect, self._connected)
        return None

    def _inputs(self) -> tuple[Directive, bool]:
        return self._client.directive, self._signals.received is not None

    def _connect(self, directive: Directive) -> None:
        if directive.keeps_group and self._group is not None:
            self._group.generation = directive.generation
        else:
            self._group = group = Group(self._client, directive, self._device, self._status)
            self._abort_outdated()
            group.connect()
            if directive.action is Action.TRAIN:
                group.connect_device(uses_all_to_all=self._state_effects.needs_all_to_all)
        self._state_effects.note_group(self._group, directive)

    def _connected(self) -> Group:
        if self._group is None:
            raise RuntimeError("reknit has a bug: this worker has no group")
        return self._group

    def _close_group(self) -> None:
        self._state_effects.forget_transfer()
        group = self._group
        self._group = None
        if group is not None:
            group.close()

    def _abort_outdated(self) -> None:
        """The client's thread calls this too, which is what frees a member that waits for a dead peer."""
        if (group := self._group) is not None and self._client.directive.ends_group(group.generation):
            self._timer.start()
            group.abort()
