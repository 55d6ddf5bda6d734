"""Python runs this at its start, under `reknit run --heal`. It needs only the standard library.

A process that never imports torch is a wrapper, as a shell is, and passes the hook on. The first that does is the
program. Among its children, only another launcher takes the hook over.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import PurePath
from types import ModuleType
from typing import Any

_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed")


class _AfterTorch:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        if spec := next(filter(None, others), None):
            self._loader: Any = spec.loader
            spec.loader = self  # type: ignore[assignment]
        return spec

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def exec_module(self, torch: Any) -> None:
        torch.__loader__ = torch.__spec__.loader = self._loader
        self._loader.exec_module(torch)
        sys.meta_path.remove(self)
        if importlib.util.find_spec("reknit") is None:
            sys.exit(f"reknit: --heal needs reknit in the program's own environment. Install it for {sys.executable}")
        importlib.import_module("reknit.autoheal").install()


def _is_meant_for_this_process() -> bool:
    own = str(os.getpid())
    is_launcher = any(PurePath(word).name.startswith(_LAUNCHERS) for word in sys.orig_argv[1:4])
    return os.environ.get("REKNIT_HEAL_PID", own) == own or is_launcher


def _hidden_sitecustomize() -> ModuleType | None:
    """That of the user, or of the system, which this file would otherwise replace."""
    sys.path[:] = [each for each in sys.path if each != str(PurePath(__file__).parent)]
    spec = PathFinder.find_spec("sitecustomize")
    return importlib.util.module_from_spec(spec) if spec else None


try:
    if _hidden := _hidden_sitecustomize():
        sys.modules["sitecustomize"] = _hidden
        _hidden.__loader__.exec_module(_hidden)  # type: ignore[union-attr]
finally:
    if _is_meant_for_this_process():
        sys.meta_path.insert(0, _AfterTorch())
