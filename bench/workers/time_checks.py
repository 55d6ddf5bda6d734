"""Trains alone for a number of steps, and prints the seconds of each step and of the checks in it."""

import inspect
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import TensorDataset

import reknit
from bench.workers.work import WORK, make_optimizer
from reknit.training.checks.agreement import Agreement
from reknit.training.checks.forward_writes import ForwardWrites
from reknit.training.checks.untracked import UntrackedState
from reknit.training.checks.usage import UsageChecks
from reknit.training.data.changes import DatasetChanges
from reknit.training.state.structure import Structure


class Stopwatch:
    def __init__(self) -> None:
        self.seconds, self._is_running = 0.0, False

    def watch(self, owner: Any, name: str) -> None:
        function: Callable[..., Any] = getattr(owner, name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._is_running:  # One check has called another.
                return function(*args, **kwargs)
            self._is_running, began = True, time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self._is_running, self.seconds = False, self.seconds + time.perf_counter() - began

        setattr(owner, name, timed)


def main() -> None:
    checks = Stopwatch()
    for kind in (Agreement, UntrackedState, UsageChecks, ForwardWrites, DatasetChanges, Structure):
        for name, each in list(vars(kind).items()):
            if inspect.isfunction(each) and not name.startswith("_"):
                checks.watch(kind, name)

    job, work = reknit.init(), WORK["B"]
    optimizer = make_optimizer(model := work.model())
    job.track(model=model, optimizer=optimizer)
    size = work.micro_batch_size
    batch = {"micro_batch_size": size, "global_batch_size": size * work.micro_batches_per_worker}
    began = time.perf_counter()
    for step in job.steps(TensorDataset(*work.data()), max_steps=int(sys.argv[1]) + 1, **batch):
        # The checks of a step end only when the next one begins.
        if step.number > 1:
            print(json.dumps([time.perf_counter() - began, checks.seconds]))
        began, checks.seconds = time.perf_counter(), 0.0
        for inputs, targets in step:
            step.backward(torch.nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten()))
        optimizer.step()


if __name__ == "__main__":
    main()
