"""Three small state machines in the job's record, and the one table that drives them."""

from enum import Enum, StrEnum, auto

from msgspec import Struct


class Phase(StrEnum):
    """How far the job has come."""

    FRESH = "fresh"
    """No round is complete, so starting from the script's initial state would lose nothing."""
    TRAINED = "trained"
    RERUN = "rerun"
    """The lead was lost after the loop. One worker runs that code again, from the final checkpoint."""


class SaveStatus(StrEnum):
    """Whether the members' present state was saved on the coordinator's directive."""

    STALE = "stale"
    NEEDED = "needed"
    """Stale, and at risk: the script itself failed, or the last save is gone. A lone member saves before it trains."""
    CURRENT = "current"
    FAILED = "failed"
    """Trying again at once would not help, but the job must before it ends."""


class Incident(StrEnum):
    """Workers that are lost before the next group forms are one incident, and count as one failure of a round."""

    NONE = "none"
    OPEN = "open"
    COUNTED = "counted"
    """Open, and already counted against the round."""


class Trigger(Enum):
    ROUND_COMPLETED = auto()
    """A round was completed, or may have been on a node that was lost before it could say so."""
    WORKER_LOST = auto()
    ROUND_FAILED = auto()
    SCRIPT_FAILED = auto()
    TOLD_TO_TRAIN = auto()
    TOLD_TO_SAVE = auto()
    SAVED = auto()
    SAVE_FAILED = auto()
    LEAD_DISK_LOST = auto()
    LEAD_LOST_AFTER_LOOP = auto()
    NEXT_LOOP = auto()


_CLOSE_INCIDENT: dict[StrEnum, StrEnum] = {Incident.OPEN: Incident.NONE, Incident.COUNTED: Incident.NONE}

TRANSITIONS: dict[Trigger, dict[StrEnum, StrEnum]] = {
    Trigger.ROUND_COMPLETED: {Phase.FRESH: Phase.TRAINED},
    Trigger.WORKER_LOST: {Incident.NONE: Incident.OPEN},
    Trigger.ROUND_FAILED: {Incident.OPEN: Incident.COUNTED},
    Trigger.SCRIPT_FAILED: {SaveStatus.STALE: SaveStatus.NEEDED},
    Trigger.TOLD_TO_TRAIN: _CLOSE_INCIDENT | dict.fromkeys(SaveStatus, SaveStatus.STALE),
    Trigger.TOLD_TO_SAVE: _CLOSE_INCIDENT,
    Trigger.SAVED: dict.fromkeys(SaveStatus, SaveStatus.CURRENT),
    Trigger.SAVE_FAILED: {SaveStatus.STALE: SaveStatus.FAILED, SaveStatus.NEEDED: SaveStatus.FAILED},
    Trigger.LEAD_DISK_LOST: {SaveStatus.CURRENT: SaveStatus.NEEDED},
    Trigger.LEAD_LOST_AFTER_LOOP: {
        Phase.FRESH: Phase.RERUN,
        Phase.TRAINED: Phase.RERUN,
        SaveStatus.CURRENT: SaveStatus.STALE,
    },
    Trigger.NEXT_LOOP: {
        Phase.FRESH: Phase.TRAINED,
        Phase.RERUN: Phase.TRAINED,
        SaveStatus.CURRENT: SaveStatus.STALE,
    },
}
"""For each trigger, the states that it changes. Any other state stays as it is."""


class Lifecycle(Struct, frozen=True):
    phase: Phase = Phase.FRESH
    checkpoint: SaveStatus = SaveStatus.STALE
    incident: Incident = Incident.NONE

    def after(self, trigger: Trigger) -> "Lifecycle":
        change = TRANSITIONS[trigger].get
        return Lifecycle(
            Phase(change(self.phase, self.phase)),
            SaveStatus(change(self.checkpoint, self.checkpoint)),
            Incident(change(self.incident, self.incident)),
        )
