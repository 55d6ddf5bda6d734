"""What the checks for mistakes in a script, and for wrong arithmetic, cost."""

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator

from bench import systems
from bench.job import ROOT
from bench.rows import Row, Target
from bench.settings import Settings
from bench.turns import Series

_WARM_STEPS = 4


def checks(runs: int = 256) -> Iterator[Row]:
    """The checks' share of the steps of the 10M-parameter transformer, on one CPU worker. A run is a step."""
    command = [sys.executable, "-m", "bench.workers.time_checks", str(runs)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    lines = subprocess.check_output(command, cwd=ROOT, env=environment).splitlines()
    steps, spent = zip(*map(json.loads, lines), strict=True)
    shares = [100 * part / whole for part, whole in zip(spent, steps, strict=True)]
    yield Row("checks in one step", Series("reknit", shares), "%", note=f"at most {max(shares):.1f}")
    in_all = Series("reknit", [100 * sum(spent) / sum(steps)])
    yield Row(f"checks in the first {runs} steps", in_all, "%", target=Target(1.0, absolute=True))


def verify(runs: int = 30) -> Iterator[Row]:
    """A verified step of that transformer against the step before it, on two workers. A run is such a pair."""
    with systems.reknit(Settings("B", workers=2, exact=True, verify_every=2)) as job:
        for pairs in range(runs + 1):
            steps = job.full_steps(2 * pairs + _WARM_STEPS, since=0)
    seconds = {later.step: later.time - earlier.time for earlier, later in itertools.pairwise(steps)}
    verified = [step for step in seconds if step % 2 == 0 and step > _WARM_STEPS]
    own, peer = ([1000 * seconds[step - back] for step in verified] for back in (0, 1))
    yield Row("step B", Series("reknit, verified", own), "ms", Series("the step before", peer), paired=True)
    extra = Series("reknit", [each / other - 1 for each, other in zip(own, peer, strict=True)])
    yield Row("the same cost spread over 100 steps", extra, "%", target=Target(1.5, absolute=True))
