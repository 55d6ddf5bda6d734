"""`--start-method forkserver`: the guard does the slow imports once, and each child then acts as a fresh Python."""

import builtins
import gc
import importlib
import os
import pkgutil
import runpy
import sys
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

import reknit
from reknit.supervisor.process.program import Program

# The first optimizer that a script builds imports `torch._dynamo`, which takes as long as torch itself.
_ALWAYS = ("torch", "torch._dynamo", reknit._HOMES["init"])
_LAUNCHER_FILES = (__file__, "<frozen runpy>")


def prepare(program: Program, preload: list[str]) -> str | None:
    """Import the modules that the workers share. If that makes forking impossible, return the reason."""
    sys.argv = [program.target, *program.arguments]
    if not os.environ.get("PYTHONSAFEPATH") or _is_archive(program):
        sys.path.insert(0, _first_on_path(program))
    gc.disable()  # Collections find next to nothing in torch's imports, and take a fifth of their time.
    problem = _import(_ALWAYS)
    gc.enable()
    return problem or _import(preload)


def _import(names: Iterable[str]) -> str | None:
    for name in names:
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:
            return f"the fork server cannot import {name}: {type(error).__name__}: {error}"
        if sys.modules["torch"].cuda.is_initialized():
            return f"--preload {name} initialises CUDA, which a forked worker cannot use: import it in the script only"
    gc.freeze()  # A collection in a child would touch, and so copy, every page of these modules.
    return None


def run(program: Program) -> None:
    """In a child: run the program as `__main__`, and leave the rest to the interpreter's own exit."""
    _reseed()
    importlib.invalidate_caches()
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    try:
        if program.kind == "module" or _is_archive(program):
            # The interpreter calls this too. `run_module` would remove `__main__` before the exit handlers run.
            is_module = program.kind == "module"
            runpy._run_module_as_main(program.target if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        else:
            path = Path(program.target).absolute()
            vars(main).update(__file__=str(path), __cached__=None, __loader__=SourceFileLoader("__main__", str(path)))
            exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename in _LAUNCHER_FILES:
            frames = frames.tb_next
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error.with_traceback(frames), frames
        sys.excepthook(type(error), error, frames)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


def _reseed() -> None:
    """Python reseeds `random` at a fork, but these two would give every worker the same numbers."""
    sys.modules["torch"].default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _is_archive(program: Program) -> bool:
    """A folder or a zip file, which Python runs by its `__main__.py`."""
    return program.kind == "script" and pkgutil.get_importer(program.target) is not None


def _first_on_path(program: Program) -> str:
    if program.kind == "module":
        return str(Path.cwd())
    target = Path(program.target)
    return str(target.absolute() if _is_archive(program) else target.resolve().parent)
