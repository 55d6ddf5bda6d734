"""A job on sequences of unequal lengths, whose loss is a mean over their tokens."""

import hashlib
import random

import torch
import torch.nn.functional as F
from faults import OPTIONS, WORKER, Faults
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import reknit


class Rows:
    """It draws a random token for each sample, which must not depend on the micro-batch."""

    def __init__(self):
        draw = random.Random(0)
        self.rows = [[draw.randint(1, 15) for _ in range(2 + int(draw.lognormvariate(2, 0.8)))] for _ in range(110)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return torch.tensor([random.randint(1, 15), *self.rows[index]])


def pad(rows):
    return pad_sequence(rows, batch_first=True)


job = reknit.init(exact=OPTIONS.get("exact", False), checkpoint_every=4)
faults, rows = Faults(job), Rows()
model = nn.Sequential(nn.Embedding(16, 8), nn.Dropout(OPTIONS.get("dropout", 0)), nn.Linear(8, 16)).to(job.device)
optimizer = torch.optim.SGD(model.parameters(), 0.5)
job.track(model=model, optimizer=optimizer)

lengths = [len(row) + 1 + (WORKER if OPTIONS.get("differ") else 0) for row in rows.rows]
settings = {"lengths": lengths} if OPTIONS.get("lengths") else {"rebatch": OPTIONS.get("rebatch", False)}
if OPTIONS.get("loader"):
    source = DataLoader(rows, 6, shuffle=True, collate_fn=pad, num_workers=1)
else:
    source, settings = rows, settings | {"micro_batch_size": 6, "collate_fn": pad}
for step in faults.steps(job.steps(source, micro_batches_per_step=4, max_steps=12, **settings)):
    sizes = step.gather(lambda tokens: [len(tokens)]) if OPTIONS.get("gathers") else None
    shapes = []
    for tokens in step:
        faults.at("forward")
        shapes.append(tokens.shape)
        loss = F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:], ignore_index=0)
        step.backward(loss, weight=tokens[:, 1:].count_nonzero())
    optimizer.step()
    faults.write_row(step, loss=step.loss, weight=step.weight, samples=step.samples, shapes=shapes, sizes=sizes)

if job.is_lead:
    weights = torch.cat([each.detach().flatten().cpu() for each in model.parameters()])
    torch.save({"hash": hashlib.sha256(weights.numpy().tobytes()).hexdigest(), "weights": weights}, "result.pt")
