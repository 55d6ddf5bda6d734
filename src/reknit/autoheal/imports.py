"""Calls a function as soon as the program has imported a module."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], None]
_waiting: dict[str, Callback] = {}


def after_import(name: str, callback: Callback) -> None:
    """At once, if that has happened already."""
    if module := sys.modules.get(name):
        callback(module)
        return
    _waiting[name] = callback
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        others = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        if spec := next(filter(None, others), None):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """A module may be looked for without being imported, so the callback waits until it has run."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if callback := _waiting.pop(module.__name__, None):
            callback(module)


_FINDER = _Finder()
