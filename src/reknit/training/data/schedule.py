"""A batch size that the script gives as a function of the step's number."""

import operator
from collections.abc import Callable
from functools import lru_cache

from reknit.core.scaling import require_count
from reknit.errors import UsageError

_REMEMBERED = 4096
"""Steps. Loader processes never read that far ahead."""


class Schedule:
    def __init__(self, name: str, fn: Callable[[int], int]) -> None:
        """`name` is that of the argument of `job.steps`."""
        self.name = name
        self._fn = fn
        self.at = lru_cache(maxsize=_REMEMBERED)(self.ask)
        """The first answer for a step, so that what is read ahead for it is what it then takes."""

    def ask(self, step: int) -> int:
        require_count(f"{self.name}({step})", size := self._fn(step))
        return operator.index(size)

    def confirm(self, step: int) -> None:
        if (first := self.at(step)) != (again := self.ask(step)):
            raise UsageError(
                f"{self.name}({step}) returned {first} and then {again}. reknit calls it ahead of time, and again "
                "on a joiner, so it must depend on the step's number alone"
            )

    def __str__(self) -> str:
        return "a function of the step"
