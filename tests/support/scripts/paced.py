"""A job in which a worker can be slow, and whose `habit` uses the weights where a hidden join does not expect it."""

import hashlib
import time

import torch
from faults import OPTIONS, WORKER, Faults
from torch import nn
from torch.utils.checkpoint import checkpoint

import reknit
from reknit.training import failpoints

job = reknit.init(exact=OPTIONS.get("exact", True), verify_every=OPTIONS.get("verify_every"))
faults, habit, width = Faults(job), OPTIONS.get("habit"), OPTIONS.get("width", 16)
data = torch.randn(96, width)
model = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 1)).to(job.device)
if habit == "frozen base":
    model[:3].requires_grad_(False)
    model[2].weight[1, 1] += WORKER  # Only a checksum of the whole tensor shows this.
first = model[0].weight.detach().clone()
optimizer, notes = torch.optim.AdamW(model.parameters(), lr=0.01), {}
job.track(model=model, optimizer=optimizer, notes=notes)
seen = {"copied": 0, "early": 0}


def note(point, subject):
    if point is failpoints.Failpoint.TRANSFER:
        seen["copied"] += subject.nbytes


def loss_of(x):
    if habit == "reentrant":  # The first layer gets a gradient twice, in two nested backward passes.
        for _ in range(2):
            x = checkpoint(model[0], x.requires_grad_() if x.is_leaf else x, use_reentrant=True)
    return model(x).square().mean()


def run_pass(step):
    for x in step:
        faults.at("forward")
        time.sleep(OPTIONS.get("seconds", 0) * (4 if [WORKER, step.number] in OPTIONS.get("slow", []) else 1))
        seen["last"] = x[0, 0].item()
        step.backward(
            loss_of(x) + (model[0].weight - anchor).square().sum(),
            weight=0 if habit == "skips" and x[0, 0] > 0.5 else None,
        )
        seen["early"] += getattr(job._loop._parts.gradients, "_launched", 0)
        seen["share"] += 1


failpoints.handlers.append(note)
source = reknit.Shards(range(4), lambda at: iter(data[at::4])) if habit == "stream" else data
batch = (
    {"micro_batches_per_worker": 1} if habit == "per worker" else {"micro_batches_per_step": OPTIONS.get("batch", 6)}
)
steps = job.steps(source, micro_batch_size=2, max_steps=OPTIONS.get("steps", 16), **batch)
for step in faults.steps(steps):
    seen["share"] = seen["early"] = 0
    anchor = model[0].weight.detach().clone()  # A joiner has no weights yet, so this must not reach any gradient.
    if habit == "branches above" and faults.is_hiding and model[0].weight.ne(first).any():
        job.evaluate(data, lambda x: {"loss": loss_of(x)}, micro_batch_size=8)
    elif habit == "writes above":
        model[0].weight.data.mul_(0.99)
    elif habit == "reads above":
        notes["norm"] = model[0].weight.norm().item()
    elif habit == "evaluates above" and (faults.is_hiding or step.number == 16):  # Or a join could begin mid-step.
        notes["score"] = job.evaluate(data, lambda x: {"loss": loss_of(x)}, micro_batch_size=8)["loss"]
    run_pass(step)
    optimizer.step()
    if habit == "two passes":
        run_pass(step)
        optimizer.step()
    elif habit == "checkpoints":
        job.checkpoint()
    elif habit == "needs a share":
        print(seen["last"])
    faults.write_row(step, loss=step.loss, samples=step.samples, **seen)

if job.is_lead:
    weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
    torch.save({"hash": hashlib.sha256(weights).hexdigest(), "notes": notes}, "result.pt")
