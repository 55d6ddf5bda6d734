"""How the learning rate follows a batch that grows with the world."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from msgspec import Struct

from reknit.errors import ConfigError


class Ramp(Struct, frozen=True):
    """Where one step stands in the warmup that follows a resize. Checkpoints hold it, so it is plain numbers."""

    world_size: int
    start: float
    """The factor that the warmup set out from."""
    steps: int
    """Steps taken at this world size before this one."""
    factor: float
    """What multiplies the learning rate in this step."""


@dataclass(frozen=True)
class Scaling(ABC):
    """A rule for the factor on a learning rate that was tuned for `reference_world_size` workers.

    After each resize the factor moves to its new value in `warmup_steps` equal steps. It sets out from the factor
    then in force (`warmup_from="previous"`), or from 1 (`"base"`).
    """

    reference_world_size: int
    warmup_steps: int = 0
    warmup_from: Literal["previous", "base"] = "previous"

    def __post_init__(self) -> None:
        require_count("reference_world_size", self.reference_world_size)
        require_count("warmup_steps", self.warmup_steps, least=0)
        if self.warmup_from not in ("previous", "base"):
            raise ConfigError(f"warmup_from must be 'previous' or 'base', got {self.warmup_from!r}")

    @abstractmethod
    def scale(self, rate: float, world_size: int) -> float:
        """What `rate` becomes in a world of this size, once any warmup is over."""

    def warm_up(self, start: float, target: float, step: int) -> float:
        """The value in `step` (from 0) of a warmup from `start` to `target`."""
        if step >= self.warmup_steps:
            return target
        return start + (target - start) * ((step + 1) / self.warmup_steps)

    def advance(self, ramp: Ramp | None, world_size: int) -> Ramp:
        """The ramp of a step on `world_size` members, given the previous step's (`None` before a job's first)."""
        if ramp is None:
            start, steps = 1.0, 0
        elif ramp.world_size != world_size:
            start, steps = ramp.factor if self.warmup_from == "previous" else 1.0, 0
        else:
            start, steps = ramp.start, ramp.steps + 1
        # float() because NumPy integers in the rule would otherwise put NumPy scalars into checkpoints.
        return Ramp(world_size, start, steps, float(self.warm_up(start, self.scale(1.0, world_size), steps)))


@dataclass(frozen=True)
class LinearScaling(Scaling):
    """Multiply the learning rate by world size / reference world size. The usual rule for SGD."""

    def scale(self, rate: float, world_size: int) -> float:
        return rate * world_size / self.reference_world_size


@dataclass(frozen=True)
class SqrtScaling(Scaling):
    """Multiply the learning rate by the square root of world size / reference world size. The usual rule for Adam."""

    def scale(self, rate: float, world_size: int) -> float:
        return rate * math.sqrt(world_size / self.reference_world_size)


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, got {value!r}")
