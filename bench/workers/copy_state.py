"""The yardstick for a checkpoint: trains alone, and copies the state in memory where a checkpoint would be due."""

import itertools

import torch

from bench.settings import Settings
from bench.workers.work import Training


def main() -> None:
    settings = Settings.inherited()
    training = Training(settings, torch.device("cpu"))
    copies: list[torch.Tensor] = []
    for step in itertools.count(1):
        training.optimizer.zero_grad()
        for batch in training.share(step, 0):
            training.backward(training.model, batch)
        copies.clear()  # Here, since a checkpoint's copy is not freed during the stall either.
        training.optimizer.step()
        training.note(step, 1, training.samples_per_worker)
        if settings.checkpoint_every and step % settings.checkpoint_every == 0:
            moments = (tensor for state in training.optimizer.state.values() for tensor in state.values())
            copies += (tensor.detach().clone() for tensor in (*training.model.parameters(), *moments))


if __name__ == "__main__":
    main()
