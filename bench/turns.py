"""Runs systems in turn, so that a drift in the machine's speed falls on all alike."""

import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from bench.job import DEADLINE_S, Job, NoResult
from bench.trace import timeline

_WARM_UP_STEPS = 4
_SLICE_S = 0.25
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
    """The seconds of each step in each turn. The jobs share the machine in short slices, and are left stopped."""
    results: dict[str, Series[Sequence[float]]] = {name: Series(name) for name in jobs}
    for job in jobs.values():
        job.pause()
    clocks = {}
    for name, job in jobs.items():
        try:
            clocks[name] = _SlicedJob(job)
        except NoResult as error:
            results[name].give_up(error)
    for _ in range(turns):
        while any(len(clock.steps_s) < _TURN_STEPS for clock in clocks.values()):
            for _, name in alternating(clocks, 2):
                try:
                    if name in clocks:
                        clocks[name].run_slice()
                except NoResult as error:
                    results[name].give_up(error)
                    del clocks[name]
        for name, clock in clocks.items():
            results[name].values.append(clock.steps_s)
            clock.steps_s = []
    return results


def time_same_steps(jobs: Mapping[str, Job], count: int) -> dict[str, Series[float]]:
    """The same for steps of unequal cost: the seconds of each job's `count` steps after its first."""
    for job in jobs.values():
        job.pause()
    clocks = {name: _SlicedJob(job, warm_up=1) for name, job in jobs.items()}
    last = max(clock.step for clock in clocks.values()) + 1 + count
    while behind := [clock for clock in clocks.values() if clock.step < last]:
        # All finish at about the same time, so each meets the same drift.
        min(behind, key=lambda clock: clock.step).run_slice()
    return {
        name: Series(name, [clock.ends_s[step + 1] - clock.ends_s[step] for step in range(last - count, last)])
        for name, clock in clocks.items()
    }


class _SlicedJob:
    """Times a job's steps by a clock that runs only while the job does, since a step may span many slices."""

    def __init__(self, job: Job, warm_up: int = _WARM_UP_STEPS) -> None:
        self.steps_s: list[float] = []
        self.ends_s: dict[int, float] = {}
        self._job = job
        job.resume()
        try:
            self.step = job.full_steps(warm_up, since=0)[-1].step
        finally:
            self._processes = job.pause()
        self._running_s = 0.0
        self._committed_s: float | None = None

    def run_slice(self) -> None:
        began, ended = self._job.run_for(_SLICE_S, self._processes)
        for commit in timeline(self._job.trace.since(began)):
            if commit.step > self.step:
                moment_s = self._running_s + commit.time - began
                if self._committed_s is not None and commit.step == self.step + 1:
                    self.steps_s.append(moment_s - self._committed_s)
                self.step, self._committed_s = commit.step, moment_s
                self.ends_s[commit.step] = moment_s
        self._running_s += ended - began
        if self._running_s - (self._committed_s or 0.0) > DEADLINE_S:
            raise NoResult(f"ran for {DEADLINE_S:.0f} s without a step")


def median_ms(turn: Sequence[float]) -> float:
    return 1000 * statistics.median(turn)
