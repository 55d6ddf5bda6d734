"""What the checks for mistakes in a script cost."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator

from bench.job import ROOT
from bench.rows import Row, Target
from bench.turns import Series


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
