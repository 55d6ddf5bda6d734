"""Runs systems in turn, so that a drift in the machine's speed falls on all alike."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from bench.job import Job, NoResult
from bench.trace import gaps

_WARM_UP_STEPS = 4
_TURN_S = 0.3
_TURN_STEPS = 3

Value = TypeVar("Value")


@dataclass
class Series(Generic[Value]):
    """What one system gave."""

    name: str
    values: list[Value] = field(default_factory=list)
    problem: str | None = None
    """Why it gave fewer values than were asked for."""

    def map(self, pick: Callable[[Value], float | None]) -> "Series[float]":
        return Series(self.name, [each for each in map(pick, self.values) if each is not None], self.problem)

    def give_up(self, error: NoResult) -> None:
        print(f"{self.name}: {error}", file=sys.stderr)
        self.problem = str(error).partition("\n")[0]


def alternating(names: Iterable[str], rounds: int) -> Iterator[tuple[int, str]]:
    """A B C, C B A, A B C, ... each with its round."""
    order = list(names)
    for round_ in range(rounds):
        yield from ((round_, name) for name in order)
        order.reverse()


def in_turn(trials: Mapping[str, Callable[[int], Iterable[Value]]], rounds: int) -> dict[str, Series[Value]]:
    """Call each trial with each round's number. One that fails keeps what it has given, and the others go on."""
    results: dict[str, Series[Value]] = {name: Series(name) for name in trials}
    for round_, name in alternating(trials, rounds):
        if not results[name].problem:
            try:
                for value in trials[name](round_):
                    results[name].values.append(value)
            except NoResult as error:
                results[name].give_up(error)
    return results


def time_steps(jobs: Mapping[str, Job], turns: int) -> dict[str, Series[Sequence[float]]]:
    """The seconds of each step in each turn. A job runs only in its own short turns, and is left stopped."""
    for job in jobs.values():
        job.pause()

    def take_turn(job: Job) -> Iterator[Sequence[float]]:
        job.resume()
        try:
            job.full_steps(_WARM_UP_STEPS, since=0)
            began = time.monotonic()
            time.sleep(_TURN_S)
            yield gaps(job.full_steps(_TURN_STEPS + 1, since=began + _TURN_S / 10))
        finally:
            job.pause()

    return in_turn({name: lambda _, job=job: take_turn(job) for name, job in jobs.items()}, turns)


def median_ms(turn: Sequence[float]) -> float:
    return 1000 * statistics.median(turn)
