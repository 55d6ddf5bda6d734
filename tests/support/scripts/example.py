"""Runs one of the examples as it is, with faults."""

import runpy
import sys

from faults import OPTIONS, Faults
from torch.optim.optimizer import register_optimizer_step_post_hook

import reknit

init = reknit.init


def init_with_faults(**options):
    job = init(**options)
    faults = Faults(job)

    def after_step(*_):
        faults.step = job._worker.progress.step + 1
        faults.await_replacement()

    register_optimizer_step_post_hook(after_step)
    return job


reknit.init, sys.argv = init_with_faults, OPTIONS["command"]
runpy.run_path(sys.argv[0], run_name="__main__")
