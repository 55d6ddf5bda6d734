"""Healing for Hugging Face's `Trainer` and its subclasses. Import this before you make `TrainingArguments`."""

from collections.abc import Iterable
from typing import Any, Literal, TypeVar

from transformers import Trainer

from reknit.errors import UsageError
from reknit.transformers import launch
from reknit.transformers.healing import Healing

__all__ = ["heal"]

AnyTrainer = TypeVar("AnyTrainer")

launch.prepare_worker()


def heal(
    trainer: AnyTrainer,
    *,
    reference_world_size: int | None = None,
    shard: Literal["optimizer", "model"] | None = None,
    rebatch: bool | None = None,
    lengths: Iterable[float] | None = None,
    **options: Any,
) -> AnyTrainer:
    """Make `trainer.train()` go on through the loss of workers, and return that same trainer.

    `reference_world_size` is the number of workers for which the script's batch sizes are meant. By default it is the
    number that the job was first launched with. `shard` divides the optimizer's state, or the model too, among the
    workers. `rebatch` and `lengths` are as for `job.steps`. `options` are those of `reknit.init`. `seed` defaults to
    the trainer's, and with PEFT a checkpoint leaves out the weights that the base model's files have.
    """
    if not isinstance(trainer, Trainer):
        raise UsageError(f"heal needs a transformers.Trainer, not a {type(trainer).__name__}")
    options |= {"reference_world_size": reference_world_size, "shard": shard, "rebatch": rebatch, "lengths": lengths}
    Healing(trainer, options)
    return trainer
