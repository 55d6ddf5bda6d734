"""Where a `Member` stands in the protocol: five small state machines, and the one table of their legal moves."""

from enum import Enum, auto
from functools import cache
from typing import NamedTuple


class ProtocolError(RuntimeError):
    """A bug in reknit: a directive or a call contradicts what this worker knows."""


class State(Enum):
    """Which training state the worker holds."""

    NONE = auto()
    LACKS_FINAL = auto()
    """The worker is late, and waits for the final checkpoint of a loop that the job has finished."""
    MID_STEP = auto()
    """The state was taken at a step's inner loop, and this worker's script has yet to get there."""
    CURRENT = auto()


class Group(Enum):
    NONE = auto()
    ACTIVE = auto()
    """Rounds can begin without asking the coordinator."""
    PAUSING = auto()
    """The group finishes its step, and all members report before the next."""


class Commits(Enum):
    """When the worker last completed a round as a holder of the state."""

    NEVER = auto()
    IN_EARLIER_GROUP = auto()
    IN_THIS_GROUP = auto()


class Round(Enum):
    IDLE = auto()
    WORKING = auto()
    HOLDS_SUM = auto()
    """The worker has entered the commit, and could complete the round with no help."""


class Join(Enum):
    """How far a hidden join has come. The joiners and the other members all go through these phases."""

    NONE = auto()
    WEIGHTS_DUE = auto()
    WEIGHTS_SENT = auto()
    """The joiners' copies have yet to be checked."""


class Trigger(Enum):
    STATE_TAKEN = auto()
    STATE_TAKEN_MID_STEP = auto()
    CAUGHT_UP = auto()
    FINAL_MISSED = auto()
    FINAL_FETCHED = auto()
    NEXT_LOOP = auto()
    GROUP_FORMED = auto()
    PAUSE_AGREED = auto()
    GROUP_LEFT = auto()
    ROUND_BEGUN = auto()
    ROUND_GIVEN_UP = auto()
    COMMIT_ENTERED = auto()
    SUM_DISCARDED = auto()
    ROUND_COMPLETED = auto()
    ROUND_COMPLETED_ALONE = auto()
    ROUND_COMPLETED_AS_JOINER = auto()
    JOINING_HIDDEN = auto()
    HOSTING_HIDDEN_JOIN = auto()
    WEIGHTS_SENT = auto()
    ADMITTED = auto()
    JOIN_ENDED = auto()


Phase = State | Group | Commits | Round | Join

TRANSITIONS: dict[Trigger, dict[Phase | type[Phase], Phase]] = {
    Trigger.STATE_TAKEN: {State.NONE: State.CURRENT},
    Trigger.STATE_TAKEN_MID_STEP: {State.NONE: State.MID_STEP},
    Trigger.CAUGHT_UP: {State.MID_STEP: State.CURRENT},
    Trigger.FINAL_MISSED: {State.NONE: State.LACKS_FINAL},
    Trigger.FINAL_FETCHED: {State.LACKS_FINAL: State.NONE},
    # In a notebook, an exception may have left the last loop at any point.
    Trigger.NEXT_LOOP: {State: State.NONE, Group: Group.NONE, Round: Round.IDLE},
    Trigger.GROUP_FORMED: {
        Group.NONE: Group.ACTIVE,
        Commits.NEVER: Commits.NEVER,
        Commits.IN_EARLIER_GROUP: Commits.IN_EARLIER_GROUP,
        Commits.IN_THIS_GROUP: Commits.IN_EARLIER_GROUP,
    },
    Trigger.PAUSE_AGREED: {Group.ACTIVE: Group.PAUSING, Group.PAUSING: Group.PAUSING},
    Trigger.GROUP_LEFT: {Group: Group.NONE},
    Trigger.ROUND_BEGUN: {Round.IDLE: Round.WORKING, Round.WORKING: Round.WORKING},
    Trigger.ROUND_GIVEN_UP: {Round.WORKING: Round.IDLE},
    Trigger.COMMIT_ENTERED: {Round.WORKING: Round.HOLDS_SUM, Group.ACTIVE: Group.ACTIVE, Group.PAUSING: Group.PAUSING},
    Trigger.SUM_DISCARDED: {Round.HOLDS_SUM: Round.WORKING},
    Trigger.ROUND_COMPLETED: {Round.HOLDS_SUM: Round.IDLE, Commits: Commits.IN_THIS_GROUP},
    Trigger.ROUND_COMPLETED_ALONE: {Round.HOLDS_SUM: Round.IDLE, Commits: Commits.IN_EARLIER_GROUP},
    Trigger.ROUND_COMPLETED_AS_JOINER: {Round.HOLDS_SUM: Round.IDLE, State.NONE: State.NONE},
    Trigger.JOINING_HIDDEN: {Join.NONE: Join.WEIGHTS_DUE, State.NONE: State.NONE, Commits: Commits.NEVER},
    Trigger.HOSTING_HIDDEN_JOIN: {Join.NONE: Join.WEIGHTS_DUE, State.CURRENT: State.CURRENT},
    Trigger.WEIGHTS_SENT: {Join.WEIGHTS_DUE: Join.WEIGHTS_SENT},
    Trigger.ADMITTED: {Join.WEIGHTS_SENT: Join.NONE, State.NONE: State.CURRENT},
    Trigger.JOIN_ENDED: {Join.WEIGHTS_DUE: Join.NONE, Join.WEIGHTS_SENT: Join.NONE},
}
"""For each trigger, the phases in which it is legal, and the phase that each leads to.

A class stands for any of its phases. A machine that a row does not name stays as it is.
"""


class Phases(NamedTuple):
    state: State = State.NONE
    group: Group = Group.NONE
    commits: Commits = Commits.NEVER
    round: Round = Round.IDLE
    join: Join = Join.NONE


@cache  # Every round makes the same few moves.
def advance(phases: Phases, trigger: Trigger) -> Phases:
    row = TRANSITIONS[trigger]
    named = {type(phase) for phase in row.values()}
    after = [row.get(phase, row.get(type(phase))) if type(phase) in named else phase for phase in phases]
    if None in after:
        raise ProtocolError(f"{trigger} is not legal in {phases[after.index(None)]}")
    return Phases._make(after)
