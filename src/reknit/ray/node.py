"""The Ray actor that runs one machine's `reknit run`. It decides nothing, and only does what the driver asks."""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import ray

from reknit.ray.copies import Files
from reknit.system.linux import signal_on_parent_death

_WAIT_S = 0.2
_PIPE_BYTES = 1 << 16


@dataclass(frozen=True)
class Output:
    streams: dict[int, bytes]
    """What the supervisor has printed since the last call, by descriptor."""
    returncode: int | None
    """Set once it has exited, and all that it printed has been returned."""


class Node(Files):
    def enter(self, folder: str) -> str:
        """Work in the driver's folder if this machine has it, and otherwise in Ray's. Returns the machine's id."""
        with suppress(OSError):
            os.chdir(folder)
        return str(ray.get_runtime_context().get_node_id())

    def start(self, arguments: list[str], variables: dict[str, str], *, has_one_stream: bool) -> tuple[Path, float]:
        """Returns the script's working folder, and the time by this machine's clock."""
        folder, now = Path.cwd(), time.time()
        self._supervisor = subprocess.Popen(
            [sys.executable, "-m", "reknit", "run", *arguments],
            env=os.environ | variables | {"PWD": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if has_one_stream else subprocess.PIPE,
            preexec_fn=_prepare_process,
        )
        pipes = {1: self._supervisor.stdout, 2: self._supervisor.stderr}
        self._pipes = {pipe.fileno(): descriptor for descriptor, pipe in pipes.items() if pipe}
        return folder, now

    def output(self) -> Output:
        """Waits briefly for some."""
        returncode = self._supervisor.poll()
        streams = {}
        for pipe in select.select(list(self._pipes), [], [], _WAIT_S if returncode is None else 0)[0]:
            if data := os.read(pipe, _PIPE_BYTES):
                streams[self._pipes[pipe]] = data
            else:
                del self._pipes[pipe]
        return Output(streams, None if streams else returncode)

    def send_signal(self, number: int) -> None:
        self._supervisor.send_signal(number)


def _prepare_process() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray blocks SIGINT.
    # Ray kills the actor when the driver ends. The supervisor's guard then ends the workers.
    signal_on_parent_death(signal.SIGKILL)
