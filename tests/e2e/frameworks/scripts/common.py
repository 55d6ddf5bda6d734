"""What the three ordinary scripts beside this file share."""

import hashlib

import torch
import torch.distributed as dist


def samples():
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    return [{"inputs": row, "labels": row.sum(0, keepdim=True)} for row in inputs]


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(8, 1)

    def forward(self, inputs, labels):
        return {"loss": (self.linear(inputs) - labels).square().mean()}


def print_result(model):
    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    print(f"\nresult {dist.get_rank()} {dist.get_world_size()} {hashlib.sha256(weights).hexdigest()}\n", end="")
    dist.barrier()
