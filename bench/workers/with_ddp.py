"""An ordinary DistributedDataParallel script, which resumes from its own checkpoint and trains until it is killed."""

import contextlib
import itertools
import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from bench.linux import die_with_parent, use_sched_batch
from bench.settings import Settings
from bench.workers.work import RATE, Training, claim_device


def start_rank() -> tuple[Settings, torch.device]:
    """Make this process a rank of the default process group."""
    die_with_parent()  # torchrun's workers would outlive it.
    settings = Settings.inherited()
    if settings.sched_batch:
        use_sched_batch()
    device = claim_device(settings, int(os.environ["RANK"]))
    dist.init_process_group(settings.backend)
    return settings, device


def main() -> None:
    settings, device = start_rank()
    rank, world_size = dist.get_rank(), dist.get_world_size()
    training = Training(settings, device)
    if settings.shard:
        from torch.distributed.optim import ZeroRedundancyOptimizer  # The others' launch should not pay for this.

        training.optimizer = ZeroRedundancyOptimizer(training.model.parameters(), torch.optim.AdamW, lr=RATE)
    checkpoint = Path(settings.folder) / "checkpoint.pt"
    first = resume(training, checkpoint) + 1
    model = DistributedDataParallel(training.model, gradient_as_bucket_view=True, bucket_cap_mb=settings.bucket_mb)

    for step in itertools.count(first):
        training.optimizer.zero_grad()
        for count, batch in enumerate(training.share(step, rank), 1):
            with model.no_sync() if count < training.micro_batches_per_worker else contextlib.nullcontext():
                training.backward(model, batch)
        training.optimizer.step()
        training.note(step, world_size, world_size * training.samples_per_worker)
        if step == first:  # Only now, since the workers do not start within a short timeout of each other.
            dist.group.WORLD.set_timeout(timedelta(seconds=settings.timeout_s))
        if rank == 0 and settings.checkpoint_every and step % settings.checkpoint_every == 0:
            save(training, step, checkpoint)


def save(training: Training, step: int, checkpoint: Path) -> None:
    partial = checkpoint.with_suffix(f".{os.getpid()}.partial")
    torch.save((step, training.state_dict()), partial)
    partial.replace(checkpoint)


def resume(training: Training, checkpoint: Path) -> int:
    if not checkpoint.exists():
        return 0
    step, state = torch.load(checkpoint, weights_only=True)
    training.load_state_dict(state)
    return step


if __name__ == "__main__":
    main()
