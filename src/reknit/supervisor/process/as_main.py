"""Runs the user's program in a process that Python did not start on it.

That is a fork server's child, or a replacement that must run the script as it was before an edit.
"""

import builtins
import importlib.util
import json
import linecache
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from reknit.supervisor.process.program import Program
from reknit.system import sources

_LAUNCHER_FILES = (__file__, "<frozen runpy>")


def command(program: Program) -> list[str]:
    """For a fresh interpreter."""
    if program.kept is None:
        return program.command()
    return [program.python, "-P", "-u", "-c", f"from {__name__} import main; main()", json.dumps(program)]


def main() -> None:
    prepare(program := Program(*json.loads(sys.argv[1])))
    run(program)


def prepare(program: Program) -> None:
    sys.argv = [program.target, *program.arguments]
    if not os.environ.get("PYTHONSAFEPATH") or _is_archive(program):
        sys.path.insert(0, _first_on_path(program))


def run(program: Program) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    try:
        if program.kept is None and (program.kind == "module" or _is_archive(program)):
            # The interpreter calls this too. `run_module` would remove `__main__` before the exit handlers run.
            is_module = program.kind == "module"
            runpy._run_module_as_main(program.target if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        else:
            _run_text(program, main)
    except SystemExit:
        raise
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename in _LAUNCHER_FILES:
            frames = frames.tb_next
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error.with_traceback(frames), frames
        sys.excepthook(type(error), error, frames)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


def _run_text(program: Program, main: ModuleType) -> None:
    path, copy = program.kept or (str(Path(program.target).absolute()), program.target)
    sources.note(path, text := Path(copy).read_bytes())
    if program.kept:  # Tracebacks and `inspect` must show these lines too. An entry with no time never goes stale.
        linecache.cache[path] = len(text), None, importlib.util.decode_source(text).splitlines(keepends=True), path
    vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    if program.kind == "module":
        name = f"{program.target}.__main__" if Path(path).stem == "__main__" else program.target
        main.__spec__, main.__package__ = importlib.util.spec_from_file_location(name, path), name.rpartition(".")[0]
        sys.argv[0] = path
        if main.__package__:
            importlib.import_module(main.__package__)
    exec(compile(text, path, "exec", dont_inherit=True), vars(main))


def _is_archive(program: Program) -> bool:
    """A folder or a zip file, which Python runs by its `__main__.py`."""
    return program.kind == "script" and pkgutil.get_importer(program.target) is not None


def _first_on_path(program: Program) -> str:
    if program.kind == "module":
        return str(Path.cwd())
    target = Path(program.target)
    return str(target.absolute() if _is_archive(program) else target.resolve().parent)
