"""The one source of timings: a file to which every worker of every system appends each step that it completes."""

import itertools
import os
import struct
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_RECORD = struct.Struct("4q2d")


class Commit(NamedTuple):
    pid: int
    step: int
    world_size: int
    samples: int
    """In the whole step."""
    began: float
    """When this worker turned to the step's first micro-batch."""
    time: float
    """When it had updated the weights. Both are by `time.monotonic`, which all processes of a machine share."""


class TraceWriter:
    def __init__(self, path: Path) -> None:
        self._file, self._pid = os.open(path, os.O_WRONLY | os.O_APPEND), os.getpid()

    def append(self, step: int, world_size: int, samples: int, began: float) -> None:
        """One unbuffered write, so the record outlives a SIGKILL."""
        os.write(self._file, _RECORD.pack(self._pid, step, world_size, samples, began, time.monotonic()))


class TraceReader:
    def __init__(self, path: Path) -> None:
        path.touch()
        self._path = path
        self._commits: list[Commit] = []

    def since(self, moment: float) -> list[Commit]:
        """Every worker's commits after `moment`, in the order of time."""
        with self._path.open("rb") as file:
            file.seek(len(self._commits) * _RECORD.size)
            data = file.read()
        self._commits += map(Commit._make, _RECORD.iter_unpack(data[: len(data) - len(data) % _RECORD.size]))
        return sorted((commit for commit in self._commits if commit.time > moment), key=lambda commit: commit.time)


def timeline(commits: Iterable[Commit]) -> list[Commit]:
    """One commit for each step of the job: that of the first worker to complete it."""
    return [next(same) for _, same in itertools.groupby(commits, key=lambda commit: commit.step)]


def gaps(commits: Iterable[Commit]) -> list[float]:
    return [later.time - earlier.time for earlier, later in itertools.pairwise(commits)]
