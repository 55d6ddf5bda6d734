"""What the jobs in this folder share. A release has saved each of them in `formats/`, so keep what they compute.

`python JOB.py FOLDER...` runs the job once in each folder, and leaves `result.pkl` there. A job resumes from the
folder's `checkpoints/`. With `--crash`, it fails soon after its first checkpoint, which is how the fixtures were made.
"""

import argparse
import copy
import multiprocessing
import os
import pickle
import sys
from collections import deque
from pathlib import Path

import numpy as np
import torch
from torch import nn

SAVED_STEP = 6
"""An epoch has four steps, so this one is in the middle of the second."""
EPOCHS = 3
OPTIONS = {"seed": 5, "exact": True, "checkpoint_dir": "checkpoints", "checkpoint_every": SAVED_STEP}

# These numbers are the same on every processor, so a resume has no reason to warn of other data.
INPUTS = (torch.arange(64).reshape(16, 4) * 7 % 17 - 8) / 8
TARGETS = INPUTS[:, :1] * INPUTS[:, 1:2]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))


def with_noise(inputs):
    """With noise, the result depends on the seeds of the steps."""
    return inputs + torch.rand_like(inputs) / 8


class Teacher:
    """The part of a callback that both frameworks share. Every attribute has an effect on `target`."""

    def __init__(self, layers):
        self.count = 0
        self.norms = []
        self.by_name = {"first": [], "last": []}
        self.totals = np.zeros(2, dtype=np.float32)
        self.recent = deque(maxlen=3)
        self.center = torch.zeros(1)
        self.average = copy.deepcopy(layers).requires_grad_(False)

    @torch.no_grad()
    def update(self, layers):
        first, last = layers[0].weight.mean().item(), layers[2].weight.mean().item()
        self.count += 1
        self.norms.append(layers[0].weight.norm().item())
        self.by_name["first"].append(first)
        self.by_name["last"].append(last)
        self.totals += [first, self.count / 16]
        self.recent.append(last + self.count / 8)
        self.center = (self.center + layers[2].bias + 1) / 2
        for average, weight in zip(self.average.parameters(), layers.parameters(), strict=True):
            average.lerp_(weight, 0.25)

    def target(self, inputs):
        numbers = [self.count, *self.norms, *self.by_name["first"], *self.by_name["last"], *self.totals, *self.recent]
        return self.average(inputs) + self.center + float(sum(numbers)) / 32

    def result(self):
        names = ("count", "norms", "by_name", "totals", "recent", "center")
        return {name: getattr(self, name) for name in names} | {"average": dict(self.average.state_dict())}


def main(train):
    """`train(after_step)` returns the job's final state, and calls `after_step` with the number of each step."""
    parser = argparse.ArgumentParser()
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--crash", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports as much again as torch itself.
    for folder in arguments.folders:
        # A process holds one job. Forking saves the seconds that it takes to import a framework again.
        process = multiprocessing.get_context("fork").Process(target=_run, args=(train, folder, arguments.crash))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(process.exitcode)


def _run(train, folder, crashes):
    trained = []

    def after_step(number):
        trained.append(number)
        if crashes and number > SAVED_STEP + 1:
            raise RuntimeError("the planned crash")

    os.chdir(folder)
    state = train(after_step)
    Path("result.pkl").write_bytes(pickle.dumps({"trained": trained, "state": state}))
