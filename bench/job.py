"""A running job of any system, seen from outside: its processes and its trace."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

from bench import texts
from bench.linux import die_with_parent
from bench.settings import Settings
from bench.trace import Commit, TraceReader, timeline

ROOT = Path(__file__).resolve().parent.parent

DEADLINE_S = 90.0
_POLL_S = 0.05
"""No timing depends on this, and a driver that woke more often would take the workers' processor time."""

Found = TypeVar("Found")


class NoResult(Exception):
    """A system could not be measured. The first line says why."""


class Job:
    """Leaving its `with` block ends every process that it started, and removes its files."""

    def __init__(self, settings: Settings, launch: Callable[["Job"], None]) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="bench-"))
        self.settings = replace(settings, folder=str(self.folder))
        self.trace = TraceReader(self.settings.trace_file)
        if settings.work in ("C-text", "SFT"):
            self.settings.texts_file.write_text(json.dumps(texts.tokenized()))
        self.add: Callable[[], int]
        """In a job of nodes: starts one more, and returns its pid."""
        self.replace: Callable[[int], object] = lambda pid: None
        """Starts a worker in place of a lost one, for a system that does not do so itself."""
        self.children: list[subprocess.Popen[bytes]] = []
        """The first is the launcher, without which the job is over."""
        self._launch = launch
        self.launched = time.monotonic()

    def __enter__(self) -> Self:
        try:
            self._launch(self)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        # Stopped first, so that no launcher answers one death with a new process.
        processes = self.pause()
        _send(processes, signal.SIGKILL)
        for child in self.children:
            child.wait()
        while any(map(_is_alive, processes)):  # Or their exit would run into the next measurement.
            time.sleep(0.01)
        shutil.rmtree(self.folder)

    def start(self, *command: object, **variables: str) -> int:
        environment = os.environ | self.settings.environment() | variables
        environment |= {"OMP_NUM_THREADS": "1", "TMPDIR": str(self.folder)}
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(self.folder / "inductor")
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if not self.settings.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        with (self.folder / "output").open("ab") as output:
            child = subprocess.Popen(
                [str(part) for part in command],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=die_with_parent,
            )
        self.children.append(child)
        return child.pid

    def pause(self) -> list[psutil.Process]:
        """Stop every process of the job, parents first, and return them."""
        stopped: list[psutil.Process] = []
        while fresh := [process for process in self._processes() if process not in stopped]:
            _send(fresh, signal.SIGSTOP)
            stopped += fresh
        return stopped

    def resume(self) -> None:
        _send(self._processes()[::-1], signal.SIGCONT)

    def run_for(self, seconds: float, paused: list[psutil.Process]) -> tuple[float, float]:
        """Let the processes that `pause` returned run for a while. Return when they began and when they stopped."""
        began = time.monotonic()
        _send(paused[::-1], signal.SIGCONT)
        time.sleep(seconds)
        _send(paused, signal.SIGSTOP)
        return began, time.monotonic()

    def signal(self, pid: int, number: signal.Signals) -> float:
        """Signal one of the job's processes, and return the moment just before."""
        for process in self._processes():
            if process.pid == pid:
                moment = time.monotonic()
                process.send_signal(number)
                return moment
        raise self._failure(f"worker {pid} has gone by itself")

    def kill_with_children(self, pid: int) -> None:
        """As the loss of a machine would, for a process that `start` has returned."""
        processes = [process := psutil.Process(pid), *process.children(recursive=True)]
        _send(processes, signal.SIGSTOP)
        _send(processes, signal.SIGKILL)

    def wait_for(self, what: str, find: Callable[[], Found | None]) -> Found:
        deadline = time.monotonic() + DEADLINE_S
        while not (found := find()):
            if (status := self.children[0].poll()) is not None:
                raise self._failure(f"exited with status {status} before {what}")
            if time.monotonic() > deadline:
                raise self._failure(f"waited {DEADLINE_S:.0f} s for {what}")
            time.sleep(_POLL_S)
        return found

    def full_steps(self, count: int, since: float) -> list[Commit]:
        """Wait until the last `count` steps or more since that moment were all at full size, and return those."""

        def find() -> list[Commit] | None:
            steps = timeline(self.trace.since(since))
            short = [index for index, commit in enumerate(steps) if commit.world_size != self.settings.workers]
            steps = steps[short[-1] + 1 :] if short else steps
            return steps if len(steps) >= count else None

        return self.wait_for(f"{count} steps at full size", find)

    def members(self) -> list[int]:
        """The pids of the workers in the last two steps. Not all may have noted the very last one yet."""
        commits = self.trace.since(0)
        moment = timeline(commits)[-2].time
        return sorted({commit.pid for commit in commits if commit.time >= moment})

    def events(self, *kinds: str) -> list[dict[str, Any]]:
        """From reknit's event log."""
        lines = (self.folder / "run" / "events.jsonl").read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["kind"] in kinds]

    def _processes(self) -> list[psutil.Process]:
        processes = []
        for child in self.children:
            if child.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    processes += [process := psutil.Process(child.pid), *process.children(recursive=True)]
        return processes

    def _failure(self, reason: str) -> NoResult:
        output = (self.folder / "output").read_text(errors="replace").splitlines()
        return NoResult("\n".join([reason, *output[-20:]]))


def _send(processes: list[psutil.Process], number: signal.Signals) -> None:
    """psutil checks that each pid still belongs to the same process."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
