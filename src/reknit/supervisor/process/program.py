"""The user's program: how to start it, and what can be told about it without running it."""

import ast
import os
import re
import shlex
import shutil
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Literal, NamedTuple

from reknit.errors import UsageError
from reknit.masking import mask_arguments
from reknit.supervisor.process.kept_rank import acts_on_a_kept_rank

_TOOLS = ("trl", "llamafactory", "llamafactory-cli", "lmf", "axolotl")
_TRAINERS = re.compile(r"(lightning|pytorch_lightning|trl)\b(?!.*[Ff]abric)|(sentence_)?transformers\..*Trainer$")


class Program(NamedTuple):
    kind: Literal["script", "module", "executable"]
    target: str
    arguments: tuple[str, ...] = ()
    python: str = sys.executable
    kept: tuple[str, str] | None = None
    """The path of its source file, and that of an earlier copy which is to run in its place."""

    def command(self) -> list[str]:
        prefix = {"script": [self.python, "-u"], "module": [self.python, "-u", "-m"], "executable": []}
        return [*prefix[self.kind], self.target, *self.arguments]

    def as_typed(self) -> str:
        """As it would follow the flags of `reknit run`, with its secrets masked."""
        flag = {"script": [], "module": ["-m"], "executable": ["--no-python"]}[self.kind]
        return shlex.join([*flag, self.target, *mask_arguments(self.arguments)])

    def check(self) -> None:
        """Raise one error now for a program that every worker would fail to start."""
        if self.kind == "script":
            if not Path(self.target).exists():
                raise UsageError(f"the script {self.target} does not exist")
            if not os.access(self.target, os.R_OK):
                raise UsageError(f"the script {self.target} is not readable")
        if shutil.which(executable := self.command()[0]) is None:
            raise UsageError(f"{executable} is not an executable file, here or on the PATH")

    def calls_init(self) -> bool:
        """Whether the program's own text calls `reknit.init` or imports an adapter. Its modules are not looked at."""
        return _calls_init(self._parse()) or self.imports_an_adapter()

    def imports_an_adapter(self) -> bool:
        return any(map(self.imports, ("reknit.transformers", "reknit.lightning")))

    def imports(self, module: str) -> bool:
        return module in _imported(self._parse())

    def keeps_its_rank(self) -> bool:
        return acts_on_a_kept_rank(self._parse())

    def could_heal(self) -> bool:
        """Whether it seems to train with a framework that `--heal` knows."""
        tree = self._parse()
        used = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
        name = self.target.partition(".")[0] if self.kind == "module" else Path(self.target).name
        return name in _TOOLS or any(map(_TRAINERS.match, [*_imported(tree), *used]))

    def _parse(self) -> ast.AST:
        source = self.source_file()
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(source.read_bytes() if source is not None and source.is_file() else "")
        except (OSError, SyntaxError, ValueError, RecursionError):
            return ast.parse("")  # The workers will say what is wrong with it.

    def source_file(self) -> Path | None:
        if self.kind == "module":
            return _module_source(self.target)
        path = Path(self.target)
        return None if self.kind == "executable" else path / "__main__.py" if path.is_dir() else path


def _module_source(name: str) -> Path | None:
    """Unlike `importlib.util.find_spec`, this does not import the packages on the way."""
    folders = [str(Path.cwd()), *sys.path]
    for part in [*name.split("."), "__main__"]:
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return None
        if spec.submodule_search_locations is None:
            return Path(spec.origin) if spec.origin else None
        folders = list(spec.submodule_search_locations)
    return None


def _imported(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module or "", *(f"{node.module}.{alias.name}" for alias in node.names))


def _calls_init(tree: ast.AST) -> bool:
    spellings = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                if alias.name == "reknit" or (alias.name.startswith("reknit.") and not alias.asname):
                    spellings.add(f"{alias.asname or 'reknit'}.init")
        elif isinstance(node, ast.ImportFrom) and node.module == "reknit" and not node.level:
            spellings |= {alias.asname or "init" for alias in node.names if alias.name in ("init", "*")}
    return bool(spellings) and any(
        isinstance(node, ast.Call) and ast.unparse(node.func) in spellings for node in ast.walk(tree)
    )
