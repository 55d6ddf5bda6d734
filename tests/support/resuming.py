"""Trains a small model in this process: in plain PyTorch, and in reknit through resumes."""

import torch
from torch import nn

import reknit

STEPS = 8
DATA = torch.randn(16, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def nothing(parts, number):
    pass


def with_sgd(model):
    model.double()
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)}


def small_model():
    return with_sgd(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))


def in_plain_pytorch(build, below=nothing):
    torch.manual_seed(0)
    parts = build()
    for number in range(1, STEPS + 1):
        parts["model"].zero_grad()
        parts["model"](DATA.split(8)[(number - 1) % 2]).square().mean().backward()
        parts["optimizer"].step()
        below(parts, number)
    return parts


def in_reknit(build, below=nothing, *, folder=None, stops=(), micro=4):
    """Only the parts whose names do not start with an underscore are tracked."""
    for last in (*stops, STEPS):
        job = reknit.init(checkpoint_dir=folder)
        parts = build()
        job.track(**{name: part for name, part in parts.items() if not name.startswith("_")})
        for step in job.steps(DATA, global_batch_size=8, micro_batch_size=micro, shuffle=False, max_steps=last):
            for x in step:
                step.backward(parts["model"](x).square().mean())
            parts["optimizer"].step()
            below(parts, step.number)
    return parts


def assert_resumes_as_plain_pytorch(build, below, folder):
    """With a resume after every step."""
    actual, expected = in_reknit(build, below, folder=folder, stops=range(1, STEPS)), in_plain_pytorch(build, below)
    torch.testing.assert_close(actual["model"].state_dict(), expected["model"].state_dict(), rtol=1e-9, atol=1e-9)
    assert list(actual["model"].state_dict()) == list(expected["model"].state_dict())
    return actual, expected


def warnings_in(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("reknit: warning: ")]
