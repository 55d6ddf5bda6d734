"""Injects a fault into a running job, and reads from the trace what it cost."""

import random
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil

from bench.job import Job
from bench.trace import Commit, gaps, timeline

_SETTLED_STEPS = 4
_JOIN_STEPS = 2
"""How many steps on either side of the first at full size count as part of a join."""


class Cost(NamedTuple):
    next_step_s: float
    full_size_s: float
    redone_steps: int
    """Committed before the fault, and trained again after it."""
    join_stall_s: float | None
    """None if the replacement came too soon to tell its join from the recovery."""


def inject(job: Job, number: signal.Signals, count: int) -> Iterator[Cost]:
    """Signal a random worker at a random moment, `count` times, and let the job settle at full size after each."""
    steps = job.full_steps(_SETTLED_STEPS, since=0)
    for _ in range(count):
        step_s = statistics.median(gaps(steps))
        # Over a whole period of checkpoints, so that a restart redoes half of one on average.
        time.sleep(0.1 + random.uniform(0, step_s * (job.settings.checkpoint_every or 2)))
        members = job.members()
        victim = random.choice(members)
        moment = job.signal(victim, number)
        if number == signal.SIGKILL:
            job.replace(victim)
        recovery = _wait_for_recovery(job, members, victim)
        if number == signal.SIGSTOP and any(child.pid == victim for child in job.children):
            job.signal(victim, signal.SIGKILL)  # It has no launcher to do this.
            job.replace(victim)
        just_before = recovery.time - 1e-9
        steps = job.full_steps(_SETTLED_STEPS, since=just_before)
        reached = max(
            commit.step for commit in job.trace.since(0) if commit.pid in members and commit.time < recovery.time
        )
        yield Cost(
            next_step_s=recovery.time - moment,
            full_size_s=steps[0].time - moment,
            redone_steps=max(0, reached - recovery.step + 1),
            join_stall_s=join_stall_s(timeline(job.trace.since(just_before)), steps),
        )


class Join(NamedTuple):
    step_s: float
    """A usual one."""
    stall_s: float
    """By how much the joiner's first two steps together exceed two usual ones."""
    sent_mb: float
    """Over loopback, beyond what the steps themselves send. It holds only for steps that begin with a quiet link."""


def watch_a_join(job: Job) -> Join:
    """Kill one of two workers, and follow its replacement."""
    members = job.members()
    moment = job.signal(members[-1], signal.SIGKILL)

    def bytes_after(what: str, is_it: Callable[[Commit], bool]) -> int:
        job.wait_for(what, lambda: any(map(is_it, job.trace.since(moment))))
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent

    alone = bytes_after("a step alone", lambda commit: commit.world_size == 1)
    joined = bytes_after("the joiner", lambda commit: commit.pid not in members)
    first = next(commit.step for commit in job.trace.since(moment) if commit.pid not in members)
    later = bytes_after("further steps", lambda commit: commit.step >= first + 5)
    steps_s = gaps(commit for commit in timeline(job.trace.since(0)) if commit.step >= first - 1)
    usual_s = statistics.median(steps_s[2:])
    return Join(usual_s, sum(steps_s[:2]) - 2 * usual_s, (joined - alone - (later - joined) / 5) / 1e6)


def first_without(victim: int, members: list[int], commits: list[Commit]) -> Commit | None:
    """The first commit that owes nothing to the victim.

    It may have done its part in the step after the last that it noted, but in none beyond. So that step counts only
    if it shows a new group: a smaller one, or one with a new worker.
    """
    last = next(commit for commit in reversed(commits) if commit.pid == victim)
    for commit in commits:
        is_new_group = commit.world_size < len(members) or commit.pid not in members
        if commit.time > last.time and (is_new_group or commit.step > last.step + 1):
            return commit
    return None


def join_stall_s(steps: list[Commit], full: list[Commit]) -> float | None:
    """By how much the longest step around a join exceeds a usual one. `full` are the steps from the join on."""
    index = steps.index(full[0])
    if index <= _JOIN_STEPS:
        return None
    return max(gaps(steps[index - _JOIN_STEPS - 1 : index + _JOIN_STEPS + 1])) - statistics.median(gaps(full))


def _wait_for_recovery(job: Job, members: list[int], victim: int) -> Commit:
    return job.wait_for("a step after the fault", lambda: first_without(victim, members, job.trace.since(0)))
