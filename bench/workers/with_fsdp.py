"""An ordinary FSDP2 script, which resumes from its own distributed checkpoint and trains until it is killed."""

import itertools
import shutil
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import Module
from torch.optim import Optimizer

from bench.workers.with_ddp import start_rank
from bench.workers.work import Training, make_optimizer

_ONLY_TRAINED = StateDictOptions(ignore_frozen_params=True, strict=False)


def main() -> None:
    settings, device = start_rank()
    rank, world_size = dist.get_rank(), dist.get_world_size()
    training, mesh = Training(settings, device), init_device_mesh(device.type, (world_size,))
    for module in (*training.model.layers, training.model):
        fully_shard(module, mesh=mesh)
    training.optimizer = make_optimizer(training.model)
    folder = Path(settings.folder)

    for step in itertools.count(resume(training.model, training.optimizer, folder) + 1):
        training.optimizer.zero_grad()
        for batch in training.share(step, rank):
            training.backward(training.model, batch)
        training.optimizer.step()
        training.note(step, world_size, world_size * training.samples_per_worker)
        if settings.checkpoint_every and step % settings.checkpoint_every == 0:
            save(training.model, training.optimizer, step, folder)


def save(model: Module, optimizer: Optimizer, step: int, folder: Path) -> None:
    weights, states = get_state_dict(model, optimizer, options=_ONLY_TRAINED)
    dcp.save({"model": weights, "optimizer": states}, checkpoint_id=folder / f"step-{step}")
    if dist.get_rank() == 0:
        for old in set(folder.glob("step-*")) - {folder / f"step-{step}"}:
            shutil.rmtree(old)


def resume(model: Module, optimizer: Optimizer, folder: Path) -> int:
    """The metadata is written last."""
    step = max((int(each.parent.name.removeprefix("step-")) for each in folder.glob("step-*/.metadata")), default=0)
    if step:
        weights, states = get_state_dict(model, optimizer, options=_ONLY_TRAINED)
        dcp.load({"model": weights, "optimizer": states}, checkpoint_id=folder / f"step-{step}")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=states, options=_ONLY_TRAINED)
    return step


if __name__ == "__main__":
    main()
