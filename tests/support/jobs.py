"""Runs the scripts in `scripts/` as real jobs, with faults."""

import json
import os
import sys

import torch
from support.launching import REKNIT_RUN, SCRIPTS, until

PROOF = 1
"""The micro-batch with which a joiner proves itself."""


def fault(action, point, step=None, **who):
    """See `scripts/faults.py`."""
    return {"action": action, "point": point, "step": step, **who}


class Run:
    """A job, and what its script has written down."""

    def __init__(self, job, faults):
        self.job, self.folder, self._faults = job, job.folder, faults

    def __getattr__(self, name):
        return getattr(self.job, name)

    def succeed(self):
        return self.end_with(0)

    def end_with(self, status):
        assert self.job.wait() == status, self.job.stderr
        unfired = [each for number, each in enumerate(self._faults) if not (self.folder / f"fired{number}").exists()]
        assert not unfired, self.job.stderr
        return self

    def await_event(self, kind, count=1):
        until(lambda: len(self.job.events(kind)) >= count or self.job.process.poll() is not None)
        assert len(self.job.events(kind)) >= count, self.job.stderr

    def await_step(self, number):
        until(lambda: any(row["step"] >= number for row in self.rows()) or self.job.process.poll() is not None)

    @property
    def result(self):
        return torch.load(self.folder / "result.pt", map_location="cpu", weights_only=True)

    def rows(self):
        """One for each step on each member."""
        files = sorted(self.folder.glob("rows-*"))
        return [json.loads(line) for file in files for line in file.read_text().split("\n")[:-1]]

    def by_step(self, key):
        """What the members saw in each step, on which they must all agree."""
        seen = {}
        for row in self.rows():
            assert seen.setdefault(row["step"], row[key]) == row[key], f"members disagree on {key}: {row}"
        return dict(sorted(seen.items()))

    def failures(self):
        return [(event["cause"], event["worker"]) for event in self.job.events("worker_lost")]


class Jobs:
    def __init__(self, launcher):
        self.launcher, self.folder, self.device = launcher, launcher.folder, launcher.device
        self.environment = {"HF_HUB_OFFLINE": "1"}

    def __call__(self, script, workers, flags="", faults=(), **options):
        """`options` reach the script as `faults.OPTIONS`."""
        launch = (
            f"--nproc-per-node {workers} --start-method forkserver --run-dir run {self.device.flags} {flags}".split()
        )
        return self._start([*REKNIT_RUN, *launch], script, faults, {"workers": workers} | options)

    def alone(self, script, faults=(), **options):
        return self._start([sys.executable], script, faults, {"workers": 1} | options)

    def _start(self, command, script, faults, options):
        for old in self.folder.glob("fired*"):
            old.unlink()
        path = SCRIPTS / f"{script}.py" if script.isidentifier() else self.launcher.script(script)
        inherited = self.device.environment.get("PYTHONPATH") or os.environ.get("PYTHONPATH")
        env = {"FAULTS": json.dumps(faults), "OPTIONS": json.dumps(options)}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SCRIPTS), inherited]))
        return Run(self.launcher.start(*command, path, env=env | self.environment), faults)
