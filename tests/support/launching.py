"""Starts real jobs for a test, and finds every process that belongs to them."""

import json
import os
import re
import subprocess
import sys
import textwrap
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
from support.devices import Device

ROOT = Path(__file__).parents[2]
SCRIPTS = Path(__file__).parent / "scripts"
REKNIT_RUN = [sys.executable, "-m", "reknit", "run"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
STOCK = Path(__file__).parent / "stock"
"""For the `PYTHONPATH` of a program that runs with stock DDP."""

_QUIET = {"USE_HUB_KERNELS": "NO", "HF_HUB_DISABLE_TELEMETRY": "1"}
"""transformers would fetch kernels from the Hub, and TRL would report to it."""
_PRELUDE = """\
import json, os, signal, subprocess, sys, time
from pathlib import Path
RANK = int(os.environ.get("RANK", -1))
def mark(name, text=""):
    Path(f".{name}.{os.getpid()}").write_text(str(text))
    os.rename(f".{name}.{os.getpid()}", name)
def wait_for(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.005)
def idle():
    mark(f"ready{RANK}", os.getpid())
    while True:
        time.sleep(0.02)
"""


def until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


class Job:
    def __init__(self, command, folder, env, **popen):
        self.folder, self._mark = folder, uuid.uuid4().hex
        self._out, self._err = (folder / f"{self._mark}.{name}" for name in ("out", "err"))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("REKNIT_", "PET_"))}
        inherited.pop("OMP_NUM_THREADS", None)
        env = inherited | _QUIET | {"CUDA_VISIBLE_DEVICES": "", "TEST_JOB": self._mark} | env
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                cwd=folder,
                env={name: value for name, value in env.items() if value is not None},
                **{"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "start_new_session": True} | popen,
            )

    @property
    def stdout(self):
        return self._out.read_bytes().decode(errors="surrogateescape")

    @property
    def stderr(self):
        return self._err.read_bytes().decode(errors="surrogateescape")

    def wait(self):
        """The exit status. No process may outlast the command."""
        status = self.process.wait(200)
        assert self.processes() == []
        return status

    def succeed(self):
        assert self.wait() == 0, (self.process.returncode, self.stderr)
        return self

    def signal(self, number):
        self.process.send_signal(number)

    def marks(self, *names):
        until(lambda: all((self.folder / name).exists() for name in names) or self.process.poll() is not None)
        assert all((self.folder / name).exists() for name in names), self.stderr
        return [(self.folder / name).read_text() for name in names]

    def ready(self, count):
        """The pids of the workers, once each has called `idle`."""
        return [int(pid) for pid in self.marks(*(f"ready{rank}" for rank in range(count)))]

    def events(self, kind=None):
        lines = [line for log in self.folder.glob("**/events*.jsonl") for line in log.read_text().split("\n")[:-1]]
        return [event for event in map(json.loads, lines) if kind in (None, event["kind"])]

    @property
    def warnings(self):
        """But for the advice on a batch that divides badly, which most of the tests' small jobs get."""
        return [each for each in re.findall(r"reknit: warning: (.*)", self.stderr) if " micro-batches for " not in each]

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_JOB") == self._mark:
                    found.append(process)
        return found

    def end(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.communicate()


class Launcher:
    def __init__(self, folder, device=None):
        self.folder, self.device, self.jobs = folder, device or Device(), []

    def script(self, source, name="script.py"):
        (self.folder / name).write_text(_PRELUDE + textwrap.dedent(source))
        return name

    def start(self, *command, env=None, **popen):
        env = {"FAKE_NCCL_FOLDER": str(self.folder)} | self.device.environment | (env or {})
        self.jobs.append(Job(command, self.folder, env, **popen))
        return self.jobs[-1]

    def __call__(self, flags, source, *arguments, **options):
        """`reknit run`, with a script that is given as a path or as text."""
        script = source if isinstance(source, Path) else self.script(source)
        return self.start(*REKNIT_RUN, *f"{self.device.flags} {flags}".split(), script, *arguments, **options)

    def close(self):
        for job in self.jobs:
            job.end()


def untagged(output):
    return sorted(line.partition("] ")[2] for line in output.splitlines())
