"""Prepares a worker's process, before the script makes its `TrainingArguments`."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from accelerate import PartialState
from transformers import Trainer, TrainingArguments

from reknit.coordinates import coordinates
from reknit.errors import UsageError
from reknit.frameworks.preparation import one_goes_first
from reknit.transformers import refusals

Function = TypeVar("Function")
_OF_A_PROCESS_GROUP = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "TORCHELASTIC_RUN_ID")


def prepare_worker() -> None:
    """Without these variables, Accelerate forms no process group, in which a replacement would wait for ever."""
    if coordinates() is None:
        return
    for name in _OF_A_PROCESS_GROUP:
        os.environ.pop(name, None)
    TrainingArguments.main_process_first = _main_process_first
    PartialState.main_process_first = PartialState.local_main_process_first = _main_process_first
    TrainingArguments.__post_init__ = _checked_by(refusals.check_arguments, TrainingArguments.__post_init__)
    Trainer.train = _checked_by(_require_healed, Trainer.train)


def mark_healed(train: Function) -> Function:
    vars(train)["is_healed"] = True
    return train


def is_healed(trainer: Any) -> bool:
    return hasattr(trainer.train, "is_healed")


@contextmanager
def _main_process_first(*args: Any, **kwargs: Any) -> Iterator[None]:
    with one_goes_first():
        yield


def _require_healed(trainer: Any) -> None:
    if not is_healed(trainer):
        raise UsageError(
            "the script imports reknit.transformers, but trains without it, so each worker would train a copy of its "
            "own. Write reknit.transformers.heal(trainer).train(), or remove the import"
        )


def _checked_by(check: Callable[[Any], None], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        check(self)
        return method(self, *args, **kwargs)

    return checked
