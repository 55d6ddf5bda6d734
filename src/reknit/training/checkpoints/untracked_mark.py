"""A file that says of all of a run's checkpoints, earlier and later, that they lack some of the script's state."""

from contextlib import suppress

import msgspec

from reknit.training.checkpoints.folder import CheckpointFolder

_FILE = ".untracked"


class Mark(msgspec.Struct):
    run: str
    code: int
    """As in the recipe."""
    reason: str


def write(folder: CheckpointFolder, mark: Mark) -> bool:
    """Returns whether that has worked."""
    with suppress(OSError):
        with folder.storage.create(_FILE) as file:
            file.write(msgspec.json.encode(mark))
        return True
    return False


def read(folder: CheckpointFolder, run: str) -> Mark | None:
    """A file that was cut short still counts."""
    if _FILE not in folder.storage.sizes():
        return None
    with folder.storage.open(_FILE) as file, suppress(msgspec.DecodeError):
        mark = msgspec.json.decode(file.read(), type=Mark)
        return mark if mark.run == run else None
    return Mark(run, 0, "the script has untracked state")


def remove(folder: CheckpointFolder) -> None:
    with suppress(OSError):
        folder.storage.remove(_FILE)
