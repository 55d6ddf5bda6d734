"""A job that runs in the test's own process, and writes checkpoints."""

import torch
from torch import nn

import reknit


class Script:
    """A small job in this process. The fixtures in `formats/` were written by it: keep its defaults."""

    def __init__(self, folder, *, seed=0, length=50, split=False, compiled=False, stream=False, **init):
        self.job = reknit.init(seed=seed, exact=True, checkpoint_dir=folder, **init)
        self.model = nn.Sequential(nn.Linear(1, 4), nn.Dropout(), nn.Linear(4, 1))
        groups = [{"params": part.parameters()} for part in (self.model[::2] if split else [self.model])]
        self.optimizer, self.state = torch.optim.AdamW(groups), {"seen": []}
        self.data = reknit.Shards([range(20), range(20, 50)], iter) if stream else range(length)
        tracked = torch.compile(self.model, backend="eager") if compiled else self.model
        self.job.track(model=tracked, optimizer=self.optimizer, state=self.state)
        self.trained = []

    def train(self, max_steps, after_step=lambda number: None, wrap=iter):
        for step in wrap(self.job.steps(self.data, global_batch_size=6, micro_batch_size=2, max_steps=max_steps)):
            seen = []
            for x in step:
                step.backward(self.model(x[:, None].float()).square().mean())
                seen += x.tolist()
            self.optimizer.step()
            self.state["seen"] += seen
            self.trained.append(step.number)
            if after_step(step.number) == "break":
                break
        return self

    def equals(self, other):
        torch.testing.assert_close(self.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)
        return self.state == other.state


def steps_in(folder):
    return [int(path.name.split("-")[1]) for path in sorted(folder.glob("step-*"))]
