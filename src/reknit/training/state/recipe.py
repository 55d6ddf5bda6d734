"""What makes one run another than the next: its command, its data, and its optimizers as the script has built them."""

import os
import re
import sys
from collections.abc import Mapping
from numbers import Real
from typing import Any

from msgspec import Struct
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from reknit.system import sources
from reknit.training.state.checksums import checksums
from reknit.training.state.schedulers import is_scheduler_of
from reknit.training.state.serialize import as_python
from reknit.training.state.tracked import Bookkeeping, TrackedObjects
from reknit.training.tensors import pytree

OLDER_RUN = "before format 3"
"""The id of a run that began in a format that has none."""

FIRST_RATE = "lr in the first step"
SAMPLES_IN_A_STEP = "the number of samples in a step"
"""A key of `Recipe.trainer`."""
_FEW = 1024
_NO_SETTING = re.compile(
    r"\b(params|param_names|initial_lr|_?last_(lr|epoch)|_step_count|_is_initial|_get_lr_called_within_step"
    r"|best|num_bad_epochs|cooldown_counter|T_cur|T_i|foreach|fused|capturable)\b"
)
"""These are state, or only choose among kernels."""


class Recipe(Struct, kw_only=True):
    """Checkpoints store these field names. They have the data's fingerprint and the optimizers' settings beside it."""

    job: str
    """The launch that has written the checkpoint."""
    command: list[str] | None
    classes: dict[str, str]
    """The class of each optimizer and scheduler."""
    frozen: list[str]
    """The parameters that the script had frozen when the loop began."""
    trainer: dict[str, str]
    """Under an adapter, the trainer's settings that bear on the result."""
    limits: tuple[int | None, int | None]
    """`epochs` and `max_steps`. Like `code`, they may change in a resume without `--allow changes`."""
    code: int
    """A checksum of the script's file."""
    others: dict[str, str] = {}
    """The numbers in the other tracked objects, and checksums of the small buffers, as the script has built them.

    A difference in these refuses nothing, since one may be the time.
    """

    @classmethod
    def of(
        cls,
        tracked: TrackedObjects,
        job: str,
        command: list[str] | None,
        trainer: Mapping[str, str],
        limits: tuple[int | None, int | None],
    ) -> "Recipe":
        """Call this when the loop starts, before any state is restored."""
        script = os.path.abspath(getattr(sys.modules["__main__"], "__file__", None) or "")  # noqa: PTH100 (as `sources`)
        kinds = {name: each for name, each in tracked.objects.items() if isinstance(each, Optimizer | LRScheduler)}
        return cls(
            job=job,
            command=command,
            classes={name: type(each).__name__ for name, each in kinds.items()},
            frozen=[name for parameter, name in tracked.index().parameters.items() if not parameter.requires_grad],
            trainer=dict(trainer),
            limits=limits,
            code=sources.note_imported().get(script, 0),
            others=other_settings(tracked),
        )


def group_key(name: str, number: int, key: str) -> str:
    return f"{name}.param_groups[{number}][{key!r}]"


def optimizer_settings(tracked: TrackedObjects, *, as_built: bool) -> dict[str, str]:
    """The settings of optimizers and schedulers. A scheduler has already changed its optimizer's first rate."""
    roots: dict[str, Any] = {}
    for name, optimizer in tracked.of_type(Optimizer).items():
        for number, group in enumerate(optimizer.param_groups):
            rate = {"lr": group["initial_lr"]} if as_built and "initial_lr" in group else {}
            # An `initial_lr` may be left from an earlier loop's scheduler, and the script may have set the rate since.
            if rate and not any(is_scheduler_of(each, optimizer) for each in tracked.of_type(LambdaLR).values()):
                rate[FIRST_RATE] = group["lr"]
            roots |= {group_key(name, number, key): each for key, each in (group | rate).items()}
    for name, scheduler in tracked.of_type(LRScheduler).items():
        roots |= {f"{name}.{key}": each for key, each in scheduler.state_dict().items()}
    leaves = (
        (root + pytree.keystr(path), leaf)
        for root, value in roots.items()
        if not _NO_SETTING.search(root.partition(".")[2])
        for path, leaf in pytree.tree_leaves_with_path(value, lambda part: not _has_dicts(part))
    )
    return {key: as_text(leaf) for key, leaf in leaves if not _NO_SETTING.search(key.partition(".")[2])}


def settings_as_built(objects: dict[str, Any]) -> dict[str, str]:
    """For optimizers and schedulers that are not tracked yet, and that a framework is about to load a file into."""
    tracked = TrackedObjects()
    tracked.add(objects)
    return optimizer_settings(tracked, as_built=True)


def other_settings(tracked: TrackedObjects) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, item in tracked.objects.items():
        if not isinstance(item, nn.Module | Optimizer | LRScheduler | Bookkeeping | dict):
            found |= numbers_in(name, item.state_dict())
    buffers = {name: getattr(*home) for home, name in tracked.index().buffers.items()}
    return found | small_buffer_sums(buffers)


def numbers_in(name: str, state: Any) -> dict[str, str]:
    entries = state.items() if isinstance(state, dict) else ()
    return {f"{name}.{key}": as_text(each) for key, each in entries if are_numbers(each)}


def small_buffer_sums(buffers: dict[str, Any]) -> dict[str, str]:
    small = {name: each for name, each in buffers.items() if type(each) is Tensor and each.numel() <= _FEW}
    return {name: str(each) for name, each in checksums(small).items()}


def are_numbers(value: Any) -> bool:
    items = value if isinstance(value, tuple | list) else [value]
    return len(items) <= _FEW and all(isinstance(each, Real) and not isinstance(each, bool) for each in items)


def as_text(setting: Any) -> str:
    return repr(pytree.tree_map(lambda each: each.tolist() if isinstance(each, Tensor) else as_python(each), setting))


def _has_dicts(value: Any) -> bool:
    """Whether this is a dict, or a list with one, such as the state of a scheduler that holds others."""
    return type(value) is dict or (type(value) is list and any(type(each) is dict for each in value))
