"""Who is a member. Live jobs and `reknit simulate` both change membership through this class alone."""

from enum import StrEnum

from msgspec import Struct

from reknit.errors import ReknitError


class IllegalTransition(ReknitError):
    """The event does not apply to a worker in its present state."""


class WorldSizeError(ReknitError):
    """The event would take the world size out of its bounds."""


class WorkerState(StrEnum):
    PENDING = "pending"
    """Starting, or loading the state. Not yet a member."""
    ACTIVE = "active"
    LEAVING = "leaving"
    """Still a member, finishing its step."""
    REMOVED = "removed"


_MEMBER_STATES = (WorkerState.ACTIVE, WorkerState.LEAVING)


class Membership(Struct):
    """Each worker's state. `version` rises by one whenever a member comes or goes; a refusal changes nothing."""

    min_size: int = 1
    max_size: int | None = None
    version: int = 0
    size: int = 0
    """Always `len(self.members)`."""
    states: dict[int, WorkerState] = {}

    @property
    def members(self) -> list[int]:
        return sorted(worker for worker, state in self.states.items() if state in _MEMBER_STATES)

    def is_member(self, worker: int) -> bool:
        return self.states.get(worker) in _MEMBER_STATES

    def announce(self, worker: int) -> None:
        """Note a worker that is on its way in."""
        self._require(worker, "start", None, WorkerState.REMOVED)
        self.states[worker] = WorkerState.PENDING

    def join(self, worker: int) -> None:
        self._require(worker, "join", None, WorkerState.REMOVED, WorkerState.PENDING)
        if self.max_size is not None and self.size >= self.max_size:
            raise WorldSizeError(f"worker {worker} cannot join: the world is at its maximum of {self.max_size}")
        self._change(worker, WorkerState.ACTIVE, +1)

    def give_notice(self, worker: int) -> None:
        """Note a member that is on its way out."""
        self._require(worker, "leave", WorkerState.ACTIVE)
        self.states[worker] = WorkerState.LEAVING

    def leave(self, worker: int) -> None:
        self._require(worker, "leave", *_MEMBER_STATES)
        if self.size <= self.min_size:
            raise WorldSizeError(
                f"worker {worker} cannot leave: the world would fall below its minimum of {self.min_size}"
            )
        self._change(worker, WorkerState.REMOVED, -1)

    def fail(self, worker: int) -> None:
        """Remove a member whatever the bounds say."""
        self._require(worker, "fail", *_MEMBER_STATES)
        self._change(worker, WorkerState.REMOVED, -1)

    def forget(self, worker: int) -> None:
        """Drop all trace of a worker whose id will not be used again."""
        if self.is_member(worker):
            self.fail(worker)
        self.states.pop(worker, None)

    def _require(self, worker: int, verb: str, *allowed: WorkerState | None) -> None:
        state = self.states.get(worker)
        if state not in allowed:
            raise IllegalTransition(f"worker {worker} cannot {verb}: it is {state or 'unknown'}")

    def _change(self, worker: int, state: WorkerState, growth: int) -> None:
        self.states[worker] = state
        self.size += growth
        self.version += 1
