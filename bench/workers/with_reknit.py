"""Trains with reknit until it is killed."""

from datetime import timedelta

from torch.utils.data import TensorDataset

import reknit
from bench.settings import Settings
from bench.workers.work import Training


def main() -> None:
    settings = Settings.inherited()
    every = settings.checkpoint_every or timedelta(days=1)
    job = reknit.init(exact=settings.exact, checkpoint_every=every, verify_every=settings.verify_every)
    training = Training(settings, job.device)
    job.track(model=training.model, optimizer=training.optimizer)
    if settings.tracked_keys:
        job.track(counts={f"sample-{number}": number / 7 for number in range(settings.tracked_keys)})
    if settings.compile:
        training.model.compile()
    if settings.compile == "before the loop":
        training.backward(training.model, next(training.share(0, 0)))
    if settings.shard:
        job.shard(getattr(training, settings.shard))
    has_lengths = settings.rebatch and settings.work == "C-text"
    for step in job.steps(
        TensorDataset(*training.data),
        global_batch_size=training.global_batch_size,
        micro_batch_size=training.micro_batch_size,
        max_steps=10**9,
        rebatch=settings.rebatch,
        lengths=training.data[0][:, 0] if has_lengths else None,
        order=training.order_of_the_peers if has_lengths else None,
    ):
        for inputs, targets in step:
            step.backward(training.loss(training.model, inputs, targets))
        training.optimizer.step()
        training.note(step.number, step.world_size, training.global_batch_size)


if __name__ == "__main__":
    main()
