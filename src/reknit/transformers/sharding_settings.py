"""Takes DeepSpeed and FSDP out of a Trainer's arguments and out of Accelerate's variables, and says what they asked."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from reknit.errors import UsageError
from reknit.frameworks import deepspeed
from reknit.frameworks.deepspeed import Setting, Sharding
from reknit.transformers import refusals

_SWITCHES = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP")
_IN_VARIABLES = {
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": ("zero_optimization.stage", int),
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": ("zero_optimization.offload_optimizer.device", str),
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": ("zero_optimization.offload_param.device", str),
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": ("gradient_accumulation_steps", int),
    "ACCELERATE_GRADIENT_CLIPPING": ("gradient_clipping", float),
}
_DEFAULTS_OF_ADAM = {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0}
_OFFLOADS_OF_FSDP = ("offload", "cpu_offload", "offload_params", "activation_checkpointing_offload")


def hide_from_accelerate() -> None:
    """Each switch gets another name, which a program that this process becomes will find too."""
    for name in _SWITCHES:
        if _is_on(os.environ.pop(name, "")):
            os.environ[f"REKNIT_{name}"] = "true"


@contextmanager
def taken_from(args: Any) -> Iterator[list[Sharding]]:
    """Encloses `__post_init__`, after which the list has the sharding that was asked for, if any."""
    hide_from_accelerate()
    others = {"Megatron-LM": "ACCELERATE_USE_MEGATRON_LM", "parallelism_config": "ACCELERATE_USE_PARALLELISM_CONFIG"}
    refusals.FRAMEWORK.refuse({name: _is_on(os.environ.get(variable)) for name, variable in others.items()})
    config = deepspeed.load(args.deepspeed) if args.deepspeed else _deepspeed_in_variables()
    found = [_from_fsdp(args)] if args.fsdp or "REKNIT_ACCELERATE_USE_FSDP" in os.environ else []
    args.deepspeed = args.fsdp_config = None
    args.fsdp = type(args).fsdp
    yield found
    if config is not None:
        found.append(_from_deepspeed(config, args))


def _deepspeed_in_variables() -> dict[str, Any] | None:
    if "REKNIT_ACCELERATE_USE_DEEPSPEED" not in os.environ:
        return None
    if (file := os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")) != "none":
        return deepspeed.load(file)
    given = {name: each for name in _IN_VARIABLES if (each := os.environ.get(name, "none")) not in ("none", "auto")}
    return {"zero_optimization.stage": 2} | {
        path: kind(given[name]) for name, (path, kind) in _IN_VARIABLES.items() if name in given
    }


def _from_deepspeed(config: dict[str, Any], args: Any) -> Sharding:
    names = {
        "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
        "gradient_accumulation_steps": "gradient_accumulation_steps",
        "gradient_clipping": "max_grad_norm",
        "optimizer.params.lr": "learning_rate",
        "optimizer.params.eps": "adam_epsilon",
        "optimizer.params.weight_decay": "weight_decay",
    }
    batch = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    settings = {path: Setting(name, getattr(args, name)) for path, name in names.items()} | {
        "train_batch_size": Setting("the Trainer's batch", batch),
        "fp16.enabled": Setting("fp16", bool(args.fp16)),
        "bf16.enabled": Setting("bf16", bool(args.bf16)),
        "optimizer.params.betas": Setting("(adam_beta1, adam_beta2)", [args.adam_beta1, args.adam_beta2]),
    }
    is_adam = str(config.get("optimizer.type")).lower() in ("adam", "adamw")
    if is_adamw := is_adam and bool(config.get("optimizer.params.adam_w_mode", True)):
        config = {f"optimizer.params.{name}": each for name, each in _DEFAULTS_OF_ADAM.items()} | config
        config |= dict.fromkeys(("optimizer.type", "optimizer.params.adam_w_mode"))
        if not args.optim.value.startswith("adamw_torch"):
            args.optim = type(args.optim)("adamw_torch")
    return deepspeed.translate(config, settings)._replace(decays_all=is_adamw)


def _from_fsdp(args: Any) -> Sharding:
    words = args.fsdp.split() if isinstance(args.fsdp, str) else args.fsdp if isinstance(args.fsdp, list) else []
    config: dict[str, Any] = {name.lower(): each for name, each in os.environ.items() if name.startswith("FSDP_")}
    config |= deepspeed.load(args.fsdp_config or {}) | {getattr(word, "value", word): True for word in words}
    config = {name.removeprefix("fsdp_"): each for name, each in config.items()}
    for name in _OFFLOADS_OF_FSDP:
        if _is_on(config.get(name)):
            raise deepspeed.offloading(f"FSDP's {name}")
    if _is_on(config.get("xla")):
        raise UsageError("FSDP's xla is for TPUs, on which reknit does not run. Leave out --heal")
    if _is_on(config.get("activation_checkpointing")):
        args.gradient_checkpointing = True
    strategies = {str(config.get(name)).lower() for name in ("sharding_strategy", "reshard_after_forward")}
    return Sharding(None, "FSDP's no_shard") if "no_shard" in {*config, *strategies} else Sharding("model", "FSDP")


def _is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true", "yes")
