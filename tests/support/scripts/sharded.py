"""A small language model with all that makes sharding hard. `OPTIONS["shard"]` is "optimizer", "model" or absent."""

import contextlib
import hashlib
from pathlib import Path

import torch
from faults import OPTIONS, Faults
from torch import nn
from torch.utils.checkpoint import checkpoint

import reknit
from reknit.training.sharding import memory

WORDS, WIDTH = 29, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.2)
        self.up, self.down = nn.Linear(WIDTH, 37), nn.Linear(37, WIDTH)
        self.unused, self.rare = nn.Linear(3, 3), nn.Parameter(torch.ones(WIDTH))

    def forward(self, x, is_odd):
        return x + self.drop(self.down(self.up(self.norm(x)).relu())) * (self.rare if is_odd else 1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(WORDS, WIDTH), nn.ModuleList(Block() for _ in range(3))
        self.head, self.temperature = nn.Linear(WIDTH, WORDS, bias=False), nn.Parameter(torch.tensor(0.5))
        self.head.weight = self.embedding.weight
        self.layers[1].up.requires_grad_(False)

    def forward(self, words):
        x, is_odd = self.embedding(words), bool(words[0, 0] % 2)
        for layer in self.layers:
            x = checkpoint(layer, x, is_odd, use_reentrant=False) if OPTIONS.get("recompute") else layer(x, is_odd)
        return self.head(x).float() * self.temperature


def llama():
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, tie_word_embeddings=True, attention_dropout=0.1, **sizes)
    return transformers.LlamaForCausalLM(config)


def loss_of(words):
    logits = model(words[:, :-1])
    logits = getattr(logits, "logits", logits).float() + bias(words[:, :-1])
    return nn.functional.cross_entropy(logits.flatten(0, 1), words[:, 1:].flatten())


def measure(words):
    faults.at("evaluate")
    return {"loss": loss_of(words)}


def digest(state):
    tensors = torch.utils._pytree.tree_leaves(state)
    return hashlib.sha256(repr([each.tolist() for each in tensors]).encode()).hexdigest()


if "memory" in OPTIONS:
    memory.device_bytes = lambda device: OPTIONS["memory"]
job = reknit.init(seed=3, exact=OPTIONS.get("exact", True), **OPTIONS.get("init", {}))
faults, level = Faults(job), OPTIONS.get("shard")
data = torch.randint(WORDS, (61, 9))
with torch.device("meta") if OPTIONS.get("meta") else contextlib.nullcontext():
    model = llama() if OPTIONS.get("llama") else Model().to(job.device)
bias = nn.Embedding(WORDS, 1).to(job.device)
parameters = [*model.parameters(), *bias.parameters()]
if OPTIONS.get("muon"):
    matrices = [each for each in model.layers.parameters() if each.dim() == 2]
    others = [each for each in parameters if all(each is not matrix for matrix in matrices)]
    optimizers = {"muon": torch.optim.Muon(matrices), "optimizer": torch.optim.Adafactor(others)}
else:
    optimizers = {"optimizer": torch.optim.AdamW(parameters, lr=0.01, fused=OPTIONS.get("fused"))}
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizers["optimizer"], 100)
scaler = torch.amp.GradScaler(job.device.type, growth_interval=3, enabled=bool(OPTIONS.get("scaler")))
job.track(model=model, bias=bias, scheduler=scheduler, scaler=scaler, **optimizers)
copies = OPTIONS.get("copies", 2)
if level == "model":
    initialise = model._init_weights if OPTIONS.get("meta") else None
    dtype = torch.bfloat16 if OPTIONS.get("bfloat16") else None
    job.shard(model, dtype=dtype, copies=copies, param_init_fn=initialise)
for optimizer in optimizers.values() if level == "optimizer" else ():
    job.shard(optimizer, copies=copies)

steps = job.steps(data, global_batch_size=14, micro_batch_size=2, max_steps=OPTIONS.get("steps", 30))
for step in faults.steps(steps):
    above = job.evaluate(data[:9], measure, micro_batch_size=2) if step.number % 10 == 5 else None
    for words in step:
        faults.at("forward")
        loss = loss_of(words) * (float("inf") if scaler.is_enabled() and step.number == 4 else 1)
        step.backward(loss, weight=int(words[0, 1] % 4), scaler=scaler)
        faults.at("backward")
    for optimizer in optimizers.values():
        scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(parameters, 0.5)
    for optimizer in optimizers.values():
        scaler.step(optimizer)
        optimizer.zero_grad()
    scaler.update()
    scheduler.step()
    below = job.evaluate(data, measure, micro_batch_size=10) if step.number % 10 == 0 else None
    if step.number == OPTIONS.get("best"):
        job.checkpoint("best")
    faults.write_row(step, seen=repr((step.loss, norm.item(), above, below)))
    if OPTIONS.get("is_endless") and job.run_on_lead(Path("enough").exists):
        break

faults.step = None
faults.at("after loop")
if job.is_lead:
    states = [sorted(each.state_dict()["state"].items()) for each in optimizers.values()]
    states = [[dict(sorted(state.items())) for _, state in each] for each in states]
    weights = [dict(model.state_dict()), bias.weight]
    torch.save(
        {"weights": digest(weights), "optimizers": digest(states), "loss": loss_of(data.to(job.device)).item()},
        "result.pt",
    )
