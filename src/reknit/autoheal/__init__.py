"""`reknit run --heal`: heals a program that does not know of reknit.

The supervisor puts `boot/` on each worker's `PYTHONPATH`. When the program imports torch, `boot/sitecustomize.py` calls
`install`. That imports no framework. It waits for the program's own imports, since some programs, such as Unsloth,
depend on their order. An adapter is loaded only when the program first uses its framework.
"""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime
from types import ModuleType, SimpleNamespace
from typing import Any

from reknit import heal_conf
from reknit.autoheal import launchers, own_loops
from reknit.autoheal.imports import after_import
from reknit.errors import UsageError
from reknit.frameworks.patching import wrap_for_good
from reknit.frameworks.wording import WITHOUT_HEALING

_OF_TRANSFORMERS = [
    ("transformers.training_args", "TrainingArguments", "__post_init__"),
    ("accelerate.state", "PartialState", "__init__"),
]
_OF_LIGHTNING = [
    (f"{package}.{module}", kind, "__init__")
    for package in ("lightning.pytorch", "pytorch_lightning")
    for module, kind in [("trainer.trainer", "Trainer"), ("strategies.deepspeed", "DeepSpeedStrategy")]
]
"""The methods that a framework's hook must come before."""


def install() -> None:
    """From now on this process is the program, and its children are left alone."""
    os.environ[heal_conf.OWNER] = str(os.getpid())
    after_import("hydra.core.utils", _prepare_hydra)
    for module in ("axolotl", "swift.utils"):
        after_import(module, _refuse_tool)
    until_joined = ExitStack()
    launchers.install(until_joined)
    own_loops.install(until_joined)
    _Hook("reknit.lightning.hook", _OF_LIGHTNING)
    if importlib.util.find_spec("transformers"):  # Accelerate may be installed without it.
        _Hook("reknit.transformers.hook", _OF_TRANSFORMERS)


def _prepare_hydra(utils: ModuleType) -> None:
    """Hydra names its output folder by `${now:...}`, so each replacement would make one of its own."""
    started = datetime.fromtimestamp(float(os.environ[heal_conf.STARTED]))
    vars(utils)["datetime"] = SimpleNamespace(now=lambda: started)
    os.environ.setdefault("HYDRA_FULL_ERROR", "1")  # Or it would catch a refusal, and print that in every worker.


def _refuse_tool(module: ModuleType) -> None:
    name = "Axolotl" if module.__name__ == "axolotl" else "ms-swift"
    raise UsageError(
        f"--heal cannot heal {name}, which asks torch.distributed itself for the main process and for sums over the "
        f"ranks. Without a process group each worker would act alone. Leave out --heal. {WITHOUT_HEALING}"
    )


class _Hook:
    """Installs a framework's hook when one of its methods is first called, and then begins that call again."""

    def __init__(self, name: str, methods: list[tuple[str, str, str]]) -> None:
        self._name = name
        self._is_installed = False
        for module, kind, method in methods:
            after_import(module, functools.partial(self._watch, kind, method))

    def _watch(self, kind: str, method: str, module: ModuleType) -> None:
        """The wrapper stays, since the program may have put one of its own around it."""
        owner = getattr(module, kind)

        def first_use(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._is_installed:
                return stock(*args, **kwargs)
            self._is_installed = True
            importlib.import_module(self._name).install()
            return getattr(owner, method)(*args, **kwargs)

        wrap_for_good(owner, method, first_use)
