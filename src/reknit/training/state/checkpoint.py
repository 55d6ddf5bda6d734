"""Writes and reads checkpoint files: their names, their checksum, and a folder of them.

A file is what `torch.save` writes, a zip archive, whose comment is the SHA-256 of every byte before it. So
`torch.load` opens it as it is, and one rename publishes it together with its checksum.
"""

import contextlib
import hashlib
import os
import pickle
import re
import secrets
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from reknit.errors import CheckpointError
from reknit.training import failpoints
from reknit.training.failpoints import Failpoint
from reknit.training.state.compatibility import from_format_1

FORMAT = 2

_NAME = re.compile(r"step-(\d+)-v(\d+)\.pt(\.\w+\.partial)?")
_MARK = b"reknit sha256 "
_COMMENT_SIZE = len(_MARK) + 64


class CheckpointId(NamedTuple):
    """Orders checkpoints. `version` is that of the group that wrote one, and only rises from run to run."""

    step: int
    version: int


class CheckpointFile(NamedTuple):
    id: CheckpointId
    path: Path


def load_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The tracked state in a checkpoint, or in a folder's newest, by tracked name. Tensors are on the CPU."""
    file = Path(path)
    if file.is_dir():
        folder = file / "checkpoints" if not _list(file) and (file / "checkpoints").is_dir() else file
        found = find_newest(folder, lambda message: warnings.warn(message, stacklevel=4))
        if found is None:
            raise CheckpointError(f"there is no checkpoint in {file}")
        file = found.path
    elif damage := _find_damage(file):
        raise CheckpointError(f"cannot load {file}: {damage}")
    state: dict[str, Any] = read(file)["state"]
    return state


def find_newest(folder: Path, warn: Callable[[str], None]) -> CheckpointFile | None:
    """The newest checkpoint that is whole, or None if the folder has none at all."""
    damaged = []
    for found in sorted(_list(folder), reverse=True):
        if damage := _find_damage(found.path):
            damaged.append(f"{found.path}: {damage}")
            continue
        for description in damaged:
            warn(f"skipping the checkpoint {description}. Falling back to step {found.id.step}")
        return found
    if damaged:
        raise CheckpointError(
            f"no checkpoint is readable ({'; '.join(damaged)}). Restore one, or move them away to start over"
        )
    return None


def find_later(folder: Path, step: int) -> CheckpointFile | None:
    """The newest whole checkpoint of a step after `step`."""
    later = sorted((found for found in _list(folder) if found.id.step > step), reverse=True)
    return next((found for found in later if not _find_damage(found.path)), None)


def read(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise CheckpointError(f"cannot load {path}: {error}") from error
    if content["format"] > FORMAT:
        raise CheckpointError(
            f"{path} has format {content['format']}, and this reknit reads up to format {FORMAT}: upgrade reknit"
        )
    if content["format"] == 1:
        content["fixed"] = from_format_1(content["fixed"])
    return content


def write(folder: Path, name: CheckpointId, content: dict[str, Any], keep: int) -> Path:
    """Publish a checkpoint, whole or not at all, and then remove the oldest."""
    path = folder / f"step-{name.step:09d}-v{name.version}.pt"
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(folder, name)
        with partial.open("w+b") as file:
            torch.save({"format": FORMAT, **content}, file)
            failpoints.reach(Failpoint.SAVE)
            _sign(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        _sync(folder)
    except (OSError, RuntimeError) as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise CheckpointError(f"could not write the checkpoint {path}: {_root_cause(error)}") from error
    # Never anything newer: this may be an evicted lead that has woken up.
    for old in sorted(found for found in _list(folder) if found.id <= name)[:-keep]:
        with contextlib.suppress(OSError):
            old.path.unlink()
    return path


def _list(folder: Path, *, partial: bool = False) -> list[CheckpointFile]:
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.glob("step-*"))
    return [
        CheckpointFile(CheckpointId(int(name[1]), int(name[2])), path)
        for name, path in matches
        if name and bool(name[3]) == partial
    ]


def _remove_abandoned(folder: Path, name: CheckpointId) -> None:
    for found in _list(folder, partial=True):
        if found.id.version <= name.version or found.id.step < name.step:
            found.path.unlink(missing_ok=True)


def _sign(file: BinaryIO) -> None:
    # A zip archive ends with the length of its comment, which `torch.save` leaves at zero.
    size = file.seek(-2, os.SEEK_END) + file.write(_COMMENT_SIZE.to_bytes(2, "little"))
    file.write(_comment_for(file, size))


def _comment_for(file: BinaryIO, size: int) -> bytes:
    """Hash the first `size` bytes, and leave the file at their end."""
    file.seek(0)
    digest = hashlib.sha256()
    while chunk := file.read(min(1 << 20, size - file.tell())):
        digest.update(chunk)
    return _MARK + digest.hexdigest().encode()


def _find_damage(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            expected = _comment_for(file, max(0, file.seek(0, os.SEEK_END) - _COMMENT_SIZE))
            comment = file.read()
    except OSError as error:
        return error.strerror
    if not comment.startswith(_MARK):
        return "it is cut short, or was not written by reknit"
    return None if comment == expected else "it does not match its checksum"


def _sync(folder: Path) -> None:
    """Make a rename durable. Some network file systems refuse, having done so already."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _root_cause(error: BaseException) -> str:
    """`torch.save` buries a full disk under an error about file positions."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    return (cause and cause.strerror) or str(error)
