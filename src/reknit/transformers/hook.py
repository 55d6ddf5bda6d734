"""`reknit run --heal` for the `Trainer`: each one is healed when it is first used."""

import functools
from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainingArguments

from reknit.frameworks.deepspeed import Sharding
from reknit.frameworks.patching import wrap_for_good
from reknit.transformers import healing, launch, loading, sharding_settings

_asked: list[Sharding] = []
"""Kept for the process, since trainers make copies of their arguments."""


def install() -> None:
    sharding_settings.hide_from_accelerate()
    wrap_for_good(TrainingArguments, "__post_init__", _post_init)
    for name in healing.CALLS:
        wrap_for_good(Trainer, name, functools.partial(_use, name))


def _post_init(stock: Callable[..., None], arguments: Any) -> None:
    with sharding_settings.taken_from(arguments) as found:
        stock(arguments)
    _asked[:] = found or _asked
    loading.expect(_asked[0].shard if _asked else None)


def _use(name: str, stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """A subclass may have come here through `super()`, so this call must go on from the base class."""
    if launch.is_healed(trainer):
        return stock(trainer, *args, **kwargs)
    if _asked and _asked[0].decays_all:
        trainer.get_decay_parameter_names = lambda model: [name for name, _ in model.named_parameters()]
    healed = healing.Healing(trainer, {}, _asked[0] if _asked else None)
    return healed.around(name, functools.partial(stock, trainer))(*args, **kwargs)
