"""A model with dropout and BatchNorm, on data with random augmentation, and a check of which samples count."""

import hashlib
import multiprocessing
import random

import numpy as np
import torch
from faults import OPTIONS, Faults
from torch import nn

import reknit

SAMPLES = 103


class Augmented:
    def __init__(self):
        self.inputs = torch.randn(SAMPLES, 8)

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        noise = torch.randn(8) * random.random() + np.random.rand()
        return index, self.inputs[index] + noise / 10, int(self.inputs[index].sum() > 0)


def read_shard(indices):
    for index in indices:
        yield dataset[index]


job = reknit.init(seed=7, exact=OPTIONS.get("exact", True), **OPTIONS.get("init", {}))
faults = Faults(job)
dataset = Augmented()
model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 2))
# The gradient of `job_store` says how often each sample went into the step that was committed.
job_store = nn.Embedding(SAMPLES, 1).to(job.device)
optimizer = torch.optim.AdamW(model.to(job.device).parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
counts = {"before": 0, "after": 0}
job.track(model=model, job_store=job_store, optimizer=optimizer, scheduler=scheduler, counts=counts)

source = dataset
if OPTIONS.get("stream"):
    source = reknit.Shards([range(40), range(40, 40), range(40, 48), range(48, 78), range(78, 100)], read_shard)
settings = {"global_batch_size": 28, "micro_batch_size": 4, "epochs": 15} | OPTIONS.get("steps", {})

for step in faults.steps(job.steps(source, **settings)):
    counts["before"] += 1
    for indices, x, y in step:
        faults.at("forward")
        noise = torch.rand(2 * len(x), 8, device=job.device) / 10
        loss = nn.functional.cross_entropy(model(x.repeat(2, 1) + noise), y.repeat(2))
        step.backward(loss + job_store(indices).mean())
        faults.at("backward")
    optimizer.step()
    scheduler.step()
    counts["after"] += 1 + random.randrange(100)
    used = (job_store.weight.grad[:, 0] * step.samples).round().int().tolist()
    samples = [index for index, times in enumerate(used) for _ in range(times)]
    validation = None
    if step.ends_epoch:

        def measure(batch):
            faults.at("evaluate")
            return {"loss": nn.functional.cross_entropy(model(batch[1]), batch[2])}

        validation = job.evaluate(dataset, measure, micro_batch_size=10)
    children = [child.pid for child in multiprocessing.active_children()]
    faults.write_row(step, samples=samples, loss=step.loss, epoch=step.epoch, validation=validation, children=children)

faults.step = None
faults.at("after loop")
if job.is_lead:
    weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
    torch.save({"hash": hashlib.sha256(weights).hexdigest(), "counts": counts, "draw": random.random()}, "result.pt")
