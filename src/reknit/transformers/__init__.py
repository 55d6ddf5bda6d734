"""Healing for Hugging Face's `Trainer` and its subclasses. Import this before you make `TrainingArguments`."""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from transformers import Trainer

from reknit.errors import UsageError
from reknit.frameworks.connection import Connection, connect
from reknit.training.api import keep_unpacked
from reknit.transformers import internals, launch, refusals, world
from reknit.transformers.training import Training

__all__ = ["heal"]

AnyTrainer = TypeVar("AnyTrainer")

launch.prepare_worker()


def heal(
    trainer: AnyTrainer,
    *,
    reference_world_size: int | None = None,
    shard: Literal["optimizer", "model"] | None = None,
    **options: Any,
) -> AnyTrainer:
    """Make `trainer.train()` go on through the loss of workers, and return that same trainer.

    `reference_world_size` is the number of workers for which the script's batch sizes are meant. By default it is the
    number that the job was first launched with. `shard` divides the optimizer's state, or the model too, among the
    workers. `options` are those of `reknit.init`. `seed` defaults to the trainer's, and with PEFT a checkpoint
    leaves out the weights that the base model's files have.
    """
    if not isinstance(trainer, Trainer):
        raise UsageError(f"heal needs a transformers.Trainer, not a {type(trainer).__name__}")
    _heal(trainer, reference_world_size, shard, options)
    return trainer


def _heal(trainer: Any, reference_world_size: int | None, shard: str | None, options: dict[str, Any]) -> None:
    if launch.is_healed(trainer):
        raise UsageError("heal was called twice on one trainer. Once is enough for all its calls of train()")
    defaults = {"seed": trainer.args.seed, "save_frozen": shard == "model" or not hasattr(trainer.model, "peft_config")}
    connection = connect(options, defaults, reference_world_size, shard, refusals.FRAMEWORK)
    refusals.check(trainer)
    keep_unpacked(trainer.model)  # The script may evaluate before the model is tracked.
    connection.warn_if_untested(internals.tested_versions())
    connection.require_device(trainer.args.device, "TrainingArguments")
    internals.move_to(trainer, connection.worker.device)
    internals.set_main_process(trainer, connection.worker.is_lead)
    internals.fix_data_seed(trainer)
    stock = trainer.train

    @functools.wraps(stock)
    def train(resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        training = Training(trainer, connection, trusts_the_base="save_frozen" in options)
        return training.run(stock, resume_from_checkpoint, *args, **kwargs)

    trainer.train = launch.mark_healed(_in_the_world(train, trainer, connection))
    trainer.evaluate = _in_the_world(trainer.evaluate, trainer, connection)
    trainer.predict = _in_the_world(trainer.predict, trainer, connection)


def _in_the_world(call: Callable[..., Any], trainer: Any, connection: Connection) -> Callable[..., Any]:
    @functools.wraps(call)
    def shown(*args: Any, **kwargs: Any) -> Any:
        with world.shown_to(trainer, connection):
            return call(*args, **kwargs)

    return shown
