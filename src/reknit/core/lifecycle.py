"""Three small state machines in the job's record, and the one table that drives them."""

from enum import Enum, StrEnum, auto

from msgspec import Struct


class Phase(StrEnum):
    """How far the job has come. It never goes back."""

    FRESH = "fresh"
    """No round is complete, so starting from the script's initial state would lose nothing."""
    TRAINED = "trained"
    RERUN = "rerun"
    """The lead was lost after the loop. One worker runs that code again, from the final checkpoint."""


class Checkpoint(StrEnum):
    """Whether the members' present state was saved on the coordinator's directive."""

    STALE = "stale"
    NEEDED = "needed"
    """Stale, and the script itself failed in this round. A lone member saves first, since it may fail as well."""
    CURRENT = "current"


class Incident(StrEnum):
    """Workers that are lost before the next group forms are one incident, and count as one failure of a round."""

    NONE = "none"
    OPEN = "open"
    COUNTED = "counted"
    """Open, and already counted against the round."""


class Trigger(Enum):
    ROUND_COMPLETED = auto()
    WORKER_LOST = auto()
    ROUND_FAILED = auto()
    SCRIPT_FAILED = auto()
    TOLD_TO_TRAIN = auto()
    TOLD_TO_SAVE = auto()
    SAVED = auto()
    LEAD_DISK_LOST = auto()
    LEAD_LOST_AFTER_LOOP = auto()


_CLOSE_INCIDENT: dict[StrEnum, StrEnum] = {Incident.OPEN: Incident.NONE, Incident.COUNTED: Incident.NONE}

TRANSITIONS: dict[Trigger, dict[StrEnum, StrEnum]] = {
    Trigger.ROUND_COMPLETED: {Phase.FRESH: Phase.TRAINED},
    Trigger.WORKER_LOST: {Incident.NONE: Incident.OPEN},
    Trigger.ROUND_FAILED: {Incident.OPEN: Incident.COUNTED},
    Trigger.SCRIPT_FAILED: {Checkpoint.STALE: Checkpoint.NEEDED},
    Trigger.TOLD_TO_TRAIN: _CLOSE_INCIDENT
    | {Checkpoint.NEEDED: Checkpoint.STALE, Checkpoint.CURRENT: Checkpoint.STALE},
    Trigger.TOLD_TO_SAVE: _CLOSE_INCIDENT,
    Trigger.SAVED: {Checkpoint.STALE: Checkpoint.CURRENT, Checkpoint.NEEDED: Checkpoint.CURRENT},
    Trigger.LEAD_DISK_LOST: {Checkpoint.CURRENT: Checkpoint.STALE},
    Trigger.LEAD_LOST_AFTER_LOOP: {
        Phase.FRESH: Phase.RERUN,
        Phase.TRAINED: Phase.RERUN,
        Checkpoint.CURRENT: Checkpoint.STALE,
    },
}
"""For each trigger, the states that it changes. Any other state stays as it is."""


class Lifecycle(Struct, frozen=True):
    phase: Phase = Phase.FRESH
    checkpoint: Checkpoint = Checkpoint.STALE
    incident: Incident = Incident.NONE

    def after(self, trigger: Trigger) -> "Lifecycle":
        change = TRANSITIONS[trigger].get
        return Lifecycle(
            Phase(change(self.phase, self.phase)),
            Checkpoint(change(self.checkpoint, self.checkpoint)),
            Incident(change(self.incident, self.incident)),
        )
