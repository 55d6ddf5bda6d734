"""Trains slowly until it is stopped, or quickly for the number of steps given, keeping each step's weights."""

import sys
import time
from pathlib import Path

import torch

import reknit

steps = int(sys.argv[1]) if sys.argv[1:] else None
job = reknit.init(exact=True, allow={"untracked"} if steps else ())
while Path("hold").exists():
    time.sleep(0.01)
if Path("break").exists():
    sys.exit(3)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
job.track(model=model, optimizer=optimizer)
data = torch.linspace(-1, 1, 400).reshape(100, 4).sin()
history = []

for step in job.steps(data, global_batch_size=8, micro_batch_size=2, max_steps=steps or 10**6):
    for x in step:
        step.backward((model(x) - x[:, :1] ** 2).square().mean())
    optimizer.step()
    if steps:
        history.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
    else:
        time.sleep(0.02)
torch.save(history, "history.pt")
