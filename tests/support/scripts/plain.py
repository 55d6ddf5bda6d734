"""A script written for torchrun. It says where it stands, and waits for the file `finish`."""

import os
import sys
import time
from pathlib import Path

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
total = None
if "--gloo" in sys.argv:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    ranks = torch.tensor([rank])
    dist.all_reduce(ranks)
    total = ranks.item()
    dist.destroy_process_group()

print(f"rank {rank} of {world_size} on node {os.environ['GROUP_RANK']} via {os.environ['MASTER_ADDR']} sum {total}")
sys.stdout.flush()
while not Path("finish").exists():
    if Path(f"fail-{rank}").exists():
        sys.exit(7)
    time.sleep(0.01)
