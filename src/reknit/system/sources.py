"""Checksums of the project's own Python files, so that no replacement trains with code edited since the launch."""

import functools
import os
import sys
import sysconfig
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from reknit.system import linux

_ELSEWHERE = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])
_LIBRARIES = (
    *("accelerate", "lightning", "peft", "pytorch_lightning", "sentence_transformers", "torch", "transformers", "trl"),
)
"""These are not the project's own, even where they run from a checkout."""

_checksums: dict[str, int] = {}
"""By path, as each file was when this process, or the fork server before it, first looked."""
_seen: set[str] = set()


def describe(path: str | Path, text: bytes) -> dict[str, int]:
    return {os.path.abspath(path): zlib.crc32(text)}  # noqa: PTH100 (`resolve` would follow a link that may change)


def note(path: str, text: bytes) -> None:
    """For a process that runs this text in place of what the file now has."""
    _checksums.update(describe(path, text))


def note_imported() -> dict[str, int]:
    """Call this soon after imports, since a file may be edited as soon as it has been read."""
    for name in sys.modules.keys() - _seen:
        _seen.add(name)
        # A lazy module would import all its parts if it were asked for a `__file__` that it lacks.
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if isinstance(file, str) and is_own(file):
            _checksums.update(_read(file) | _checksums)
    return {path: each for path, each in _checksums.items() if path.isprintable()}


def find_changed(expected: Mapping[str, int]) -> list[str]:
    """The files that this process has imported with other content, or would if it came to that."""
    own = note_imported()
    for path in expected.keys() - own.keys():
        own |= _read(path)
    return [path for path in expected if path in own and own[path] != expected[path]]


def find_edited_since_start() -> list[str]:
    """The imported files of which it is not known whether this process has the old text or the new."""
    started, main = time.time() - linux.age_s(os.getpid()), getattr(sys.modules["__main__"], "__file__", None)
    paths = [path for path in note_imported() if path != main]
    with suppress(OSError):
        return [path for path in paths if started < Path(path).stat().st_mtime <= time.time()]
    return []


def _read(path: str) -> dict[str, int]:
    with suppress(OSError):
        return describe(path, Path(path).read_bytes())
    return {}


def is_own_module(attributes: Mapping[str, Any]) -> bool:
    """Given a module's `vars`. The script counts wherever it is, and so does a notebook."""
    name = str(attributes.get("__name__"))
    is_library = name.partition(".")[0] in _LIBRARIES
    return name == "__main__" or (not is_library and is_own(str(attributes.get("__file__"))))


@functools.lru_cache(maxsize=4096)
def is_own(file: str) -> bool:
    return file.endswith(".py") and not is_installed(file)


def is_installed(file: str) -> bool:
    """Whether the file is that of Python, of an installed package or of reknit, and so not the project's."""
    return "-packages/" in file or file.startswith("<frozen ") or any(map(Path(file).is_relative_to, _ELSEWHERE))
