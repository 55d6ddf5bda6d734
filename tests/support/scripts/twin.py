"""One model, trained by DistributedDataParallel or by reknit. It is large enough for several buckets."""

import os

import torch
import torch.distributed as dist
from faults import OPTIONS
from torch import nn
from torch.utils.data import TensorDataset

import reknit
from reknit.training import failpoints
from reknit.training.failpoints import Failpoint

torch.manual_seed(0)
inputs, targets = torch.randn(240, 16), torch.randn(240, 4)
model = nn.Sequential(nn.Linear(16, 600), nn.BatchNorm1d(600), nn.Tanh(), nn.Linear(600, 600), nn.Linear(600, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
timeline = []

if OPTIONS["ddp"]:
    dist.init_process_group("gloo")
    wrapped = nn.parallel.DistributedDataParallel(model)
    for start in range(8 * dist.get_rank(), 240, 24):
        optimizer.zero_grad()
        nn.functional.mse_loss(wrapped(inputs[start : start + 8]), targets[start : start + 8]).backward()
        optimizer.step()
    dist.destroy_process_group()
else:
    failpoints.handlers.append(lambda point, _: point is Failpoint.ALL_REDUCE and timeline.append("bucket"))
    model[0].weight.register_hook(lambda _: timeline.append("first layer"))
    job = reknit.init()
    job.track(model=model, optimizer=optimizer)
    data = TensorDataset(inputs, targets)
    for step in job.steps(data, global_batch_size=24, micro_batch_size=8, epochs=1, shuffle=False):
        for x, y in step:
            step.backward(nn.functional.mse_loss(model(x), y))
        optimizer.step()

if os.environ["RANK"] == "0":
    torch.save({"weights": model.state_dict(), "timeline": timeline}, "result.pt")
