"""Copies the final checkpoints of finished loops between members whose machines share no folder."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from reknit.errors import CheckpointError, FolderError
from reknit.training.checkpoints.folder import CheckpointFolder
from reknit.training.comm.group import Group
from reknit.training.rounds import outputs

_PIECE_BYTES = 16 << 20
_Newest = dict[int, tuple[int, str, int]]
"""For each loop, the step, the name and the size of its newest checkpoint."""


def copy(group: Group, folder: CheckpointFolder | None, loop: int) -> None:
    """Every member calls this, with the loop that it knows the job to be at. A disk that fails only ends its copy."""
    own: _Newest = {}
    with suppress(OSError):
        for file in reversed(folder.published()) if folder and not folder.storage.is_bucket else ():
            own[file.id.loop] = file.id.step, file.file_name, file.size
    home = f"{socket.gethostname()} {group.welcome.address} {folder}"
    homes, loops, found = zip(*group.exchange("finals", (home, loop, own), tuple[str, int, _Newest]), strict=True)
    for finished in range(1, max(loops)):
        steps = [each[finished][0] if finished in each else -1 for each in found]
        source = steps.index(max(steps))
        if folder and min(steps) < steps[source]:
            is_writer = steps[group.rank] < steps[source] and homes.index(home) == group.rank
            _, name, size = found[source][finished]
            pieces = _pieces(group, folder if group.rank == source else None, name, size)
            with suppress(OSError, CheckpointError, FolderError), ExitStack() as stack:
                copy = stack.enter_context(folder.write_file(name)) if is_writer else None
                for piece in pieces:
                    if copy is not None:
                        copy.write(piece)
            with suppress(OSError):
                all(pieces)  # The others go on, whatever has happened to this worker's disk.


def _pieces(group: Group, source: CheckpointFolder | None, name: str, size: int) -> Iterator[bytes]:
    """If the source cannot read on, every member gets an `OSError`."""
    for start in range(0, size, _PIECE_BYTES):
        own = b""
        if source is not None:
            with suppress(OSError), source.read_file(name) as file:
                file.seek(start)
                own = file.read(_PIECE_BYTES)
        piece = b"".join(outputs.all_gather(group, own, "the copy of a checkpoint"))
        if len(piece) < min(_PIECE_BYTES, size - start):
            raise OSError(f"{name} could not be read")
        yield piece
