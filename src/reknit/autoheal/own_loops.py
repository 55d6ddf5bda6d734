"""Refuses training that goes through neither framework. Nothing would keep its workers' copies alike."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from reknit import heal_conf
from reknit.errors import UsageError
from reknit.frameworks.connection import latest_connection
from reknit.frameworks.patching import wrapped_function
from reknit.frameworks.wording import WITHOUT_HEALING
from reknit.recipe import UNTRACKED
from reknit.training.api import has_joined

_TRAINERS = ("transformers.trainer", "lightning.pytorch", "pytorch_lightning")
_OTHER_WAYS = f"Convert the loop to reknit.init and job.steps, or else leave out --heal. {WITHOUT_HEALING}"


def install(undo: ExitStack) -> None:
    """This closes `undo` in the first backward pass of a job that heals."""
    register_optimizer_step_pre_hook(_before_update)
    undo.enter_context(wrapped_function(torch.autograd, "backward", partial(_backward, undo)))
    undo.enter_context(wrapped_function(torch.distributed, "init_process_group", _init_process_group))


def _before_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    connection = latest_connection()
    if not (connection and connection.worker.is_in_loop):
        _refuse(f"takes a step of {type(optimizer).__name__}")


def _backward(undo: ExitStack, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """An update need not use an optimizer. A program that has a trainer may want a gradient for something else."""
    if has_joined():
        undo.close()
    elif not any(map(sys.modules.__contains__, _TRAINERS)):
        _refuse("calls backward()")
    return stock(*args, **kwargs)


def _refuse(act: str) -> None:
    conf = heal_conf.given()
    if conf and _is_in_charge(conf) and UNTRACKED not in conf.allow:
        raise UsageError(
            f"the program {act} outside the loops of transformers' Trainer and of Lightning's, which are all that "
            f"--heal can heal. Each worker would train a copy of its own. {_OTHER_WAYS}. If every worker is meant to "
            f"do this beside a trainer, launch with `--allow {UNTRACKED}`"
        )


def _init_process_group(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (conf := heal_conf.given()) and _is_in_charge(conf):
        raise UsageError(
            "the program starts a torch.distributed process group, which --heal cannot heal. If it trains with "
            "transformers' Trainer or with Lightning's, remove that call, or the setting that leads to it: to shard, "
            f"use `--heal-conf shard=model`. If it has a loop of its own, as with DDP or Accelerate: {_OTHER_WAYS}"
        )
    return stock(*args, **kwargs)


def _is_in_charge(conf: heal_conf.HealConf) -> bool:
    """Not in a forked child, nor in a script that has called `reknit.init`."""
    if os.environ.get(heal_conf.OWNER) != str(os.getpid()):
        return False
    has_own_job = has_joined() and not latest_connection()
    if has_own_job and conf.arguments:
        raise UsageError(
            f"the script calls reknit.init, so give {', '.join(conf.arguments)} to that, not to --heal-conf"
        )
    return not has_own_job
