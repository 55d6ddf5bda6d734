"""Ties one trainer to the job."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from reknit import heal_conf
from reknit.errors import UsageError
from reknit.frameworks.connection import connect
from reknit.frameworks.deepspeed import Sharding
from reknit.frameworks.devices import weights_staying
from reknit.training.api import keep_unpacked
from reknit.transformers import internals, launch, loading, refusals, world
from reknit.transformers.training import Training

CALLS = ("train", "evaluate", "predict")


class Healing:
    def __init__(self, trainer: Any, options: dict[str, Any], asked: Sharding | None = None) -> None:
        """`options` are the arguments of `heal`. The program has `asked` DeepSpeed or FSDP to shard."""
        if launch.is_healed(trainer):
            raise UsageError("heal was called twice on one trainer. Once is enough for all its calls of train()")
        options = heal_conf.added_to(options)
        defaults = {"seed": trainer.args.seed, "save_frozen": not hasattr(trainer.model, "peft_config")}
        self._trainer = trainer
        self._trusts_the_base = "save_frozen" in options
        self._connection = connection = connect(options, defaults, refusals.FRAMEWORK, asked)
        refusals.check(trainer)
        keep_unpacked(trainer.model)  # The script may evaluate before the model is tracked.
        connection.warn_if_untested(internals.tested_versions())
        connection.require_device(trainer.args.device, "TrainingArguments")
        with weights_staying(trainer.model) if connection.shard == "model" else nullcontext():
            internals.move_to(trainer, connection.worker.device)
            loading.move_if_put_off(trainer)
        loading.move_other_models(trainer)
        internals.set_main_process(trainer, connection.worker.is_lead)
        internals.fix_data_seed(trainer)
        for name in CALLS:
            setattr(trainer, name, self.around(name, getattr(trainer, name)))
        launch.mark_healed(trainer.train)

    def around(self, name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
        call = functools.partial(self._train, stock) if name == "train" else stock

        @functools.wraps(stock)
        def healed(*args: Any, **kwargs: Any) -> Any:
            with world.shown_to(self._trainer, self._connection):
                return call(*args, **kwargs)

        return healed

    def _train(self, stock: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        training = Training(self._trainer, self._connection, trusts_the_base=self._trusts_the_base)
        return training.run(stock, resume_from_checkpoint, *args, **kwargs)
