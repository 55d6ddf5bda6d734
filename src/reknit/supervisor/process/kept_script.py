"""Keeps the text that a job was launched with, since people edit a script while it runs."""

import zipfile
from contextlib import suppress
from pathlib import Path

from reknit.supervisor.process.program import Program
from reknit.system import sources


class KeptScript:
    def __init__(self, program: Program, folder: Path) -> None:
        """`folder` is private to this supervisor."""
        self._path, self._copy = program.source_file(), folder / "script"
        self._text = self._read()
        self.checksums: dict[str, int] = {}
        """The checksums of the script, and of the modules that this node's workers have imported."""
        if self._path and self._text is not None and str(self._path.absolute()).isprintable():
            self.checksums = sources.describe(self._path, self._text)

    def stand_in(self) -> tuple[str, str] | None:
        """`Program.kept` for a replacement, if the file is no longer as it was."""
        if self._path is None or self._text is None or self._read() == self._text:
            return None
        if not self._copy.exists():
            self._copy.write_bytes(self._text)
        return str(self._path.absolute()), str(self._copy)

    def _read(self) -> bytes | None:
        with suppress(OSError):
            if self._path and self._path.is_file() and not zipfile.is_zipfile(self._path):
                return self._path.read_bytes()
        return None
