"""Reads a DeepSpeed configuration. Its ZeRO stage becomes `shard`, and the rest must not change the result."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from reknit.errors import UsageError

_SHARD = {0: None, 1: "optimizer", 2: "optimizer", 3: "model"}
_HARMLESS = re.compile(
    r"zero_optimization\.(?!zero_quantized|.*offload|zenflow)\w+|zero_optimization\.offload_\w+\.(?!device)\w+"
    r"|(fp16|bf16|bfloat16)\.(?!enabled|.*master_weights|.*optimizer_states)\w+"
    r"|activation_checkpointing\.(?!cpu_checkpointing)\w+|optimizer\.params\.(torch_adam|fused)"
    r"|(aio|checkpoint|comms_logger|compile|csv_monitor|flops_profiler|tensorboard|timers|wandb)(\..*)?"
    r"|zero_(allow_untested_optimizer|force_ds_cpu_optimizer)|prescale_gradients|gradient_predivide_factor"
    r"|steps_per_print|wall_clock_breakdown|memory_breakdown|dump_state|sparse_gradients|(.*\.)?(_|//|#).*"
)
"""These say how DeepSpeed gets its result, or what it prints. The last are comments."""
_OFFLOADS = re.compile(r".*(offload|cpu_checkpointing).*")
_PRECISE = re.compile(r"communication_data_type|data_types\.grad_accum_dtype")
"""In float32 these change only the rounding."""
_OFF = (None, False, "none", "auto")


class Sharding(NamedTuple):
    shard: str | None
    source: str
    """What the program has asked for, such as "DeepSpeed's ZeRO stage 2"."""
    decays_all: bool = False
    """DeepSpeed's own optimizer decays biases and norms too."""


class Setting(NamedTuple):
    """One of the trainer's own."""

    name: str
    value: object


def load(config: str | Path | Mapping[str, Any]) -> dict[str, Any]:
    """Takes a file, JSON or a dict. The keys of the result are paths, such as "zero_optimization.stage"."""
    if isinstance(config, Mapping):
        return dict(_flatten(config))
    is_text = str(config).lstrip().startswith("{")
    try:
        found = json.loads(str(config) if is_text else Path(config).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"the DeepSpeed configuration {config} cannot be read: {error}") from None
    if not isinstance(found, dict):
        raise UsageError(f"the DeepSpeed configuration {config} is not a JSON object")
    return load(found)


def translate(config: Mapping[str, Any], settings: Mapping[str, Setting]) -> Sharding:
    """`config` is from `load`. `settings` has the trainer's counterpart for each path that has one."""
    for path, value in config.items():
        if path in settings:
            name, own = settings[path]
            if value not in ("auto", own):
                raise UsageError(
                    f"the DeepSpeed configuration has {path}={value}, but {name} is {own}. Under --heal the trainer's "
                    f'setting counts: make the two equal, or write "auto" for {path}'
                )
        elif _PRECISE.fullmatch(path) and value == "fp32":
            continue
        elif not (value in _OFF or _HARMLESS.fullmatch(path) or _is_switched_off(path, config)):
            raise offloading(f"DeepSpeed's {path}") if _OFFLOADS.fullmatch(path) else _unknown(path, value)
    stage = config.get("zero_optimization.stage", 0)
    if stage not in list(_SHARD):
        raise UsageError(f"the DeepSpeed configuration has the ZeRO stage {stage!r}. It must be 0, 1, 2 or 3")
    return Sharding(_SHARD[stage], f"DeepSpeed's ZeRO stage {stage}")


def offloading(setting: str) -> UsageError:
    return UsageError(
        f"{setting} offloads state to the host or to a disk, which reknit cannot do. Remove that setting, and use more "
        "GPUs if the state does not fit. To keep it, leave out --heal"
    )


def _unknown(path: str, value: object) -> UsageError:
    section = path.partition(".")[0]
    if section in ("optimizer", "scheduler"):
        remedy = f"Remove the section `{section}`, and choose the {section} in the trainer's own settings"
    else:
        remedy = "Remove it, or leave out --heal"
    return UsageError(f"DeepSpeed's {path}={value} may change the result, and --heal does not run DeepSpeed. {remedy}")


def _is_switched_off(path: str, config: Mapping[str, Any]) -> bool:
    return config.get(f"{path.partition('.')[0]}.enabled") is False


def _flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value
