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

_MAY_SHARD = re.compile(r"""\bshard["']?\s*[=:](?!\s*(None|["']optimizer))""")
_asked: list[str | None] = [None]
_put_off: weakref.WeakSet[Any] = weakref.WeakSet()
"""The trainers whose models have not been moved."""


def install() -> None:
    internals.wrap_move_to_device(_move)
    stock = vars(PreTrainedModel)["from_pretrained"].__func__

    def from_pretrained(kind: type, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device_map") is not None and not kwargs.get("quantization_config") and _is_expected():
            kwargs["device_map"] = None  # The weights then stay in their mapped files.
        return stock(kind, *args, **kwargs)

    PreTrainedModel.from_pretrained = classmethod(functools.wraps(stock)(from_pretrained))


def expect(shard: str | None) -> None:
    """For what the program has asked of DeepSpeed or FSDP."""
    _asked[:] = [shard]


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
        return (conf.shard or _asked[0]) == "model"
    return any(_MAY_SHARD.search("".join(linecache.getlines(file))) for file in scripts_files())
