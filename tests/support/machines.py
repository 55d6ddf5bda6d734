"""Jobs of several nodes, each a real `reknit run`."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import uuid
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil
from support.servers import wait_until

from reknit.core.events import Event, Kind

HEARTBEAT_TIMEOUT_S = 3
HEAL = Path(__file__).parent / "scripts" / "heal.py"
PLAIN = HEAL.with_name("plain.py")
_ENVIRONMENT = {"OMP_NUM_THREADS": "1"}


class Step(NamedTuple):
    number: int
    world_size: int
    pid: int
    weights: str


class Reference:
    """An undisturbed run in one plain process, which goes as far as it is asked to."""

    def __init__(self, folder, *arguments):
        command, environment = [sys.executable, HEAL, "--reference", *arguments], os.environ | _ENVIRONMENT
        self._process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)
        self._weights = []

    def weights(self, step):
        while len(self._weights) < step:
            self._weights.append(self._process.stdout.readline().split()[-1])
        return self._weights[step - 1]

    def close(self):
        self._process.kill()
        self._process.communicate()


class Node:
    def __init__(self, job, name, command, run_dir, environment):
        self.name, self._job, self.run_dir = name, job, job.folder / run_dir
        self._log = job.folder / f"{name}.out"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, cwd=job.folder, env=environment, stdout=log, stderr=log)
        self._frozen = []

    @property
    def output(self):
        return self._log.read_text()

    def events(self, kind):
        log = self.run_dir / f"events.{self.name}.jsonl"
        lines = log.read_bytes().split(b"\n")[:-1] if log.exists() else []
        return [event for line in lines if (event := msgspec.json.decode(line, type=Event)).kind is kind]

    def steps(self):
        found = re.findall(r"step (\d+) (\d+) (\d+) (\w{16})\n", self.output)
        return [Step(int(number), int(size), int(pid), weights) for number, size, pid, weights in found]

    def says(self, pattern, times=1):
        self._job.wait_until(lambda: len(re.findall(pattern, self.output)) >= times, f"{self.name} says {pattern!r}")

    def exits(self, status):
        self._job.wait_until(lambda: self.process.poll() is not None, f"{self.name} exits")
        assert self.process.returncode == status, self._job.transcript()

    def freeze(self):
        """Stop the supervisor and all that it has started, as if the machine had stalled."""
        with contextlib.suppress(psutil.NoSuchProcess):
            supervisor = psutil.Process(self.process.pid)
            supervisor.suspend()
            self._frozen = [supervisor, *supervisor.children(recursive=True)]
        self._signal_frozen(signal.SIGSTOP)

    def thaw(self):
        self._signal_frozen(signal.SIGCONT)

    def kill(self):
        if self.process.poll() is None:
            self.freeze()
            self._signal_frozen(signal.SIGKILL)
            self.process.wait()

    def _signal_frozen(self, number):
        for process in self._frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


class Job:
    def __init__(self, folder):
        self.folder = folder
        self.flags = ["--rdzv-id", str(uuid.uuid4()), "--heartbeat-timeout", str(HEARTBEAT_TIMEOUT_S)]
        self.environment = dict(_ENVIRONMENT)
        self.nodes = []

    def use(self, flags):
        self.flags += flags.split()

    def start(self, name, script, flags="", arguments="", *, run_dir="run", prefix=(), **environment):
        own = ["--node-name", name, "--run-dir", run_dir, *flags.split()]
        if script == HEAL:
            own += ["--start-method", "forkserver"]
        command = [*prefix, sys.executable, "-m", "reknit", "run", *self.flags, *own, script, *arguments.split()]
        self.nodes.append(Node(self, name, command, run_dir, os.environ | self.environment | environment))
        return self.nodes[-1]

    def trains(self, nodes, world_size):
        """Wait until each of `nodes` has taken new steps in a world of this size."""
        before = {node: len(node.steps()) for node in nodes}

        def has_stepped(node):
            return [step.world_size for step in node.steps()[before[node] :][-5:]] == [world_size] * 5

        self.wait_until(lambda: all(map(has_stepped, nodes)), f"{world_size} workers train")

    def finish(self, nodes):
        (self.folder / "finish").touch()
        for node in nodes:
            node.exits(0)

    def check_against(self, reference):
        """Every step of every worker, the evicted ones too, left the weights that the undisturbed run has there."""
        steps = [step for node in self.nodes for step in node.steps()]
        assert {step.number for step in steps} == set(range(1, max(steps).number + 1))
        assert [step for step in steps if step.weights != reference.weights(step.number)] == []

    def lost_nodes(self, witness):
        return [event.node for event in witness.events(Kind.NODE_LOST)]

    def wait_until(self, condition, what):
        def is_decided():
            return all(node.process.poll() is not None for node in self.nodes) or condition()

        wait_until(is_decided, lambda: f"{what}\n{self.transcript()}")
        assert condition(), f"every node has exited before {what}\n{self.transcript()}"

    def transcript(self):
        outputs = (re.sub(r"(?m)(^.*step \d+ \d+ \d+ \w{16}\n)+", r"...\1", node.output) for node in self.nodes)
        return "\n".join(f"--- {node.name}\n{output}" for node, output in zip(self.nodes, outputs, strict=True))

    def close(self):
        for node in self.nodes:
            node.kill()
