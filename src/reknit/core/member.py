"""The worker's side of the protocol, and the commit rule. `coordinator.regroup` is the other side.

A *round* is one piece of work that the members share, such as a pass over a step, or an evaluation. It has three parts:

1. `begin_round`: make sure that there is a group. Usually there is, and nobody is asked.
2. The work: each member computes its share, and collectives give every member the sum.
3. `commit`: a member that holds the whole sum enters a barrier. It applies the sum only after it has left that.

A worker can die at any moment, and a collective can then succeed on some members and fail on others. They must still
all apply the round, or all discard it. So after a failure each survivor reports how many rounds it has completed, and

    **a round stands if, and only if, some survivor has left its commit.**

Nobody can leave the barrier until everybody has entered it. So if one survivor has left, every other survivor holds
the sum, and can complete the round with no help. If no survivor has left, none has applied the round, and they all
do it again in a new group. It does not matter what the dead worker did, because its state died with it.

The coordinator answers reports with *directives*, each with a higher `generation` than the last. If some survivors are
one round ahead, its directive has their count as `committed_rounds`, which tells the others to complete that round.

A *hidden join* lets the weights travel while the others compute. The joiner gets only the small state between two
steps, and has an empty share in every round of the next. Until an audit after that step has found its copy equal, the
joiner holds no state, and so has no part in the commit rule. If the group ends before the audit, the joiner is
replaced, because its script cannot go back.

`Member` does no I/O. Its methods are generators that yield `effects`, which the caller performs. The caller sends
each result back, or throws `GroupBroken` in, and keeps the attributes that are inputs up to date.
`core.phases` lists the phases that a member goes through, and the legal moves between them.
"""

import zlib
from collections.abc import Generator, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from reknit.core import effects
from reknit.core.debt import Debt
from reknit.core.effects import Found, GroupBroken, Maintenance, StateInfo
from reknit.core.messages import Action, Directive, Holding, Place, Position, Report, Verdict
from reknit.core.phases import Commits, Group, Join, Phases, ProtocolError, Round, State, Trigger, advance

T = TypeVar("T")
Effects = Generator[effects.Effect, Any, T]


def rounds_that_stand(survivors: Iterable[Report]) -> int:
    """The commit rule, as the coordinator applies it once every survivor that holds the state has reported."""
    return max(report.round for report in survivors)


class Dismissed(Exception):
    """The coordinator has told this worker to leave the loop."""


class Member:
    def __init__(self, worker: int, rank: int = 0, world_size: int = 1, is_lead: bool = False) -> None:
        self.worker = worker
        self.rank = rank
        self.world_size = world_size
        self.planned_size = world_size
        """The size of the world for which a step is made. It is the true size, unless too few are left to train on."""
        self.is_lead = is_lead

        self.directive = Directive(generation=0, action=Action.REPORT)
        """Input: the newest directive that has arrived."""
        self.is_leaving = False
        """Input: the worker has had a stop signal."""
        self.shards: Holding | None = None
        """Input: the shards that the worker holds, in a sharded job."""
        self.keeps_copy = False
        """Input: this worker writes a copy of each checkpoint, since its folder is not the lead's."""
        self.run = ""
        """Input: the id of the run whose state the worker has."""
        self.last_loop = 0
        """Input: the last loop of which the worker has found a checkpoint."""
        self.later_checkpoint: int | None = None
        """Input: the step of a checkpoint in this worker's folder that was ahead of the job when the worker joined."""
        self.rolled_back: tuple[str, ...] = ()
        """Input: the checkpoints that a rollback has set aside in this worker's folder."""

        self.phases = Phases()
        self.position = Position()
        self.label = ""
        """The label of the round that has begun and is not complete."""
        self.loop = 1
        self.round = 0
        self.step = 0
        """The rounds and steps that the loop has completed, including those before this worker joined."""
        self.due = Maintenance.NOTHING
        self.debt = Debt()
        self.joining: tuple[int, ...] = ()
        """The group's workers that are in a hidden join."""
        self.lead = worker
        """The lead of the last group that was formed."""
        self.version = 0
        """The membership version of the last group that was formed."""
        self.generation = 0
        """The generation of the last directive that was acted on."""
        self._failure: str | None = None
        """Why the last group broke, unless the coordinator ended it."""
        self._verdict: Verdict | None = None

    @property
    def holds_state(self) -> bool:
        return self.phases.state in (State.MID_STEP, State.CURRENT)

    @property
    def mid_step(self) -> bool:
        return self.phases.state is State.MID_STEP

    def between_steps(self) -> Effects[None]:
        """Let members come and go if the coordinator wants that. Then do the maintenance that is due."""
        self._forget_round()
        if self.phases.group is Group.PAUSING:  # Otherwise the audit that is due completes the join.
            yield from self._complete_join()
        while True:
            if self._verdict and self._verdict.is_bad_copy:
                self._end_join()  # Between two steps, a joiner can simply be sent the state again.
            yield from self._ensure_group(Place.BOUNDARY)
            if not (self.due and self._has_group) or self.mid_step:
                return  # Without a group, or with mid-step state, the others have already begun the next round.
            try:
                yield from self._audit()
                if self.due is Maintenance.COPIES:
                    yield effects.CopyNamed()
                if self.due >= Maintenance.CHECKPOINT and self.writes_checkpoints:
                    yield effects.SaveCheckpoint(self._info(Place.BOUNDARY), background=True)
            except GroupBroken as error:
                yield from self.drop_group(error)
                continue
            self.due = Maintenance.NOTHING
            return

    def begin_round(self, place: Place, label: str | None = None) -> Effects[None]:
        """Members that begin rounds with different labels get an error. By default the place is the label."""
        self.label = label or place.value
        self._fire(Trigger.ROUND_BEGUN)
        if self.mid_step and place is Place.STEP:
            self._fire(Trigger.CAUGHT_UP)
        yield from self._ensure_group(place)
        if not self._has_group:
            raise ProtocolError(f"worker {self.worker} has no group for its round")
        yield self.update_position(place=place, label=zlib.crc32(self.label.encode()))

    def copy_weights(self) -> Effects[None]:
        """Call this in a pass, before the work."""
        if self.phases.join is Join.WEIGHTS_DUE:
            self._fire(Trigger.WEIGHTS_SENT)
            yield self.update_position(waiting=True)
            yield effects.CopyWeights()
            yield self.update_position(waiting=False)

    def commit(self) -> Effects[bool]:
        """Call this while holding the whole sum. Returns whether the round stands. If not, begin it again."""
        self._fire(Trigger.COMMIT_ENTERED)
        try:
            if (yield effects.Commit(pause=self.directive.pause or self.is_leaving)):
                self._fire(Trigger.PAUSE_AGREED)
        except GroupBroken as error:
            yield from self.drop_group(error)
            directive = yield from self._follow_directives(self.position.place)
            if not self._is_behind(directive):
                return False  # No survivor has left this commit. If one has, the round stands and is completed below.
        was_group_new = self.phases.commits is not Commits.IN_THIS_GROUP
        if not self.holds_state:
            self._fire(Trigger.ROUND_COMPLETED_AS_JOINER)
        else:
            self._fire(Trigger.ROUND_COMPLETED if self._has_group else Trigger.ROUND_COMPLETED_ALONE)
        self.round += 1
        self._forget_round()
        yield self.update_position(waiting=False)
        if was_group_new and self.phases.commits is Commits.IN_THIS_GROUP:
            yield self._report(None)
            yield effects.Recovered()
        return True

    def complete_step(self, due: Maintenance) -> None:
        self.step += 1
        self.due = max(due, Maintenance.AUDIT) if self.joining else due

    def drop_group(self, error: GroupBroken) -> Effects[None]:
        """Call this when a round's work raises `GroupBroken`, and then begin the round again."""
        self._fire(Trigger.GROUP_LEFT)
        self._failure = error.failure
        self._verdict = error.verdict or self._verdict
        yield effects.CloseGroup(is_broken=True)

    def end_loop(self) -> Effects[None]:
        """Returns once the final checkpoint is written and the coordinator lets the script leave the loop."""
        self._forget_round()
        yield from self._complete_join()
        while (yield from self._follow_directives(Place.END)).action is not Action.RELEASE:
            pass

    def begin_loop(self, loop: int) -> Effects[None]:
        """A further loop begins as a job does: no worker holds its state until one is chosen as the source."""
        self._fire(Trigger.NEXT_LOOP)
        self.loop = loop
        self.generation = 0
        self._set_progress(StateInfo())
        self.later_checkpoint = None
        yield self.update_position(place=Place.OUTSIDE, step=0)

    def fetch_finals(self) -> Effects[None]:
        """For a late worker that has to pass through a finished loop. Returns once the others have sent their files."""
        self._fire(Trigger.FINAL_MISSED)
        yield from self._follow_directives(Place.OUTSIDE)
        self._fire(Trigger.FINAL_FETCHED)
        yield self._report(Place.OUTSIDE)

    def update_position(self, **changes: Any) -> effects.Publish:
        """Every call counts as a sign of progress, for the detection of hangs."""
        self.position = replace(self.position, round=self.round, moves=self.position.moves + 1, **changes)
        return effects.Publish(self.position)

    def _fire(self, trigger: Trigger) -> None:
        self.phases = advance(self.phases, trigger)

    @property
    def _has_group(self) -> bool:
        return self.phases.group is not Group.NONE

    @property
    def writes_checkpoints(self) -> bool:
        return self.is_lead or (self.keeps_copy and self.holds_state) or self.shards is not None

    def _forget_round(self) -> None:
        """A round also ends without a commit, when the script catches an error of its own in it."""
        if self.phases.round is Round.WORKING:
            self._fire(Trigger.ROUND_GIVEN_UP)
        if self.label:
            self.label = ""
            self.position = replace(self.position, label=0)

    def _ensure_group(self, place: Place) -> Effects[None]:
        if self._has_group and self.directive.ends_group(self.generation):
            yield from self.drop_group(GroupBroken())
        pauses_here = self.phases.group is Group.PAUSING and place is Place.BOUNDARY and not self.joining
        if pauses_here or not self._has_group:
            yield from self._follow_directives(place)

    def _follow_directives(self, place: Place) -> Effects[Directive]:
        """Report, and do as the coordinator says, until a directive lets the script go on. Returns that directive."""
        answer = Found()
        while True:
            directive = yield from self._report_and_wait(self._reported_place(place), answer)
            answer = Found()
            self.debt = self.debt.paid_through(directive.saved_step)
            self.generation = directive.generation
            self._fire(Trigger.GROUP_LEFT)
            if self.holds_state:
                self._end_join()
            if not directive.keeps_group:
                yield effects.CloseGroup()
            if directive.action is not Action.REPORT:
                self._failure = None
                self._verdict = None
                if self.phases.round is Round.HOLDS_SUM:  # No survivor is ahead, so none has left this commit.
                    self._fire(Trigger.SUM_DISCARDED)

            match directive.action:
                case Action.REPORT if self._is_behind(directive):
                    break  # The caller completes the round whose sum this worker holds.
                case Action.REPORT if directive.advance and self._reported_place(place) is Place.BOUNDARY:
                    break  # The script runs on to the next round, where the others are waiting.
                case Action.FIND_CHECKPOINT if self.worker in directive.searchers:
                    answer = yield effects.FindCheckpoint()
                case Action.TRAIN:
                    if (yield from self._form_group(directive, place)) and not directive.leaving:
                        return directive
                case Action.SAVE:
                    if (yield from self._form_group(directive, place)):
                        answer = Found(problem=(yield from self._save(directive, place)))
                case Action.COPY:
                    if (yield from self._copy_finals(directive)) and self.phases.state is State.LACKS_FINAL:
                        break
                case Action.RELEASE:
                    self.is_lead = directive.lead == self.worker
                    break
                case Action.DISMISS:
                    raise Dismissed
        yield self.update_position(forming=False)
        return directive

    def _report_and_wait(self, place: Place, answer: Found) -> Effects[Directive]:
        yield self.update_position(place=place, waiting=True, forming=True)
        sent = None
        while sent is None or not self._is_for_me(directive := self.directive):
            report = self._report(place, answer)  # A stop signal during the wait changes the report.
            yield effects.Wait() if report == sent else report
            sent = report
        yield self.update_position(waiting=False)
        return directive

    def _is_for_me(self, directive: Directive) -> bool:
        if directive.action is Action.RELEASE and directive.loop < self.loop:
            return False  # The last loop's release stays in force until every worker has reached the next loop.
        is_personal = directive.action in (Action.RELEASE, Action.DISMISS) and not directive.group
        return is_personal or (directive.generation > self.generation and self.worker in directive.group)

    def _is_behind(self, directive: Directive) -> bool:
        """Whether a round stands that this worker has not completed."""
        if not self.holds_state or self.round >= directive.committed_rounds:
            return False
        if self.phases.round is not Round.HOLDS_SUM or self.round + 1 != directive.committed_rounds:
            raise ProtocolError(
                f"round {directive.committed_rounds} stands, but worker {self.worker} does not hold its sum"
            )
        return True

    def _form_group(self, directive: Directive, place: Place) -> Effects[bool]:
        """Connect, copy the state to the joiners, and check the copies. Returns whether the group is ready."""
        loads_together = directive.restore and self.shards is not None
        if directive.source == self.worker and not (self.holds_state or loads_together):
            self._take_state((yield effects.LoadCheckpoint()) if directive.restore else StateInfo(step=self.step))
            yield self._report(None)
        try:
            yield self.update_position(waiting=True)
            yield effects.Connect(directive)
            if loads_together and (info := (yield effects.LoadShards(directive))):
                self._take_state(info)
                yield self._report(None)
            if directive.joiners and self.loop > 1:
                yield effects.CopyFinals()  # Final checkpoints must outlive the machine that wrote them.
            if directive.source is not None and directive.joiners:
                yield from self._transfer(directive.source, directive, place)
            if self.shards:
                yield effects.Reshard(directive, directive.action is Action.TRAIN and not place.is_within_step)
            if (directive.joiners and not self.joining) or directive.action is Action.SAVE:
                yield from self._audit()
        except GroupBroken as error:
            yield from self.drop_group(error)
            return False
        self.lead = self.worker if directive.lead is None else directive.lead
        self.rank = directive.group.index(self.worker)
        self.world_size = len(directive.group)
        self.planned_size = directive.planned_size or self.world_size
        self.is_lead = directive.lead == self.worker
        self.version = directive.version
        self._fire(Trigger.GROUP_FORMED)
        if self.shards and place.is_within_step:  # Lost copies of shards are made again before the next step.
            self._fire(Trigger.PAUSE_AGREED)
        step = max(self.step + self._info(place).mid_step, self.position.step)
        shown = place if self.joining else self._reported_place(place)
        yield self.update_position(place=shown, step=step, waiting=False, forming=False)
        if directive.action is Action.TRAIN:
            yield self._report(None)
        return True

    def _transfer(self, source: int, directive: Directive, place: Place) -> Effects[None]:
        info, is_hidden = yield effects.Transfer(source, directive.joiners, self._info(place), directive.may_hide_join)
        is_joiner = self.worker in directive.joiners
        if is_hidden:
            self._fire(Trigger.JOINING_HIDDEN if is_joiner else Trigger.HOSTING_HIDDEN_JOIN)
            self.joining = directive.joiners
            if is_joiner:
                self._set_progress(info)
        elif is_joiner:
            self._take_state(info)

    def _complete_join(self) -> Effects[None]:
        """Have the joiners' copies checked before the members report, since reporting ends the group."""
        if not (self.joining and self._has_group):
            return
        try:
            yield from self.copy_weights()
            yield self.update_position(waiting=True)
            yield effects.CheckCopies(self.joining)
        except GroupBroken as error:
            yield from self.drop_group(error)
        else:
            yield self.update_position(waiting=False)
            yield from self._admit_joiners()

    def _admit_joiners(self) -> Effects[None]:
        if self.holds_state:
            self._end_join()
        else:
            self._fire(Trigger.ADMITTED)
            self.joining = ()
            yield self._report(None)

    def _end_join(self) -> None:
        if self.joining:
            self._fire(Trigger.JOIN_ENDED)
            self.joining = ()

    def _save(self, directive: Directive, place: Place) -> Effects[str | None]:
        problem = None
        try:
            if self.writes_checkpoints:
                problem = yield effects.SaveCheckpoint(
                    self._info(place), background=False, is_final=directive.is_final, is_urgent=directive.is_urgent
                )
            if directive.spans_nodes:  # A disk may have come, or failed, while a named checkpoint was being written.
                yield effects.CopyNamed()
        except GroupBroken as error:
            yield from self.drop_group(error)
        return problem

    def _copy_finals(self, directive: Directive) -> Effects[bool]:
        try:
            yield self.update_position(waiting=True)
            yield effects.Connect(directive)
            yield effects.CopyFinals()
        except GroupBroken as error:
            yield from self.drop_group(error)
            return False
        yield self.update_position(waiting=False)
        yield effects.CloseGroup()
        return True

    def _audit(self) -> Effects[None]:
        yield self.update_position(waiting=True)
        yield effects.Audit(self.joining, are_ready=self.phases.join is not Join.WEIGHTS_DUE)
        yield self.update_position(waiting=False)
        if self.phases.join is Join.WEIGHTS_SENT:
            yield from self._admit_joiners()

    def _take_state(self, info: StateInfo) -> None:
        self._fire(Trigger.STATE_TAKEN_MID_STEP if info.mid_step else Trigger.STATE_TAKEN)
        self._set_progress(info)

    def _set_progress(self, info: StateInfo) -> None:
        self.round = info.round
        self.step = info.step
        self.due = info.due
        self.debt = info.debt

    def _info(self, place: Place) -> StateInfo:
        return StateInfo(self.round, self.step, self._reported_place(place) is Place.STEP, self.due, self.debt)

    def _reported_place(self, place: Place) -> Place:
        """Where this worker's state is, which may not be where its script is."""
        if not self.holds_state:
            return Place.OUTSIDE
        return Place.STEP if place is Place.BOUNDARY and self.mid_step else place

    def _report(self, place: Place | None, answer: Found = Found()) -> effects.Send:  # noqa: B008 (it is a tuple)
        """`place` is where the worker waits for a directive, or None if it does not."""
        return effects.Send(
            Report(
                generation=self.generation,
                at=place,
                label=self.label,
                loop=self.loop,
                round=self.round,
                step=self.step,
                holds_state=self.holds_state,
                shards=self.shards,
                holds_sum=self.phases.round is Round.HOLDS_SUM,
                has_committed=self.phases.commits is not Commits.NEVER,
                is_half_joined=self.worker in self.joining,
                lacks_final=self.phases.state is State.LACKS_FINAL,
                leaving=self.is_leaving,
                broken=self._failure,
                verdict=self._verdict,
                unpaid=self.debt.named,
                run=self.run if self.holds_state else "",
                last_loop=self.last_loop,
                checkpoint=answer.step,
                has_other_command=answer.has_other_command,
                later_checkpoint=self.later_checkpoint,
                rolled_back=() if self.holds_state else self.rolled_back,
                problem=answer.problem,
            )
        )
