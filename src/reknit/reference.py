"""The world that a framework's program is shown, as far as that is known before the program has started.

A program may compute with the world size in its first line, but `reference_world_size` and `checkpoint_dir` come only
with `heal`. So the supervisor guesses, from what earlier launches have left in the run folder.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

VARIABLE = "REKNIT_REFERENCE"
"""The guess, and 1 if the worker starts as the lead or else 0, as in "8,0"."""
NOTE = "reference-world-size"
"""Names a file in the run folder, and the topic of a note in the checkpoint folder."""


def guess(run_dir: Path) -> int | None:
    """None means that the job will take the number of workers that it is launched with."""
    with suppress(OSError, ValueError):
        return int((run_dir / NOTE).read_text())
    with suppress(OSError):
        return _noted_among(path.name for path in (run_dir / "checkpoints").iterdir())
    return None


def noted_in(checkpoint_dir: str | None) -> int | None:
    """For a folder or a bucket that is named at the launch."""
    if checkpoint_dir is None:
        return None
    import fsspec

    with suppress(Exception):  # Each kind of bucket has its own errors. The workers will meet them too, and say so.
        system, folder = fsspec.core.url_to_fs(checkpoint_dir)
        return _noted_among(PurePosixPath(each).name for each in system.ls(folder, detail=False))
    return None


def _noted_among(files: Iterable[str]) -> int | None:
    names = list(files)
    notes = [found[1] for name in names if (found := re.fullmatch(rf"\.{NOTE}-(\d+)", name))]
    return int(notes[0]) if notes and any(name.endswith(".pt") for name in names) else None


def remember(run_dir: Path, size: int | None) -> None:
    """For the workers that start later. None means that `guess` needs no help."""
    with suppress(OSError):
        if size is None:
            (run_dir / NOTE).unlink(missing_ok=True)
        elif guess(run_dir) != size:
            (run_dir / NOTE).write_text(str(size))
