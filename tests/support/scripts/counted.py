"""Counts, on the stand-in device, what a step of a model with 53 BatchNorm layers asks of the GPU."""

import json
from pathlib import Path

import fake_cuda
import fake_nccl
import torch
from faults import OPTIONS
from torch import nn
from torch.utils.data import TensorDataset

import reknit
from reknit.training.rounds.audit import Auditor


def counters():
    return {
        "operations": fake_cuda.state.operations,
        "syncs": fake_cuda.state.syncs,
        "collectives": len(fake_nccl.collectives),
    }


def since(before):
    return {name: count - before[name] for name, count in counters().items()}


job = reknit.init(exact=OPTIONS["exact"])
Auditor.is_due = lambda *_, **__: False
layers = (layer for _ in range(53) for layer in (nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8)))
model = nn.Sequential(*layers).to(job.device)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)  # As few launches as there can be.
data, counts = torch.randn(64, 8), {}

for _ in range(3):
    before = counters()
    optimizer.zero_grad()
    model(data[:4].to(job.device, non_blocking=True)).mean().backward()
    optimizer.step()
    counts["plain"] = since(before)

job.track(model=model, optimizer=optimizer, state={"sums": [torch.ones(3, device=job.device) for _ in range(5)]})
batch = OPTIONS.get("micro_batches", OPTIONS["workers"]) * 4
before = counters()
for step in job.steps(TensorDataset(data), global_batch_size=batch, micro_batch_size=4, max_steps=3):
    for (x,) in step:
        step.backward(model(x).mean())
    optimizer.step()
    counts["step" if step.number == 3 else "review"], before = since(before), counters()
    auditor = job._loop._parts.auditor

before = counters()
auditor.checksums()
counts["audit"] = since(before)
if job.is_lead:
    Path("counts.json").write_text(json.dumps(counts))
