"""`--start-method forkserver`: the guard does the slow imports once, and each child then acts as a fresh Python."""

import gc
import importlib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import reknit
from reknit import heal_conf
from reknit.supervisor.process import as_main
from reknit.supervisor.process.program import Program
from reknit.system import collector, sources

# The first optimizer that a script builds imports `torch._dynamo`, which takes as long as torch itself.
_ALWAYS = ("torch", "torch._dynamo", reknit._HOMES["init"])
_ADAPTERS = ("reknit.transformers.launch", "reknit.lightning.strategy")
_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


def prepare(program: Program, preload: list[str]) -> str | None:
    """Import the modules that the workers share. If that makes forking impossible, return the reason."""
    as_main.prepare(program)
    gc.disable()  # Collections find next to nothing in torch's imports, and take a fifth of their time.
    with _leaving_the_driver_alone():
        problem = _import(_ALWAYS)
        gc.enable()
        problem = problem or _import(preload)
    sources.note_imported()  # Later edits of these modules reach no worker.
    return problem


@contextmanager
def _leaving_the_driver_alone() -> Iterator[None]:
    """Many imports call `torch.cuda.is_available()`, which by default starts CUDA's driver and so spoils every fork."""
    was_set = _ASK_NVML in os.environ
    os.environ.setdefault(_ASK_NVML, "1")
    yield
    if not was_set:
        del os.environ[_ASK_NVML]


def _import(names: Iterable[str]) -> str | None:
    for name in names:
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:
            return f"the fork server cannot import {name}: {type(error).__name__}: {error}"
        if sys.modules["torch"].cuda.is_initialized():
            return f"--preload {name} initialises CUDA, which a forked worker cannot use: import it in the script only"
    collector.freeze()  # A collection in a child would touch, and so copy, every page of these modules.
    return None


def run(program: Program) -> None:
    """In a child: run the program as `__main__`, and leave the rest to the interpreter's own exit."""
    _reseed()
    importlib.invalidate_caches()
    for adapter in filter(None, map(sys.modules.get, _ADAPTERS)):  # It was preloaded, and saw no worker's variables.
        adapter.prepare_worker()
    if heal_conf.given():  # No interpreter starts here, to find the hook on its path.
        importlib.import_module("reknit.autoheal").install()
    as_main.run(program)


def _reseed() -> None:
    """Python reseeds `random` at a fork, but these two would give every worker the same numbers."""
    sys.modules["torch"].default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
