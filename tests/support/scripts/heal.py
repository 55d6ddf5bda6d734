"""Trains until the file `finish` appears. `--reference` prints the hash of every step of an undisturbed run."""

import argparse
import atexit
import hashlib
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

import reknit

parser = argparse.ArgumentParser()
parser.add_argument("--reference", action="store_true")
parser.add_argument("--width", type=int, default=16)
parser.add_argument("--batch", type=int, default=24)
parser.add_argument("--shard", choices=["nothing", "optimizer", "model"], help="also hash outputs in place of weights")
options = parser.parse_args()


@atexit.register
def linger():
    while "LINGERS" in os.environ and Path("hold").exists():
        time.sleep(0.05)


def die_at_a_checkpoint(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".pt") and Path("fatal-read").exists():
        Path("fatal-read").unlink()
        os.kill(os.getpid(), signal.SIGKILL)


if "DIES_READING" in os.environ:
    sys.addaudithook(die_at_a_checkpoint)

job = reknit.init(seed=0, exact=True, checkpoint_every=50, keep_checkpoints=2)
data = torch.utils.data.TensorDataset(torch.randn(500, 8), torch.randn(500, 1))
model = nn.Sequential(nn.Linear(8, options.width), nn.Dropout(0.1), nn.Tanh(), nn.Linear(options.width, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
job.track(model=model, optimizer=optimizer)
if options.shard not in (None, "nothing"):
    job.shard(model if options.shard == "model" else optimizer)

for step in job.steps(data, global_batch_size=options.batch, micro_batch_size=4, max_steps=10**6):
    for x, y in step:
        if Path(f"die-{os.getpid()}").exists():
            os._exit(9)
        step.backward(nn.functional.mse_loss(model(x), y))
        step.record(finish=float(Path("finish").exists()))
    optimizer.step()
    tensors = [job.predict(data.tensors[0][:24], model, micro_batch_size=4)] if options.shard else model.parameters()
    weights = b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)
    print("step", step.number, job.world_size, os.getpid(), hashlib.sha256(weights).hexdigest()[:16], flush=True)
    if step.metrics["finish"]:
        break
    if not options.reference:
        time.sleep(1 if Path("hold").exists() else 0.03)  # Leaves the processor to the other nodes.

print("complete", flush=True)
