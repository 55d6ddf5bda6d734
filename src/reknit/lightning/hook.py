"""`reknit run --heal` for Lightning: each `Trainer` gets a `ReknitStrategy` in place of the one that it asks for."""

import inspect
import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from reknit.errors import UsageError
from reknit.frameworks import deepspeed
from reknit.frameworks.deepspeed import Setting, Sharding
from reknit.frameworks.patching import wrap_for_good
from reknit.lightning import internals, packages, refusals
from reknit.lightning.strategy import ReknitStrategy

_PLUGINS = ("precision_plugin", "checkpoint_io")
_CHANGE_THE_RESULT = ("ddp_comm_hook", "model_averaging_period", "mixed_precision")
_OFFLOADS = ("offload_optimizer", "offload_parameters", "cpu_checkpointing")


def install() -> None:
    for package in packages.PACKAGES:
        wrap_for_good(package.Trainer, "__init__", partial(_make_trainer, package.strategies))
        wrap_for_good(package.strategies.DeepSpeedStrategy, "__init__", _note_arguments)


def _note_arguments(stock: Callable[..., None], strategy: Any, *args: Any, **kwargs: Any) -> None:
    """Lightning's own constructor would import DeepSpeed. A program may go on to edit the strategy's `config`."""
    strategy.arguments = arguments = inspect.signature(stock).bind(strategy, *args, **kwargs).arguments
    strategy.config = arguments["edits"] = defaultdict[str, Any](dict)


def _make_trainer(strategies: Any, stock: Callable[..., None], trainer: Any, **settings: Any) -> None:
    given = settings.get("strategy", "auto")
    if not isinstance(given, ReknitStrategy) and given != "reknit":
        kind, arguments = _describe(given, strategies)
        settings["strategy"] = ReknitStrategy.in_place_of(_sharding(kind, arguments, strategies, settings))
        if plugins := [arguments[name] for name in _PLUGINS if arguments.get(name)]:
            others = settings.get("plugins") or []
            settings["plugins"] = [*plugins, *(others if isinstance(others, list | tuple) else [others])]
    stock(trainer, **settings | {"devices": 1, "num_nodes": 1})  # Each worker sees only its own GPU.


def _describe(strategy: Any, strategies: Any) -> tuple[type, dict[str, Any]]:
    """Returns its class, and the arguments of that."""
    if not isinstance(strategy, str):
        return type(strategy), getattr(strategy, "arguments", None) or internals.arguments_of(strategy)
    registered = dict(strategies.StrategyRegistry.items())
    if (name := "ddp" if strategy == "auto" else strategy.lower()) not in registered:
        raise UsageError(f"Lightning has no strategy {strategy!r}")
    return registered[name]["strategy"], registered[name]["init_params"]


def _sharding(kind: type, arguments: dict[str, Any], strategies: Any, settings: dict[str, Any]) -> Sharding | None:
    is_known = kind in (strategies.DDPStrategy, strategies.FSDPStrategy, strategies.DeepSpeedStrategy)
    refusals.FRAMEWORK.refuse({f"the strategy {kind.__name__}": not is_known})
    refusals.FRAMEWORK.refuse({f"{kind.__name__}'s {name}": arguments.get(name) for name in _CHANGE_THE_RESULT})
    if kind is strategies.DeepSpeedStrategy:
        return _from_deepspeed(arguments, settings)
    if kind is strategies.DDPStrategy:
        return None
    offload = arguments.get("cpu_offload")
    if getattr(offload, "offload_params", offload):
        raise deepspeed.offloading("FSDPStrategy's cpu_offload")
    is_whole = str(arguments.get("sharding_strategy")).upper().endswith("NO_SHARD")
    return Sharding(None, "FSDP's NO_SHARD") if is_whole else Sharding("model", "FSDP")


def _from_deepspeed(arguments: dict[str, Any], settings: dict[str, Any]) -> Sharding:
    if given := arguments.get("config") or os.environ.get("PL_DEEPSPEED_CONFIG_PATH"):
        config = deepspeed.load(given)
    else:
        config = {name: arguments.get(name) for name in _OFFLOADS}
        config["zero_optimization.stage"] = arguments.get("stage", 2) * arguments.get("zero_optimization", True)
    config |= deepspeed.load(arguments.get("edits", {}))
    config.pop("train_micro_batch_size_per_gpu", None)  # Lightning uses it only for DeepSpeed's log.
    precision = str(settings.get("precision"))
    return deepspeed.translate(
        config,
        {
            "gradient_clipping": Setting("gradient_clip_val", settings.get("gradient_clip_val") or 0.0),
            "fp16.enabled": Setting("whether precision is 16", precision.startswith("16")),
            "bf16.enabled": Setting("whether precision is bf16", precision.startswith("bf16")),
        },
    )
