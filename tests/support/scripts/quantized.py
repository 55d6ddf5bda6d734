"""Trains adapters on a quantized base."""

import stand_in_extras  # noqa: F401 isort: skip

import low_bit
import torch
from faults import OPTIONS, WORKER, Faults

import reknit
from reknit.training import failpoints
from reknit.training.state.checksums import checksum

job = reknit.init(exact=True, save_frozen=OPTIONS.get("save_frozen", True))
faults, width = Faults(job), OPTIONS.get("width", 64)
data = torch.randn(48, width)
if WORKER:  # As in a script without a seed.
    torch.manual_seed(WORKER)
model = low_bit.build(OPTIONS["base"], width, WORKER if OPTIONS.get("other_bases") else 0, job.device)
optimizer = low_bit.optimizer_for(model, OPTIONS["optimizer"])
job.track(model=model, optimizer=optimizer)
if OPTIONS.get("shard"):
    job.shard(optimizer)
copied = []
failpoints.handlers.append(lambda point, each: point is failpoints.Failpoint.TRANSFER and copied.append(each.nbytes))

steps = job.steps(data, micro_batch_size=2, micro_batches_per_step=OPTIONS.get("batch", 4), max_steps=8)
for step in faults.steps(steps):
    share = 0
    if OPTIONS.get("evaluates_above"):
        with torch.no_grad():
            model(data[:2].to(job.device))
    for x in step:
        faults.at("forward")
        step.backward(model(x).square().mean())
        share += 1
    optimizer.step()
    states = [] if OPTIONS.get("shard") else optimizer.state.values()
    paged = sum(getattr(each, "is_paged", False) for state in states for each in state.values())
    blocks = len(optimizer.page_mng.paged_tensors) if paged else 0
    faults.write_row(step, share=share, copied=sum(copied), paged=paged, blocks=blocks)

if job.is_lead:
    torch.save({"model": checksum(model.state_dict()), "optimizer": checksum(optimizer.state_dict())}, "result.pt")
