"""A DCGAN on pictures of discs: each step updates the discriminator, and then the generator against the new one.

reknit run --nproc-per-node 4 examples/dcgan.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import reknit

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=500)
args = parser.parse_args()

job = reknit.init(seed=0)
grid = torch.stack(torch.meshgrid(torch.arange(16.0), torch.arange(16.0), indexing="ij"), dim=-1)
centres = 5 + 5 * torch.rand(2048, 1, 1, 1, 2)
images = 2.0 * ((grid - centres).norm(dim=-1) < 4) - 1

generator = nn.Sequential(
    nn.ConvTranspose2d(32, 32, 4, bias=False),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.ConvTranspose2d(32, 16, 4, 2, 1, bias=False),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.ConvTranspose2d(16, 1, 4, 2, 1),
    nn.Tanh(),
).to(job.device)
discriminator = nn.Sequential(
    nn.Conv2d(1, 16, 4, 2, 1),
    nn.LeakyReLU(0.2),
    nn.Conv2d(16, 32, 4, 2, 1, bias=False),
    nn.BatchNorm2d(32),
    nn.LeakyReLU(0.2),
    nn.Conv2d(32, 1, 4),
).to(job.device)
optimizer_g = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
optimizer_d = torch.optim.Adam(discriminator.parameters(), lr=1e-3, betas=(0.5, 0.999))
job.track(generator=generator, discriminator=discriminator, optimizer_g=optimizer_g, optimizer_d=optimizer_d)


def fake(count: int) -> torch.Tensor:
    return generator(torch.randn(count, 32, 1, 1, device=job.device))


for step in job.steps(images, global_batch_size=64, micro_batch_size=16, max_steps=args.steps):
    for real in step:
        loss = F.softplus(-discriminator(real)).mean() + F.softplus(discriminator(fake(len(real)).detach())).mean()
        step.backward(loss)
        step.record(discriminator=loss)
    optimizer_d.step()
    loss_d = step.loss

    for real in step:  # This worker may now have other micro-batches, so the fakes are made again.
        loss = F.softplus(-discriminator(fake(len(real)))).mean()
        step.backward(loss)
        step.record(generator=loss)
    optimizer_g.step()

    if job.is_lead and step.number % 50 == 0:
        print(f"step {step.number}: discriminator {loss_d:.3f}, generator {step.loss:.3f}")
