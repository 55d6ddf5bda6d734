"""Makes `self.log` in a step cover all ranks, and carries an epoch's running means to joiners."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reknit.lightning import internals, packages

_extract_batch_size = packages.each("utilities.data.extract_batch_size")[0]
_OF_ONE_CALL = ("batch_size", "sync_dist_fn", "sync_dist_group")


class Call(NamedTuple):
    name: str
    value: Tensor | None
    """None for a metric, which its settings name."""
    batch_size: int
    settings: dict[str, Any]


class Results:
    """The calls of `self.log` are replayed, as `training.step.replayed` describes."""

    def __init__(self, trainer: Any, undo: ExitStack, loop: Any) -> None:
        """`loop` is the one of Lightning's that collects them."""
        self._trainer = trainer
        self._stock = internals.watch_log(loop, undo, self._note)
        self._settings: dict[tuple[str, str], dict[str, Any]] = {}
        """The settings of each logged value, by its hook and its name."""
        self.batch: Any = None
        """The micro-batch that is being computed."""
        self.samples: int | None = None
        """How many it has, if that differs from one to the next."""
        self._calls: list[Call] | None = None
        self._done: list[list[Any]] = []

    @contextmanager
    def set_aside(self) -> Iterator[list[Call]]:
        self._calls = []
        try:
            yield self._calls
        finally:
            self._calls = self.batch = None

    def add(self, done: list[list[Any]]) -> None:
        self._done = done

    def replay(self, micro_batches: list[int], hook: str = "training_step") -> None:
        """Log each name once, reduced over these of the step's micro-batches as it is over an epoch."""
        calls = [Call(*call) for at in micro_batches for call in self._done[at]]
        for name in dict.fromkeys(call.name for call in calls):
            own = [call for call in calls if call.name == name]
            settings = own[0].settings
            size = sum(call.batch_size for call in own)
            value = None
            if values := [call.value for call in own if call.value is not None]:
                stacked = torch.stack([each if each.is_floating_point() else each.float() for each in values])
                if settings["reduce_fx"] in ("mean", "avg"):
                    shares = torch.tensor([call.batch_size / size for call in own], dtype=stacked.dtype)
                    value = (stacked * shares.to(stacked.device, non_blocking=True)).sum()
                else:
                    value = getattr(stacked, settings["reduce_fx"])()
            self._log(hook, name, value, size, settings)

    def state_dict(self) -> list[tuple[Any, ...]]:
        found = ((*key, each, internals.read_result(self._trainer, *key)) for key, each in self._settings.items())
        return [entry for entry in found if entry[-1] is not None]

    def load_state_dict(self, state: list[tuple[Any, ...]]) -> None:
        internals.forget_results(self._trainer)
        for hook, name, settings, fields in state:
            self._log(hook, name, fields.get("value"), 1, settings)
            internals.write_result(self._trainer, hook, name, fields)

    def _note(self, stock: Callable[..., None], hook: str, name: str, value: Any, **arguments: Any) -> None:
        settings = {key: each for key, each in arguments.items() if key not in _OF_ONE_CALL}
        settings["reduce_fx"] = getattr(settings["reduce_fx"], "__name__", settings["reduce_fx"]).lower()
        if self._calls is None:
            self._settings[hook, name] = settings
            stock(hook, name, value, **arguments | {"sync_dist_group": None})
            return
        is_tensor = isinstance(value, Tensor)
        is_weighted = is_tensor and settings["on_epoch"] and settings["reduce_fx"] in ("mean", "avg")
        size = arguments["batch_size"] or self.samples or (_extract_batch_size(self.batch) if is_weighted else 1)
        self._calls.append(Call(name, value.detach().clone() if is_tensor else None, int(size), settings))

    def _log(self, hook: str, name: str, value: Tensor | None, size: int, settings: dict[str, Any]) -> None:
        trainer = self._trainer
        self._settings[hook, name] = settings
        logged = trainer.lightning_module.get_submodule(settings["metric_attribute"]) if value is None else value
        self._stock(hook, name, logged, batch_size=size, sync_dist_fn=trainer.strategy.reduce, **settings)
