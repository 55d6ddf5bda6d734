"""One run of the demo's script, started, watched and steered as a user would: by the commands and the event log."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from reknit.errors import ReknitError

HEARTBEAT_TIMEOUT_S = 1.0

_REKNIT = [sys.executable, "-m", "reknit"]


class Run:
    def __init__(self, folder: Path, workers: int, text_file: Path, steps: int) -> None:
        self.folder = folder
        self.step, self.loss = 0, float("nan")
        self.members: list[dict[str, Any]] = []
        self._unread = ""
        folder.mkdir()
        (folder / "events.jsonl").touch()
        self._log = (folder / "events.jsonl").open(encoding="utf-8")
        flags = f"--nproc-per-node {workers} --start-method forkserver --heartbeat-timeout {HEARTBEAT_TIMEOUT_S}"
        script = ["-m", "reknit.demo.train", str(text_file), str(steps), str(folder / "result.json")]
        # The demo runs on the CPU, so that any machine has room for all of its workers.
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        with (folder / "output.txt").open("w") as output:
            command = [*_REKNIT, "run", *flags.split(), "--run-dir", str(folder), *script]
            self._process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        self._commands: list[subprocess.Popen[bytes]] = []

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def new_events(self) -> list[dict[str, Any]]:
        *lines, self._unread = (self._unread + self._log.read()).split("\n")
        events = [json.loads(line) for line in lines]
        for event in events:
            if event["kind"] == "steps":
                self.step, _, _, self.loss, *_ = event["steps"][-1]
            elif event["kind"] == "roster":
                self.members = [worker for worker in event["workers"] if worker["state"] == "active"]
        return events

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
