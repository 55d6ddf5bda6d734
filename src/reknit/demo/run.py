"""One run of the demo's script. It is controlled as a user would do it: with commands and the event log."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from reknit.errors import ReknitError
from reknit.supervisor.devices import plan_devices
from reknit.system.lines import LineBuffer

MAX_WORKERS = 4

_REKNIT = [sys.executable, "-m", "reknit"]


class Hardware(NamedTuple):
    gpus: int
    heartbeat_timeout_s: float
    steps: int
    """Enough steps for all the faults to be injected, one after another."""


def find_hardware() -> Hardware:
    """A GPU is slower to start than the CPU, and quicker to train."""
    if plan_devices(None, None).gpus:  # Importing torch takes seconds, so only if there is a sign of one.
        import torch

        if torch.cuda.is_available() and torch.distributed.is_nccl_available():
            return Hardware(min(torch.cuda.device_count(), MAX_WORKERS), 5.0, 1000)
    return Hardware(0, 1.0, 250)


class Run:
    def __init__(self, folder: Path, hardware: Hardware, workers: int, text_file: Path, steps: int) -> None:
        self.folder = folder
        self.step, self.loss = 0, float("nan")
        self.members: list[dict[str, Any]] = []
        self.is_recovering = False
        """From a fault or a join until the next committed step."""
        self._buffer = LineBuffer()
        folder.mkdir()
        (folder / "events.jsonl").touch()
        self._log = (folder / "events.jsonl").open("rb")
        flags = f"--nproc-per-node {workers} --max-workers {MAX_WORKERS} --start-method forkserver"
        flags += f" --heartbeat-timeout {hardware.heartbeat_timeout_s} --backend {'nccl' if hardware.gpus else 'gloo'}"
        script = ["-m", f"{__package__}.train", str(text_file), str(steps), str(folder)]
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | ({} if hardware.gpus else {"CUDA_VISIBLE_DEVICES": ""})
        with (folder / "output.txt").open("w") as output:
            command = [*_REKNIT, "run", *flags.split(), "--run-dir", str(folder), *script]
            self._process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        self._commands: list[subprocess.Popen[bytes]] = []

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def new_events(self) -> list[dict[str, Any]]:
        events = [json.loads(line) for line in self._buffer.feed(self._log.read())]
        for event in events:
            if event["kind"] == "steps":
                self.step, _, _, self.loss, *_ = event["steps"][-1]
            elif event["kind"] == "roster":
                self.members = [worker for worker in event["workers"] if worker["state"] == "active"]
            elif event["kind"] in ("worker_joined", "recovered"):
                self.is_recovering = event["kind"] == "worker_joined"
        return events

    def signal_member(self, number: signal.Signals, *, lead: bool) -> str:
        """Send a member a signal that it will not survive, and return its name."""
        worker = next(worker for worker in self.members if worker["is_lead"] == lead)
        os.kill(worker["pid"], number)
        self.members.remove(worker)
        self.is_recovering = True
        return f"{'the lead, ' if lead else ''}worker {worker['id']} (pid {worker['pid']})"

    def slow_down(self, is_slow: bool) -> None:
        """The script looks for this file. It keeps the steps from running out while a new worker starts."""
        if is_slow:
            (self.folder / "slow").touch()
        else:
            (self.folder / "slow").unlink(missing_ok=True)

    def command(self, name: str, *arguments: str) -> subprocess.Popen[bytes]:
        command = [*_REKNIT, name, str(self.folder), *arguments]
        self._commands.append(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        return self._commands[-1]

    def result(self) -> dict[str, str]:
        if self._process.wait():
            output = (self.folder / "output.txt").read_text(errors="replace").splitlines()
            raise ReknitError("\n".join([f"the run in {self.folder} failed:", *output[-20:]]))
        result: dict[str, str] = json.loads((self.folder / "result.json").read_text())
        return result

    def close(self) -> None:
        for process in (self._process, *self._commands):
            process.terminate()
            process.wait()
        self._log.close()
