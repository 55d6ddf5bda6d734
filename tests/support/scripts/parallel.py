"""An ordinary torchrun script: trains with DDP and then with FSDP2, and prints the losses in full."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def train(name, wrap):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    inputs = torch.randn(32, 8)[dist.get_rank() :: dist.get_world_size()]
    for step in range(5):
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"{name} rank {dist.get_rank()} step {step} loss {loss.item().hex()}\n", end="")


dist.init_process_group("gloo")
train("ddp", DistributedDataParallel)
train("fsdp2", lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),))))
dist.barrier()
dist.destroy_process_group()
