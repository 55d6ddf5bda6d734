"""Runs this worker's `core.member.Member`, and performs the effects that it asks for."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, assert_never

from reknit.core import effects
from reknit.core.effects import GroupBroken, StateInfo
from reknit.core.events import PHASES, Event, Kind
from reknit.core.member import Dismissed, Effects, Member
from reknit.core.messages import Action, Directive, Place, Position
from reknit.core.voting import Standing
from reknit.training.checkpoints.writer import Checkpointer
from reknit.training.comm.group import Group
from reknit.training.process import device_check
from reknit.training.process.client import LocalClient, SupervisorClient
from reknit.training.process.signals import StopSignals
from reknit.training.process.stopwatch import Stopwatch
from reknit.training.rounds import finals, transfer
from reknit.training.rounds.audit import Auditor
from reknit.training.state.training_state import StateManager

if TYPE_CHECKING:
    from reknit.training.sharding.placement import Sharding
    from reknit.training.sharding.slices import ShardedModels

T = TypeVar("T")

_SIGNAL_POLL_S = 0.1
_PLAIN_AUDIT = effects.Audit()
_PHASE_OF: dict[type, str] = {
    effects.CloseGroup: "abort",
    effects.Wait: "agree",
    effects.Connect: "form",
    effects.Transfer: "transfer",
    effects.Reshard: "transfer",
    effects.Audit: "transfer",
}


class Rounds:
    """A round goes: `begin`, work with the group, `commit`. On `GroupBroken`, call `drop_group` and begin again."""

    def __init__(
        self, member: Member, client: SupervisorClient | LocalClient, state: StateManager, checkpointer: Checkpointer
    ) -> None:
        self.member, self.auditor = member, Auditor(state, member.worker)
        self.signals = StopSignals()
        self.timer, self.stopwatch = RecoveryTimer(), Stopwatch()
        self._client, self._state, self._checkpointer = client, state, checkpointer
        self.after_load: Callable[[StateInfo], None] = lambda info: None
        """Is called on the one worker that has loaded a checkpoint, before the others get the state."""
        self._group: Group | None = None
        self._folders: list[str] = []
        """The identity of each member's checkpoint folder, if the group has several nodes."""
        self._left_out: transfer.LeftOut | None = None
        self.working = 1
        """How many members share the latest round. A worker in a hidden join does not."""
        self.may_hide_joins = True
        self.member.rolled_back = self._checkpointer.folder.rolled_back() if self._checkpointer.folder else ()
        self.runs_alone_in: str | None = None
        self.sharding: Sharding | None = None
        """Set during a loop with sharded state."""
        client.on_new_generation = self._abort_outdated
        checkpointer.on_progress = self.publish_position

    @property
    def sharded_models(self) -> "ShardedModels | None":
        return self.sharding.models if self.sharding else None

    def between_steps(self) -> None:
        self._run(self.member.between_steps())

    def begin(self, place: Place, label: str | None = None) -> Group:
        self._run(self.member.begin_round(place, label))
        group = self._connected()
        group.label, self.working = self.member.label, group.size - len(self.member.joining)
        return group

    def run(self, place: Place, label: str | None, work: Callable[[Group], T]) -> T:
        """A whole round, as often as it takes. `work` must begin its collectives with an `exchange`."""
        while True:
            try:
                result = work(self.begin(place, label))
            except GroupBroken as error:
                self.drop_group(error)
                continue
            if self.commit():
                self.publish_position(place=Place.STEP)
                return result

    @contextmanager
    def without_calls(self, where: str) -> Iterator[None]:
        """For code of the script's that members do not run alike, and that therefore must not begin a round."""
        before, self.runs_alone_in = self.runs_alone_in, where
        try:
            yield
        finally:
            self.runs_alone_in = before

    def copy_weights(self) -> None:
        if self.member.joining:
            self._run(self.member.copy_weights())

    def commit(self) -> bool:
        return self._run(self.member.commit())

    def drop_group(self, error: GroupBroken) -> None:
        self._run(self.member.drop_group(error))

    def audit(self, group: Group, effect: effects.Audit = _PLAIN_AUDIT) -> None:
        self.auditor.standing.is_lead = self.member.directive.lead == self.member.worker
        self.auditor.compare(group, self.member.step, effect)
        self._client.share_sources()

    def begin_loop(self, loop: int) -> None:
        self.auditor, self.timer = Auditor(self._state, self.member.worker), RecoveryTimer()
        self.stopwatch.is_disturbed = True
        if isinstance(self._client, LocalClient):
            self.signals.received = None  # It has stopped the last loop, and the user has begun another.
        self._client.begin_loop(loop)
        self._run(self.member.begin_loop(loop))

    def fetch_finals(self) -> None:
        self._run(self.member.fetch_finals())

    def end_loop(self) -> None:
        self._run(self.member.end_loop())

    def publish_position(self, **changes: Any) -> None:
        self._publish(self.member.update_position(**changes).position)

    @contextmanager
    def slow_section(self, extra_s: float) -> Iterator[None]:
        before = self.member.position.allowance_s
        self.publish_position(allowance_s=before + extra_s)
        try:
            yield
        finally:
            self.publish_position(allowance_s=before)

    def close_group(self) -> None:
        group, self._group, self._left_out = self._group, None, None
        if group is not None:
            group.close()

    def _run(self, protocol: Effects[T]) -> T:
        result: Any = None
        while True:
            self.member.directive, self.member.is_leaving = self._inputs()
            self.member.shards = self.sharding.holding() if self.sharding else None
            try:
                effect = protocol.throw(result) if isinstance(result, GroupBroken) else protocol.send(result)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            except Dismissed:
                raise self._client.dismissal(self.member.directive, self.signals.received) from None
            try:
                result = self._perform(effect)
            except GroupBroken as error:
                result = error.with_traceback(None)  # Its frames may hold whole buckets.
            self.timer.after(effect)

    def _publish(self, position: Position) -> None:
        self.stopwatch.follow(position)
        self._client.publish_position(position)

    def _inputs(self) -> tuple[Directive, bool]:
        return self._client.directive, self.signals.received is not None

    def _perform(self, effect: effects.Effect) -> object:
        match effect:
            case effects.Publish(position):
                self._publish(position)
            case effects.Commit(pause):
                return self._connected().commit(pause)
            case effects.Send(report):
                self._client.send(report)
            case effects.Wait():
                with self._client.changed:
                    while self._inputs() == (self.member.directive, self.member.is_leaving):
                        self._client.changed.wait(_SIGNAL_POLL_S)  # A signal handler cannot notify.
            case effects.Connect(directive):
                self._connect(directive)
            case effects.CloseGroup(is_broken):
                self.timer.start()
                self.close_group()
                if is_broken:
                    self.stopwatch.is_disturbed = True
                    device_check.raise_pending_error(self._state.device)
            case effects.Audit():
                self.audit(self._connected(), effect)
            case effects.CheckCopies(joining):
                self.auditor.check_copies(self._connected(), self.member.step, joining)
            case effects.Transfer():
                return self._transfer(effect)
            case effects.CopyWeights():
                left_out, self._left_out = self._left_out, None
                if left_out is not None:
                    left_out.copy()
            case effects.Reshard(directive, may_move):
                if self.sharding:
                    self.sharding.reshard(self._connected(), directive, may_move=may_move)
            case effects.FindCheckpoint():
                self._follow_rollback()
                return self._checkpointer.find()
            case effects.LoadCheckpoint():
                self.after_load(info := self._checkpointer.load())
                return info
            case effects.CopyFinals():
                loop = max(self.member.loop, len(self._client.welcome.final_steps) + 1)
                finals.copy(self._connected(), self._checkpointer.folder, loop)
            case effects.SaveCheckpoint(info, version, background, is_final):
                if self.sharding:
                    group = self._connected()
                    return self.sharding.parts.save(group, info, version, background=background, is_final=is_final)
                return self._checkpointer.save(info, version, background=background, is_final=is_final)
            case effects.Recovered():
                self._client.share_sources()
                if (event := self.timer.finish(self.member.position.step)) and self.member.is_lead:
                    self._client.log_event(event)
            case _:
                assert_never(effect)
        return None

    def _transfer(self, effect: effects.Transfer) -> effects.Transferred:
        received, self._left_out = transfer.copy_state(
            self._connected(), self._state, effect._replace(may_hide=effect.may_hide and self.may_hide_joins)
        )
        if received:
            if holdings := self._state.holdings:
                holdings.drop(holdings.held)
            self._follow_rollback()
            self.member.later_checkpoint = self._checkpointer.find_later(received.step)
            joined_after = None if self._client.welcome.is_initial else received.step
            self.auditor.standing = Standing(self.member.worker, joined_after=joined_after)
        return effects.Transferred(received, is_hidden=self._left_out is not None)

    def _connect(self, directive: Directive) -> None:
        if directive.keeps_group and self._group is not None:
            self._group.generation = directive.generation
            self._choose_second_writer(directive)
            return
        self._group = group = Group(self._client, directive, self._state.device)
        group.on_device_collectives = lambda count: self.publish_position(collectives=count)
        group.on_progress = self.publish_position
        self._abort_outdated()
        group.connect()
        own = self._checkpointer.folder.identity if self._checkpointer.folder else ""
        self._folders = group.exchange("folders", own, str) if directive.spans_nodes else []
        self._choose_second_writer(directive)
        if directive.action is Action.TRAIN:
            group.connect_device(uses_all_to_all=self._state.exact or self.sharding is not None)

    def _choose_second_writer(self, directive: Directive) -> None:
        """So that the loss of the lead's machine does not take the newest checkpoint with it."""
        folders = dict(zip(directive.group, self._folders, strict=False))
        leads = next((folder for worker, folder in folders.items() if worker == directive.lead), None)
        second = next((worker for worker, folder in folders.items() if folder != leads), None)
        self.member.keeps_copy = second == self.member.worker

    def _follow_rollback(self) -> None:
        if folder := self._checkpointer.folder:
            folder.mark_rolled_back(self.member.directive.rolled_back)

    def _connected(self) -> Group:
        if self._group is None:
            raise RuntimeError("reknit has a bug: this worker has no group")
        return self._group

    def _abort_outdated(self) -> None:
        """The client's thread calls this too, which is what frees a member that waits for a dead peer."""
        if (group := self._group) is not None and self._client.directive.ends_group(group.generation):
            self.timer.start()
            group.abort()


class RecoveryTimer:
    """Times the phases from the first sign of a regroup to the next committed round, for the event log."""

    def __init__(self) -> None:
        self.ready_at = time.monotonic()
        """When the present group could begin to train."""
        self._phases = dict.fromkeys(PHASES[1:], 0.0)  # The supervisor adds the first, "detect".
        self._last: float | None = None
        self._is_first_group = True

    def start(self) -> None:
        if self._last is None:
            self._last = time.monotonic()

    def after(self, effect: effects.Effect) -> None:
        if isinstance(effect, effects.Send) and effect.report.at:
            self.start()
        if self._last is not None and (phase := _PHASE_OF.get(type(effect))):
            self._lap(phase)
            self.ready_at = time.monotonic()

    def finish(self, step: int) -> Event | None:
        """Describe the recovery, unless it was only this worker's start."""
        self._lap("redo")
        phases, is_start = self._phases, self._is_first_group
        self._phases, self._last, self._is_first_group = dict.fromkeys(phases, 0.0), None, False
        if is_start:
            return None
        seconds = sum(phases.values())
        message = f"step {step} was committed {seconds * 1000:.0f} ms after training paused"
        return Event(kind=Kind.RECOVERED, message=message, step=step, seconds=seconds, phases=phases)

    def _lap(self, phase: str) -> None:
        now = time.monotonic()
        self._phases[phase] += now - (self._last or now)
        self._last = now
