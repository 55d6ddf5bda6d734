"""The world that a framework's program is shown, as far as that is known before the program has started.

A program may compute with the world size in its first line, but `reference_world_size` and `checkpoint_dir` come only
with `heal`. So the supervisor guesses, from what earlier launches have left in the run folder.
"""

from contextlib import suppress
from pathlib import Path

VARIABLE = "REKNIT_REFERENCE"
"""The guess, and 1 if the worker starts as the lead or else 0, as in "8,0"."""
NOTE = "reference-world-size"
"""Names a file in the run folder, and the topic of a note in the checkpoint folder."""


def guess(run_dir: Path) -> int | None:
    """None means that the job will take the number of workers that it is launched with."""
    with suppress(OSError, ValueError):
        return int((run_dir / NOTE).read_text())
    with suppress(OSError, ValueError):
        names = [path.name for path in (run_dir / "checkpoints").iterdir()]
        notes = [name.removeprefix(f".{NOTE}-") for name in names if name.startswith(f".{NOTE}-")]
        if notes and any(name.endswith(".pt") for name in names):
            return int(notes[0])
    return None


def remember(run_dir: Path, size: int | None) -> None:
    """For the workers that start later. None means that `guess` needs no help."""
    with suppress(OSError):
        if size is None:
            (run_dir / NOTE).unlink(missing_ok=True)
        elif guess(run_dir) != size:
            (run_dir / NOTE).write_text(str(size))
