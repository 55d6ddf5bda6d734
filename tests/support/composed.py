"""Puts a script together from habits, as text, since what reknit does depends on the script's variables and code."""

import runpy
import textwrap
from typing import NamedTuple

import torch

STEPS, CHECKPOINT_EVERY = 14, 4


class Habit(NamedTuple):
    """Lines for each place in the script. `loss` may change `loss`, and `gradient` may set `skips`."""

    top: str = ""
    above: str = ""
    inside: str = ""
    loss: str = ""
    gradient: str = ""
    below: str = ""
    after: str = ""


_SCRIPT = """
import collections, contextlib, copy, functools, io, itertools, json, logging, math, os, random, sys, time
from pathlib import Path
import numpy as np, torch, reknit
from torch import nn

job = reknit.init(checkpoint_every={every}, **{init!r})
X, Y = torch.randn(2, 48, 4, dtype=torch.float64)
class Data:
    change = staticmethod(lambda x: x)
    def __len__(self): return len(X)
    def __getitem__(self, index): return self.change(X[index]), Y[index]
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 4)).double()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
job.track(model=model, optimizer=optimizer)
data, collate = Data(), torch.utils.data.default_collate
{setup}
{opening}
{top}
source = reknit.Shards(range(6), lambda shard: (data[at] for at in range(shard, 48, 6))) if {stream} else data
steps = job.steps(source, global_batch_size=12, micro_batch_size=2, max_steps={steps}, collate_fn=collate)
for index, step in enumerate(wrap(steps)):
    skips = False
{above}
    for x, y in step:
{inside}
        out = model(x)
        loss = (out - y).square().mean()
{loss}
        step.backward(loss)
{gradient}
    if not skips:
        optimizer.step()
{below}
{after}
weights = {{name: each.clone() for name, each in model.state_dict().items()}} if job.is_lead else None
if job.is_lead:
    torch.save(weights, {result!r})
"""
_DEPTHS = {"top": 0, "above": 1, "inside": 2, "loss": 2, "gradient": 1, "below": 1, "after": 0}


def script(habits, *, in_a_function=False, shard=None, stream=False, result="result.pt", has_faults=True, **init):
    places = {
        place: textwrap.indent("\n".join(textwrap.dedent(getattr(each, place)) for each in habits), "    " * depth)
        for place, depth in _DEPTHS.items()
    }
    setup = f"job.shard({shard})\n" * bool(shard)
    setup += "from faults import Faults\nwrap = Faults(job).steps" if has_faults else "wrap = iter"
    fields = {"every": CHECKPOINT_EVERY, "steps": STEPS, "init": init, "stream": stream, "result": str(result)}
    head, body = _SCRIPT.format(setup=setup, opening="#OPENING", **places, **fields).split("#OPENING")
    if in_a_function:
        body = f"def main(data, collate, wrap):\n{textwrap.indent(body, '    ')}\nmain(data, collate, wrap)\n"
    return head + body


def undisturbed(folder, habits, **options):
    """The weights that the same script gives in this process."""
    path = folder / "undisturbed.py"
    path.write_text(script(habits, result=folder / "undisturbed.pt", has_faults=False, **options | {"shard": None}))
    runpy.run_path(str(path))
    return torch.load(folder / "undisturbed.pt", weights_only=True)
