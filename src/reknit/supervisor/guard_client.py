"""The supervisor's connection to the guard process, through which it starts, signals and reaps workers."""

import json
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from reknit.supervisor.config import LaunchConfig
from reknit.supervisor.environment import shared_environment
from reknit.supervisor.process import guard
from reknit.supervisor.process.guard import REAP_TIMEOUT_S
from reknit.system import linux
from reknit.system.lines import LineBuffer

_MAIN = f"from {guard.__name__} import {guard.main.__name__} as main; main()"
_PING_S = 1.0
_STARTS_IN_FLIGHT = 16
"""A limit on unanswered requests, so that the two sides cannot both block on a full socket."""


class GuardClient:
    def __init__(self, launch: LaunchConfig, folder: Path, output: int) -> None:
        """`folder` is removed when the guard ends. What the guard itself prints goes to the pipe `output`."""
        self.ready = False
        self.lost = False
        self._starts = 0
        self._pinged_at = 0.0
        self._has_answered = True
        self._buffer = LineBuffer()
        # If the guard dies, the workers die with it, and this process adopts their orphans.
        self._earlier_children = linux.children()
        linux.adopt_orphans()
        self.socket, theirs = socket.socketpair()
        self.socket.settimeout(REAP_TIMEOUT_S)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _MAIN, str(theirs.fileno()), folder],
                env=shared_environment(launch),
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._send(["setup", launch.program, launch.preload])

    @property
    def can_start(self) -> bool:
        return self.ready and self._starts < _STARTS_IN_FLIGHT

    def start(
        self, worker: int, variables: dict[str, str], kept: tuple[str, str] | None, stdout: int, stderr: int
    ) -> None:
        self._starts += 1
        self._send(["start", worker, variables, kept], [stdout, stderr])

    def signal(self, worker: int, number: int, pid: int | None = None) -> None:
        """Signal the worker's process group, or only `pid`. Only their parent, the guard, can rule out pid reuse."""
        self._send(["signal", worker, number, pid])

    def silent_for(self, now: float) -> float:
        """Call this on every pass of the loop. A fork server answers only once it has finished its imports."""
        if self._has_answered and now - self._pinged_at >= _PING_S:
            self._pinged_at, self._has_answered = now, False
            self._send(["ping"])
        return 0.0 if self._has_answered else now - self._pinged_at

    def wake(self) -> bool:
        """Let the guard go on if a signal has stopped it, and return whether one had."""
        is_stopped = (stat := linux.stat(self._process.pid)) is not None and stat.state == "T"
        if is_stopped:
            self._process.send_signal(signal.SIGCONT)
            self._has_answered = True
        return is_stopped

    def kill(self) -> None:
        self._process.kill()
        self.lost = True

    def receive(self) -> list[list[Any]]:
        try:
            data = self.socket.recv(1 << 16)
        except OSError:
            data = b""
        self.lost |= not data
        messages = [json.loads(line) for line in self._buffer.feed(data)]
        for kind, *_ in messages:
            self.ready |= kind == "ready"
            self._has_answered |= kind in ("ready", "pong")
            self._starts -= kind in ("started", "failed")
        return messages

    def close(self) -> set[int]:
        """End the guard and all that descends from it. Returns the pids of any processes that would not die."""
        self.socket.close()
        if self.ready and not self.lost:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1.0)
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(REAP_TIMEOUT_S)
        # A guard that exited normally has left nothing behind. The children of `reknit.supervise`'s caller are spared.
        survivors = (
            set() if self._process.returncode == 0 else linux.end_descendants(REAP_TIMEOUT_S, self._earlier_children)
        )
        linux.adopt_orphans(False)
        return survivors

    def _send(self, message: list[object], pipes: Sequence[int] = ()) -> None:
        if self.lost:
            return
        line = json.dumps(message).encode() + b"\n"
        try:
            sent = socket.send_fds(self.socket, [line], pipes) if pipes else 0
            self.socket.sendall(line[sent:])
        except OSError:
            self.lost = True
