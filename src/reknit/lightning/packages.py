"""Lightning comes as two packages with the same code and different classes. The adapter serves both."""

import importlib
import importlib.util
from operator import attrgetter
from types import ModuleType
from typing import Any

_NAMES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_INSTALLED = [module for top, module in _NAMES.items() if importlib.util.find_spec(top)]
PACKAGES = [importlib.import_module(name) for name in _INSTALLED or ["lightning.pytorch"]]


def each(name: str) -> tuple[Any, ...]:
    """`name` is as in "loggers.CSVLogger"."""
    return tuple(map(attrgetter(name), PACKAGES))


def package_of(value: object) -> ModuleType:
    """The one from whose classes that of `value` derives."""
    homes = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return next(package for package in PACKAGES if package.__name__.partition(".")[0] in homes)


def is_lightnings(module: str) -> bool:
    return module.startswith(("lightning.", "lightning_fabric.", "lightning_utilities.", "pytorch_lightning."))
