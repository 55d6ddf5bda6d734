"""The worker's side of the round protocol. `healing` is the coordinator's side.

A round is a step or an evaluation. Its members add up their shares, and each then enters the commit, a
collective that nobody can leave before everybody has entered. So if one member has left the commit, all hold the
sum, and the round can stand even though the group broke before the others heard.

This class knows what the worker may do next. The worker does it, and says how it went.
"""

from enum import Enum, auto

from reknit.core.messages import Action, Directive, Place, Report


class Move(Enum):
    """What a waiting worker does on an order."""

    WAIT = auto()
    REPORT = auto()
    """Drop the group, and report again."""
    FINISH = auto()
    """Complete the round whose sum it holds, and carry on without a group."""
    ADVANCE = auto()
    """Carry on to the next round without a group."""
    FIND_CHECKPOINT = auto()
    TRAIN = auto()
    SAVE = auto()
    RELEASE = auto()
    DISMISS = auto()


class ProtocolError(RuntimeError):
    """A bug in reknit: an order contradicts what this worker knows."""


class Member:
    def __init__(self, worker: int) -> None:
        self.worker = worker
        self.generation = 0
        """The newest turn acted on."""
        self.round = 0
        """Rounds completed, counting those inherited with the state."""
        self.holds_state = False
        self.holds_sum = False
        """From entering a commit until its round is completed or discarded."""
        self.committed = False
        self.grouped = False
        """Rounds can be tried without asking the coordinator."""
        self.paused = False
        """A commit asked for a report before the next step."""
        self.broken: str | None = None

    def must_report(self, place: Place) -> bool:
        """Whether the worker waits for an order here before it goes on."""
        return not self.grouped or place is Place.END or (self.paused and place is not Place.EVALUATION)

    def report(self, place: Place | None, step: int) -> Report:
        """`place` is where the worker waits, or None if it does not."""
        return Report(
            generation=self.generation,
            at=place,
            round=self.round,
            step=step,
            holds_state=self.holds_state,
            holds_sum=self.holds_sum,
            committed=self.committed,
            broken=self.broken,
        )

    def obey(self, directive: Directive, place: Place) -> Move:
        """Take the newest order while waiting at `place`."""
        if directive.action in (Action.RELEASE, Action.DISMISS) and not directive.group:
            return Move[directive.action.name]
        if directive.generation <= self.generation or self.worker not in directive.group:
            return Move.WAIT
        self.generation, self.grouped = directive.generation, False
        if directive.action is Action.REPORT:
            return self._catch_up(directive, place)
        # Every holder is at this round, so no survivor has left the commit of the next: its sum is void.
        self.holds_sum, self.broken = False, None
        return Move[directive.action.name]

    def _catch_up(self, directive: Directive, place: Place) -> Move:
        if self.holds_state and self.round < directive.standing:
            if not self.holds_sum or self.round + 1 != directive.standing:
                raise ProtocolError(
                    f"round {directive.standing} stands, but worker {self.worker} does not hold its sum"
                )
            return Move.FINISH
        return Move.ADVANCE if directive.advance and place is Place.BOUNDARY else Move.REPORT

    def loaded(self, round_: int) -> None:
        """The worker holds the whole state as of `round_` rounds."""
        self.holds_state, self.round = True, round_

    def formed(self) -> None:
        self.grouped, self.paused = True, False

    def enter_commit(self) -> None:
        self.holds_sum = True

    def complete_round(self, *, pause: bool = False) -> None:
        """The worker has left the commit, or was told to FINISH."""
        self.round += 1
        self.holds_sum, self.committed = False, True
        self.paused |= pause

    def lose_group(self, reason: str | None) -> None:
        """A collective failed: for `reason`, or with None because a new order cut it short."""
        self.grouped, self.broken = False, reason
