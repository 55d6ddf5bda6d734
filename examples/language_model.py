"""A byte-level language model on a text file, with validation and early stopping.

With `reknit run --allow changes`, a resume may have other --epochs and another --lr.

reknit run --nproc-per-node 4 examples/language_model.py book.txt
"""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Subset

import reknit

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--lr", type=float, default=3e-3)
parser.add_argument("--context", type=int, default=128)
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--exact", action="store_true", help="the same bits, whatever happens to the workers")
parser.add_argument("--output", type=Path, default=Path("language_model.pt"))
args = parser.parse_args()


class LanguageModel(nn.Module):
    def __init__(self, context: int, width: int) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, width)
        self.positions = nn.Embedding(context, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True) for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(context), persistent=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.bytes(tokens) + self.positions.weight
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        return self.head(x)


def loss_of(windows: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def cosine(steps_done: int) -> float:
    return (1 + math.cos(math.pi * steps_done / len(steps))) / 2


job = reknit.init(seed=0, exact=args.exact)

windows = reknit.TokenWindows(args.text, args.context + 1, dtype="uint8")
split = len(windows) * 9 // 10
training, validation = Subset(windows, range(split)), Subset(windows, range(split, len(windows)))
steps = job.steps(training, global_batch_size=32, micro_batch_size=8, epochs=args.epochs)

model = LanguageModel(args.context, args.width).to(job.device)
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, cosine)
best = {"loss": float("inf"), "epoch": 0}
job.track(model=model, optimizer=optimizer, scheduler=scheduler, best=best)

for step in steps:
    for batch in step:
        step.backward(loss_of(batch))
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()

    if step.ends_epoch:
        # Every worker takes part in the evaluation and gets the same loss, so they all stop in the same step.
        loss = job.evaluate(validation, lambda batch: {"loss": loss_of(batch)}, micro_batch_size=16)["loss"]
        if job.is_lead:
            print(f"epoch {step.epoch}: training loss {step.loss:.4f}, validation loss {loss:.4f}")
        if loss < best["loss"]:
            best.update(loss=loss, epoch=step.epoch)
        elif step.epoch - best["epoch"] >= 2:
            break

if job.is_lead:
    torch.save(model.state_dict(), args.output)
