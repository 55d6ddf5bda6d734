"""Prepares a worker's process, before the script makes its `TrainingArguments`."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from accelerate import PartialState
from transformers import Trainer, TrainingArguments

from reknit import heal_conf
from reknit.errors import UsageError
from reknit.frameworks.patching import wrap_for_good
from reknit.frameworks.preparation import one_goes_first
from reknit.frameworks.world import WORLD
from reknit.transformers import loading, refusals, world

Function = TypeVar("Function")
_for_good = ExitStack()


def prepare_worker() -> None:
    if WORLD.enter():
        world.install(_for_good)
        os.environ.pop("TORCHELASTIC_RUN_ID", None)  # Libraries take it as the sign of a process group.
        TrainingArguments.main_process_first = _main_process_first
        PartialState.main_process_first = PartialState.local_main_process_first = _main_process_first
        loading.install()
        if not heal_conf.given():
            wrap_for_good(TrainingArguments, "__post_init__", _check_arguments)
            wrap_for_good(Trainer, "train", _require_healed)


def mark_healed(train: Function) -> Function:
    vars(train)["is_healed"] = True
    return train


def is_healed(trainer: Any) -> bool:
    return hasattr(trainer.train, "is_healed")


@contextmanager
def _main_process_first(*args: Any, **kwargs: Any) -> Iterator[None]:
    with one_goes_first():
        yield


def _check_arguments(stock: Callable[..., None], arguments: Any) -> None:
    refusals.check_arguments(arguments)
    stock(arguments)


def _require_healed(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_healed(trainer):
        raise UsageError(
            "the script imports reknit.transformers, but trains without it, so each worker would train a copy of its "
            "own. Write reknit.transformers.heal(trainer).train(), or remove the import"
        )
    return stock(trainer, *args, **kwargs)
