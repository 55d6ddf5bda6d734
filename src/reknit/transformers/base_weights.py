"""Finds the frozen weights that are known to come back in a resume, because the base model's files have them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open
from torch import Tensor, nn

_HEAD = 8
_LOADED_AS = (torch.float32, torch.bfloat16, torch.float16)


class BaseWeights:
    """A weight is looked up by its values, since loading may rename it. New rows, or a new head, are in no file."""

    def __init__(self, model: Any, undo: ExitStack) -> None:
        self.unknown_bytes = 0
        self._index = defaultdict[object, dict[tuple[Any, str], None]](dict)
        for path in _files_of(model):
            file: Any = undo.enter_context(safe_open(path, "pt"))
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                stored = file.get_slice(key)
                head = stored[:_HEAD] if stored.get_shape() else file.get_tensor(key)
                for dtype in _LOADED_AS:
                    self._index[_signature(stored.get_shape(), head.to(dtype))][file, key] = None

    def find(self, weight: Tensor) -> Tensor | None:
        """The mapped tensor that gives this weight when it is cast."""
        return next((each for each in self._candidates(weight) if each.to(weight).equal(weight)), None)

    def has(self, weight: Tensor) -> bool:
        """A quantized weight and its scales were made while the file was loaded."""
        if type(weight) is not nn.Parameter:
            return bool(self._index)
        stored = self._candidates(weight)
        is_known = any(each.equal(weight) for one in stored for each in _as_loaded(one.to(weight.device), weight.dtype))
        self.unknown_bytes += 0 if is_known else weight.nbytes
        return is_known

    def _candidates(self, weight: Tensor) -> Iterator[Tensor]:
        return (file.get_tensor(key) for file, key in self._index.get(_signature(weight.shape, weight), ()))


def _as_loaded(stored: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """It may have been loaded in 16 bits, and then cast up for training."""
    return (stored.to(each).to(dtype) for each in (dtype, *_LOADED_AS[1:]))


def _signature(shape: Any, values: Tensor) -> object:
    return tuple(shape), tuple(values.detach().reshape(-1)[:_HEAD].float().tolist())


def _files_of(model: Any) -> list[Path]:
    name = str(getattr(model, "name_or_path", "") or "")
    if name and Path(name).is_dir():
        return sorted(Path(name).glob("*.safetensors"))
    with suppress(ValueError):  # It is not the name of a model on the Hub.
        config = try_to_load_from_cache(name, "config.json", revision=getattr(model.config, "_commit_hash", None))
        return sorted(Path(config).parent.glob("*.safetensors")) if isinstance(config, str) else []
    return []
