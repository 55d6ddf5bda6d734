"""Membership, placement and scaling together: what each join, leave or crash means for a job."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import assert_never

from reknit.core.membership import IllegalTransition, Membership, WorkerState, WorldSizeError
from reknit.core.partition import block_partition
from reknit.core.scaling import LinearScaling, require_count
from reknit.errors import ConfigError


@dataclass(frozen=True)
class ElasticConfig:
    """The bounds of a world, its shards, and a learning rate that was tuned for `reference_world_size` workers."""

    base_learning_rate: float = 0.1
    reference_world_size: int = 1
    dataset_shards: int = 1
    min_world_size: int = 1
    max_world_size: int | None = None
    warmup_steps: int = 0

    def __post_init__(self) -> None:
        rate: object = self.base_learning_rate
        if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 < float(rate) < math.inf:
            raise ConfigError(f"base_learning_rate must be a finite, positive number, got {rate!r}")
        require_count("reference_world_size", self.reference_world_size)
        require_count("dataset_shards", self.dataset_shards)
        require_count("min_world_size", self.min_world_size)
        require_count("warmup_steps", self.warmup_steps, least=0)
        if self.max_world_size is not None:
            require_count("max_world_size", self.max_world_size)
            if self.max_world_size < self.min_world_size:
                raise ConfigError(f"max_world_size {self.max_world_size} is below min_world_size {self.min_world_size}")


@dataclass(frozen=True)
class Join:
    """A worker asks to become a member."""

    worker: int


@dataclass(frozen=True)
class Leave:
    """A member asks to go."""

    worker: int


@dataclass(frozen=True)
class Fail:
    """A member has crashed. No bound can refuse that."""

    worker: int


Change = Join | Leave | Fail


@dataclass(frozen=True)
class Snapshot:
    """The world at one version."""

    version: int
    world_size: int
    members: list[int]
    assignment: dict[int, range]
    """Each member's block of shards."""
    scaled_learning_rate: float
    averaging_factor: float


class ElasticCoordinator:
    """Applies changes to a world that starts empty, at version 0."""

    def __init__(self, config: ElasticConfig) -> None:
        self.config = config
        self._scaling = LinearScaling(config.reference_world_size, config.warmup_steps)
        self._membership = Membership(config.min_world_size, config.max_world_size)
        # Kept apart from the members, so that the cost of a change does not grow with all who ever left.
        self._removed: set[int] = set()

    @property
    def version(self) -> int:
        return self._membership.version

    @property
    def world_size(self) -> int:
        return self._membership.size

    @property
    def members(self) -> list[int]:
        """The members' ids, sorted."""
        return self._membership.members

    def worker_state(self, worker: int) -> WorkerState | None:
        """`None` for a worker that never joined. A change takes no time here, so none is seen pending or leaving."""
        return WorkerState.REMOVED if worker in self._removed else self._membership.states.get(worker)

    def apply(self, event: Change) -> Snapshot:
        """Raise the version by one, or change nothing and raise `IllegalTransition` or `WorldSizeError`."""
        match event:
            case Join(worker):
                self._membership.join(operator.index(worker))
                self._removed.discard(worker)
            case Leave(worker) | Fail(worker):
                self._remove(worker, crashed=isinstance(event, Fail))
            case _:
                assert_never(event)
        return self.snapshot()

    def simulate(self, events: Iterable[Change], strict: bool = True) -> list[Snapshot]:
        """Apply each event and return the snapshots. A refusal is raised if `strict`, and skipped otherwise."""
        snapshots = []
        for event in events:
            try:
                snapshots.append(self.apply(event))
            except (IllegalTransition, WorldSizeError):
                if strict:
                    raise
        return snapshots

    def snapshot(self) -> Snapshot:
        members = self.members
        return Snapshot(
            version=self.version,
            world_size=self.world_size,
            members=members,
            assignment=block_partition(members, self.config.dataset_shards),
            scaled_learning_rate=self.scaled_learning_rate(),
            averaging_factor=self.averaging_factor(),
        )

    def scaled_learning_rate(self) -> float:
        return self._scaling.scale(self.config.base_learning_rate, self.world_size)

    def averaging_factor(self) -> float:
        """What turns the sum of the members' gradients into their mean; 0 for an empty world."""
        return 1 / self.world_size if self.world_size else 0.0

    def warmup_learning_rate(self, step: int) -> float:
        """The rate in `step` (from 0) of the warmup from the base rate to the scaled rate."""
        if step < 0:
            raise ValueError(f"warmup steps count from 0, got {step}")
        return self._scaling.warm_up(self.config.base_learning_rate, self.scaled_learning_rate(), step)

    def _remove(self, worker: int, *, crashed: bool) -> None:
        if worker in self._removed:
            raise IllegalTransition(f"worker {worker} cannot {'fail' if crashed else 'leave'}: it is already removed")
        if crashed:
            self._membership.fail(worker)
        else:
            self._membership.leave(worker)
        self._membership.forget(worker)
        self._removed.add(worker)
