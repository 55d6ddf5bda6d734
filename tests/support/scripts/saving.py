"""A job of one or two loops with named checkpoints, whose writes can be slow or fail.

For faults, loop 2 counts from 101. `train` also runs in a test's own process, for the undisturbed states.
"""

import errno
import random
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
from torch import nn

import reknit

STEPS, BEST = 12, (3, 8)


def train(job, loops, after_step, shard=None, ending=None, before_step=lambda loop, number: None):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 8), nn.Linear(8, 1))
    optimizer, data = torch.optim.AdamW(model.parameters(), 0.05), torch.randn(48, 4)
    job.track(model=model, optimizer=optimizer)
    if shard:
        job.shard({"model": model, "optimizer": optimizer}[shard])
    for loop in range(1, loops + 1):
        leaves = ending if loop == loops else None
        steps = job.steps(data, global_batch_size=12, micro_batch_size=2, max_steps=STEPS + 5 * bool(leaves))
        named = iter(steps) if leaves == "hidden break" else enumerate(steps) if leaves == "unseen break" else None
        for step in named or steps:
            step = step[1] if leaves == "unseen break" else step
            before_step(loop, step.number)
            for x in step:
                step.backward(model(x).square().mean())
            optimizer.step()
            if step.number in BEST:
                job.checkpoint("best")
            after_step(loop, step.number, {"model": model, "optimizer": optimizer})
            if leaves and step.number >= STEPS:
                if leaves.startswith("exit"):
                    raise SystemExit(int(leaves[-1]))
                break
        if leaves == "hidden break" and not shard:
            model[0].weight.data.zero_()  # The checkpoint must not have what the script does after its loop.


def main():
    from faults import OPTIONS, Faults

    from reknit.training import failpoints
    from reknit.training.checkpoints import backlog, lease

    backlog._FINAL_PAUSES_S, backlog._FIRST_PAUSE_S, lease._BEAT_S = (0.1,), 0.05, 0.3
    every = OPTIONS.get("every", 4)
    init = {"checkpoint_every": every if isinstance(every, int) else timedelta(seconds=every)} | OPTIONS.get("init", {})
    job = reknit.init(exact=True, **init)
    faults = Faults(job)

    def disturb(point, _):
        if point in (failpoints.Failpoint.SAVE, failpoints.Failpoint.SAVE_PART):
            if faults.step in OPTIONS.get("outage", ()):
                raise OSError(errno.EIO, "the store is down")
            time.sleep(random.SystemRandom().uniform(0, OPTIONS.get("write_s", 0)))

    def before_step(loop, number):
        faults.step = 100 * (loop - 1) + number
        faults.at("before step")

    def after_step(loop, number, parts):
        with Path("rows").open("a") as file:
            print(loop, number, file=file)
        time.sleep(OPTIONS.get("step_s", 0))
        faults.at("after step")
        if OPTIONS.get("awaits_replacements") and number < STEPS - 1:
            faults.await_replacement()

    failpoints.handlers.append(disturb)
    train(job, OPTIONS.get("loops", 1), after_step, OPTIONS.get("shard"), OPTIONS.get("ending"), before_step)


if __name__ == "__main__":
    sys.exit(main())
