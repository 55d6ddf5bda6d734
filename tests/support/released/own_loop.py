"""A job with its own loop, which changes attributes that no `state_dict` has."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from common import EPOCHS, INPUTS, OPTIONS, TARGETS, main, network, with_noise
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

import reknit


@dataclass
class Config:
    gain: float = 1.0


class Gain(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def forward(self, x):
        return x * self.config.gain


class Model(nn.Module):
    def __init__(self, config, losses):
        super().__init__()
        self.before = Gain(config)
        self.layers = network()
        self.after = Gain(config)
        self.temperature = 1.0
        self.shift = np.float32(0)
        self.scales = np.ones(4, dtype=np.float32)
        self.recent = deque(maxlen=3)
        self.losses = losses
        self.warmup = 0.5

    def forward(self, x):
        x = self.before(with_noise(x)) * torch.from_numpy(self.scales) + float(self.shift)
        offset = (sum(self.recent) + sum(self.losses)) / 8
        return self.after(self.layers(x)) / self.temperature * getattr(self, "warmup", 1) + offset


class Stretch:
    def __init__(self):
        self.factor = 1.0

    def __call__(self, x):
        return x * self.factor


class Samples(Dataset):
    def __init__(self):
        self.transform = Stretch()
        self.offset = 0.0
        self.targets = TARGETS.clone()

    def __len__(self):
        return len(INPUTS)

    def __getitem__(self, index):
        return self.transform(INPUTS[index]) + self.offset, self.targets[index]


def train(after_step):
    job = reknit.init(**OPTIONS)
    config = Config()
    losses = []
    model = Model(config, losses)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    job.track(model=model, optimizer=optimizer)
    dataset = Samples()
    sampler = RandomSampler(dataset, generator=torch.Generator().manual_seed(11))

    for step in job.steps(DataLoader(dataset, batch_size=2, sampler=sampler), micro_batches_per_step=2, epochs=EPOCHS):
        for x, y in step:
            step.backward(F.mse_loss(model(x), y))
        optimizer.step()
        model.temperature += 1 / 16
        model.shift += np.float32(1 / 32)
        model.scales[step.number % 4] *= 0.875
        model.recent.append(step.loss)
        losses.append(step.loss)
        config.gain += 1 / 64
        dataset.offset -= 1 / 64
        if step.number == 2:
            del model.warmup
        if step.ends_epoch:
            dataset.transform.factor += 1 / 4
            dataset.targets[step.epoch :: 2] += 1 / 2
        after_step(step.number)

    names = ("temperature", "shift", "scales", "recent", "losses")
    return {
        "weights": dict(model.state_dict()),
        "attributes": {name: getattr(model, name) for name in names},
        "has_warmup": hasattr(model, "warmup"),
        "gain": config.gain,
        "shares": [model.losses is losses, model.before.config is config, model.after.config is config],
        "dataset": {"offset": dataset.offset, "targets": dataset.targets, "factor": dataset.transform.factor},
    }


if __name__ == "__main__":
    main(train)
