"""Keeps a model that is to be sharded off the device, where `from_pretrained` and a new `Trainer` would put it whole.

Both come before `heal`, so this goes by what the program is expected to ask. If it does not, `heal` makes the move.
"""

import functools
import linecache
import re
import weakref
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from reknit import heal_conf
from reknit.frameworks.devices import weights_staying
from reknit.training.api import scripts_files
from reknit.transformers import internals

_MAY_SHARD = re.compile(r"""\bshard["']?\s*[=:]\s*["']model["']|\bheal\([^)]*\bshard=(?!None|["']optimizer)""")
_translated_level: str | None = None
_unplaced: weakref.WeakSet[Any] = weakref.WeakSet()
"""The models that were loaded without their `device_map`."""
_put_off: weakref.WeakSet[Any] = weakref.WeakSet()
"""The trainers whose models have not been moved."""


def install() -> None:
    internals.wrap_move_to_device(_move)
    stock = vars(PreTrainedModel)["from_pretrained"].__func__

    def from_pretrained(kind: type, *args: Any, **kwargs: Any) -> Any:
        is_for_a_gpu = kwargs.get("device_map") not in (None, "meta", "cpu")
        if not (is_for_a_gpu and not kwargs.get("quantization_config") and _is_expected()):
            return stock(kind, *args, **kwargs)
        loaded = stock(kind, *args, **kwargs | {"device_map": None})  # The weights then stay in their mapped files.
        _unplaced.add(loaded[0] if isinstance(loaded, tuple) else loaded)
        return loaded

    PreTrainedModel.from_pretrained = classmethod(functools.wraps(stock)(from_pretrained))


def expect(shard: str | None) -> None:
    """For what the program has asked of DeepSpeed or FSDP."""
    global _translated_level
    _translated_level = shard


def move_other_models(trainer: Any) -> None:
    """Such as a teacher, which is not sharded."""
    for model in set(_unplaced) - set(trainer.model.modules()):
        model.to(trainer.args.device)
    _unplaced.clear()


def move_if_put_off(trainer: Any) -> None:
    if trainer in _put_off:
        trainer.model.to(trainer.args.device)


def keeping_weights(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    with weights_staying(model):
        return stock(model, *args, **kwargs)


def _move(stock: Callable[..., None], trainer: Any, model: Any, device: Any) -> None:
    if not _is_expected():
        stock(trainer, model, device)
        return
    _put_off.add(trainer)
    with weights_staying(model):
        stock(trainer, model, device)


def _is_expected() -> bool:
    if conf := heal_conf.given():
        return (conf.shard or _translated_level) == "model"
    return any(_MAY_SHARD.search("".join(linecache.getlines(file))) for file in scripts_files())
