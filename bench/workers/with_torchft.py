"""One torchft replica, which trains until it is killed. Usage: with_torchft SLOT

It reduces one flat gradient, which is faster than torchft's DDP wrapper and, unlike it, survives faults. As is
torchft's way, the batch shrinks while a replica is missing.
"""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchft import Manager, ProcessGroupGloo, ProcessGroupNCCL

from bench.linux import use_sched_batch
from bench.settings import Settings
from bench.workers.work import Training, claim_device


def main(slot: int) -> None:
    settings = Settings.inherited()
    if settings.sched_batch:
        use_sched_batch()
    training = Training(settings, claim_device(settings, slot))
    gradient = flatten_gradients(training.model)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = ProcessGroupNCCL if settings.backend == "nccl" else ProcessGroupGloo
    patience = timedelta(seconds=max(settings.timeout_s, 10))
    manager = Manager(
        pg=group(timeout=timedelta(seconds=settings.timeout_s)),
        state_dict=training.state_dict,
        load_state_dict=training.load_state_dict,
        min_replica_size=1,
        replica_id=f"replica_{slot}",
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        timeout=patience,
        quorum_timeout=patience,
        init_sync=False,  # Every replica starts from the same seed.
    )
    while True:
        manager.start_quorum()
        gradient.zero_()
        for batch in training.share(manager.current_step(), slot):
            training.backward(training.model, batch)
        manager.allreduce(gradient).wait()
        if manager.should_commit():
            training.optimizer.step()
            world_size = manager.num_participants()
            training.note(manager.current_step(), world_size, world_size * training.samples_per_worker)


def flatten_gradients(model: nn.Module) -> Tensor:
    """Make every gradient a view of the tensor that is returned."""
    parameters = list(model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    flat = torch.zeros(sum(sizes), device=parameters[0].device)
    for parameter, part in zip(parameters, flat.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    return flat


if __name__ == "__main__":
    main(int(sys.argv[1]))
