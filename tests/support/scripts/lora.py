"""Adapters on a frozen base. `OPTIONS["base"]` says how that is loaded: "meta", "mapped" or "random"."""

import contextlib
import hashlib
from pathlib import Path

import torch
import torch.nn.functional as F
from faults import OPTIONS, WORKER, Faults
from safetensors.torch import load_file, save_file
from torch import nn

import reknit

WORDS, WIDTH = 301, 24
FILE = Path("base.safetensors")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 53), nn.Linear(53, WIDTH)

    def add_adapter(self):
        self.a, self.b = nn.Parameter(torch.randn(WIDTH, 2)), nn.Parameter(torch.zeros(2, WIDTH))

    def forward(self, x):
        return x + self.down(self.up(x).relu()) + (x.float() @ self.a @ self.b).to(x.dtype)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(WORDS, WIDTH), nn.ModuleList(Block() for _ in range(3))
        self.rare, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.bfloat16().requires_grad_(False)

    def forward(self, words):
        x = self.embedding(words) + (self.rare(words) if words[0, 0] % 3 == 0 else 0)
        for layer in self.layers:
            x = layer(x)
        return torch.cat([F.linear(part, self.head.weight) for part in x.split(4, 1)], 1).float()  # As a fused loss.


job = reknit.init(exact=True, **OPTIONS.get("init", {}))
faults, base, shards = Faults(job), OPTIONS.get("base", "meta"), OPTIONS.get("shard", True)
data, values = torch.randint(WORDS, (61, 9)), Model().state_dict()
if not FILE.exists():
    save_file(values, f"base-{WORKER}")
    with contextlib.suppress(FileExistsError):
        FILE.hardlink_to(f"base-{WORKER}")
if OPTIONS.get("has_a_stale_copy") and not job.is_lead:
    values["layers.2.down.weight"][7, 11] += 1
    save_file(values, FILE := Path(f"stale-{WORKER}"))
with torch.device("meta"):
    model = Model()
if base == "random":
    model.load_state_dict(values if job.is_lead else Model().state_dict(), assign=True)  # Only the lead's count.
elif base == "mapped" or not shards:
    model.load_state_dict(load_file(FILE), assign=True)
torch.manual_seed(1)
for layer in model.layers:
    layer.add_adapter()
model = model if shards else model.to(job.device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
job.track(model=model, optimizer=optimizer)
if shards:
    job.shard(model, weights=FILE if base == "meta" else None)

for step in faults.steps(job.steps(data, global_batch_size=12, micro_batch_size=2, max_steps=OPTIONS.get("steps", 14))):
    if step.number == OPTIONS.get("unfreeze"):
        for part in (model.layers[1], model.head, model.rare):
            part.requires_grad_()
    for words in step:
        faults.at("forward")
        step.backward(F.cross_entropy(model(words[:, :-1]).flatten(0, 1), words[:, 1:].flatten()))
    optimizer.step()
    faults.write_row(step, seen=step.loss)
    if OPTIONS.get("is_endless") and job.run_on_lead(Path("enough").exists):
        break

if job.is_lead:
    if OPTIONS.get("overwrites_the_file"):
        FILE.write_bytes(FILE.read_bytes()[:-500] + bytes(500))
    state = {key: each.cpu() for key, each in model.state_dict().items()}
    digest = hashlib.sha256(repr([each.tolist() for each in state.values()]).encode()).hexdigest()
    torch.save({"weights": digest, "logits": model(data[:2].to(job.device)).sum().item()}, "result.pt")
