"""A program that publishes the files that a worker has left in a temporary folder. `api.last_step` says why.

It reads a `Request` from its standard input, and imports no torch.
"""

import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from reknit.errors import CheckpointError, ReknitError
from reknit.training.checkpoints.folder import CheckpointFolder, CheckpointId, root_cause

_PARTS_TIMEOUT_S = 600.0
_LOOK_S = 0.2


class Checkpoint(msgspec.Struct):
    id: CheckpointId
    own_part: str | None
    has_main: bool
    parts: list[str]
    progress: dict[str, Any]


class Request(msgspec.Struct):
    location: bytes
    job: str
    keep: int
    spool: bytes
    checkpoints: list[Checkpoint]


def publish(request: Request) -> None:
    folder = CheckpointFolder(os.fsdecode(request.location))
    spool = Path(os.fsdecode(request.spool))
    folder.claim(request.job, is_initial=False)
    try:
        for each in request.checkpoints:
            if each.own_part:
                _copy(spool / each.own_part, folder, each.own_part)
            if each.has_main:
                _await_parts(folder, each.parts)
                if id := folder.free_id(each.id):
                    _copy(spool / each.id.file_name, folder, id.file_name)
                    with suppress(OSError):
                        folder.prune(id, request.keep, each.progress)
                        folder.prune_parts(id, each.parts)
    finally:
        folder.release()


def _copy(path: Path, folder: CheckpointFolder, name: str) -> None:
    with path.open("rb") as source, folder.write_file(name, path.stat().st_size) as target:
        shutil.copyfileobj(source, target)


def _await_parts(folder: CheckpointFolder, names: list[str]) -> None:
    deadline = time.monotonic() + _PARTS_TIMEOUT_S
    while names and (missing := folder.storage.unpublished(names)):
        if time.monotonic() > deadline:
            raise CheckpointError(f"no worker has written {folder.path_of(missing[0])}")
        time.sleep(_LOOK_S)


if __name__ == "__main__":
    try:
        publish(msgspec.json.decode(sys.stdin.buffer.read(), type=Request))
    except (OSError, ReknitError) as error:
        sys.exit(root_cause(error))
