"""What only a GPU has: buckets that take several of NCCL's algorithms, and state of every kind on the device."""

import hashlib
import os
import sys

import torch
from faults import OPTIONS, WORKER, Faults
from torch import nn
from torch.utils.data import TensorDataset

import reknit
from reknit.training import failpoints
from reknit.training.comm.nccl import Nccl
from reknit.training.failpoints import Failpoint
from reknit.training.rounds import transfer

seen = {"communicators": 0, "state over gloo": 0}


@failpoints.handlers.append
def count(point, subject):
    if point is Failpoint.CONNECT:
        seen["communicators"] += isinstance(subject, Nccl)
    elif point is Failpoint.TRANSFER:
        seen["state over gloo"] += 0 if subject.is_cuda else subject.nbytes


transfer._CHUNK_BYTES = 300_001  # So that chunks end in the middle of tensors, and of their elements.
if OPTIONS.get("on gpu 1") and os.environ.get("REKNIT_DEVICE") == "cuda:1":
    exec(OPTIONS["on gpu 1"])

job = reknit.init(exact=OPTIONS.get("exact", True), **OPTIONS.get("init", {}))
faults = Faults(job)
exec(OPTIONS.get("after init", ""))
data = TensorDataset(torch.randn(200, 16), torch.randn(200, 1))
model = nn.Sequential(nn.Linear(16, 600), nn.BatchNorm1d(600), nn.Dropout(), nn.Linear(600, 600), nn.Linear(600, 1))
model[3].weight.data = model[3].weight.data.T  # Dense, but not contiguous.
rate = torch.tensor(1e-3, device=job.device)
optimizer = torch.optim.AdamW(model.to(job.device).parameters(), rate, fused=True)
scaler = torch.amp.GradScaler(init_scale=8, growth_interval=5)
state = {"begun": torch.zeros(3, device=job.device), "empty": torch.zeros(0, device=job.device)}
job.track(model=model, optimizer=optimizer, scaler=scaler, state=state)
if OPTIONS.get("compile"):  # Triton cannot make kernels for the stand-in.
    model.compile(backend="aot_eager" if "fake_cuda" in sys.modules else "inductor")
torch.cuda.reset_peak_memory_stats()

for step in faults.steps(job.steps(data, global_batch_size=48, micro_batch_size=4, max_steps=20)):
    arrival = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with torch.no_grad():  # A joiner that arrives at the inner loop runs this again, and reknit must undo that.
        state["begun"] += 1
        model[0].bias.mul_(0.9)
    for number, (x, y) in enumerate(step, 1):
        faults.at("last forward" if number * job.world_size == 12 else "forward")
        with torch.autocast("cuda", torch.bfloat16, enabled=bool(OPTIONS.get("bfloat16"))):
            loss = (model(x) - y).square().mean()
        step.backward(loss, scaler=scaler)
        faults.at("last backward" if number * job.world_size == 12 else "backward")
        if OPTIONS.get("synchronize") in (True, [WORKER]):
            torch.cuda.synchronize()
    scaler.step(optimizer)
    scaler.update()
    if step.number == OPTIONS.get("best"):
        job.checkpoint("best")
    devices = {tensor.device.type for tensor in (optimizer.param_groups[0]["lr"], *state.values())}
    peak = torch.cuda.max_memory_allocated()
    faults.write_row(step, loss=step.loss, devices=sorted(devices), arrival=arrival, peak=peak, **seen)

exec(OPTIONS.get("after the loop", ""))
if job.is_lead:
    weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
    result = {
        "hash": hashlib.sha256(weights).hexdigest(),
        "begun": state["begun"].tolist(),
        "scale": scaler.get_scale(),
    }
    torch.save(result, "result.pt")
print(f"worker {WORKER} made {seen['communicators']} communicators")
