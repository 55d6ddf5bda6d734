"""Writes and reads checkpoint files: their names, their checksum, and a folder of them.

A file is what `torch.save` writes, a zip archive, whose comment is the SHA-256 of every byte before it. So
`torch.load` opens it as it is, and one rename publishes it together with its checksum.
"""

import contextlib
import fcntl
import hashlib
import os
import pickle
import re
import secrets
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from reknit.errors import CheckpointError, FolderError
from reknit.training import failpoints
from reknit.training.failpoints import Failpoint
from reknit.training.state.compatibility import from_format_1
from reknit.training.state.metered_file import MeteredFile

FORMAT = 2

_NAME = re.compile(r"step-(\d+)-v(\d+)\.pt(\.\w+\.partial)?")
_MARK = b"reknit sha256 "
_COMMENT_SIZE = len(_MARK) + 64
_TRIAL_BYTES = 8192
_ABANDONED_S = 3600.0

OnProgress = Callable[[], None]


def _ignore() -> None:
    pass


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


def find_newest(folder: Path, warn: Callable[[str], None], on_progress: OnProgress = _ignore) -> CheckpointFile | None:
    """The newest checkpoint that is whole, or None if the folder has none at all."""
    damaged = []
    for found in sorted(_list(folder), reverse=True):
        if damage := _find_damage(found.path, on_progress):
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


def has_any(folder: Path) -> bool:
    """One that is still being written counts."""
    return any(folder.glob("step-*.pt")) or bool(_list(folder, partial=True))


def read(path: Path, on_progress: OnProgress = _ignore) -> dict[str, Any]:
    try:
        with MeteredFile(path, "r", on_progress) as file:
            content: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise CheckpointError(f"cannot load {path}: {error}") from error
    if content["format"] > FORMAT:
        raise CheckpointError(
            f"{path} has format {content['format']}, and this reknit reads up to format {FORMAT}: upgrade reknit"
        )
    if content["format"] == 1:
        content["fixed"] = from_format_1(content["fixed"])
    return content


def write(
    folder: Path, name: CheckpointId, content: dict[str, Any], keep: int, on_progress: OnProgress = _ignore
) -> Path:
    """Publish a checkpoint, whole or not at all, and then remove the oldest."""
    path = folder / f"step-{name.step:09d}-v{name.version}.pt"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(folder)
        with _publishing(path, on_progress) as file:
            torch.save({"format": FORMAT, **content}, file)
            failpoints.reach(Failpoint.SAVE)
            _sign(file)
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"could not write the checkpoint {path}: {_root_cause(error)}") from error
    # Never anything newer: this may be an evicted lead that has woken up.
    older = sorted(found for found in _list(folder) if found.id <= name)
    spared = _last_sound(older, content.get("progress", {}))
    for old in older[:-keep]:
        if old not in spared:
            with contextlib.suppress(OSError):
                old.path.unlink()
    return path


def try_folder(folder: Path) -> None:
    """Take every action that a checkpoint takes, so that a folder which refuses one shows at the start."""
    path = folder / f".trial-{secrets.token_hex(4)}"
    try:
        with _publishing(path, _ignore) as file:
            file.write(bytes(_TRIAL_BYTES))
            _sign(file)
        path.unlink()
    except OSError as error:
        raise FolderError(f"cannot write checkpoints to the folder {folder}: {error.strerror}") from None


def set_aside(folder: Path, after: int) -> list[Path]:
    """Rename the checkpoints of later steps so that no resume takes them. Returns their new paths."""
    paths = []
    for found in _list(folder):
        if found.id.step > after:
            with contextlib.suppress(FileNotFoundError):  # Every member does this.
                paths.append(found.path.replace(found.path.with_name(f"{found.path.name}.unverified")))
    return paths


@contextlib.contextmanager
def _publishing(path: Path, on_progress: OnProgress) -> Iterator[MeteredFile]:
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with MeteredFile(partial, "w+", on_progress) as file:
            with contextlib.suppress(OSError):  # This tells other writers in the folder that the file is in use.
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.sync()
            partial.replace(path)
        _sync(path.parent)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _last_sound(files: list[CheckpointFile], progress: dict[str, Any]) -> list[CheckpointFile]:
    """The newest of a verified step, and the newest from before the state was spoiled."""
    verified, spoiled_in = progress.get("verified"), progress.get("spoiled_in")
    of_verified = [found for found in files if verified is not None and found.id.step <= verified]
    unspoiled = [found for found in files if spoiled_in is not None and found.id.step < spoiled_in]
    return of_verified[-1:] + unspoiled[-1:]


def _list(folder: Path, *, partial: bool = False) -> list[CheckpointFile]:
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.glob("step-*"))
    return [
        CheckpointFile(CheckpointId(int(name[1]), int(name[2])), path)
        for name, path in matches
        if name and bool(name[3]) == partial
    ]


def _remove_abandoned(folder: Path) -> None:
    for found in _list(folder, partial=True):
        with contextlib.suppress(OSError):
            if _is_abandoned(found.path):
                found.path.unlink()


def _is_abandoned(partial: Path) -> bool:
    """Nodes that share a folder may save at once. A writer locks its file before it writes to it."""
    with partial.open("r+b") as file:
        status = os.fstat(file.fileno())
        is_old = time.time() - status.st_mtime > _ABANDONED_S
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:  # It is in use, or this file system has no locks.
            return is_old
        return status.st_size > 0 or is_old


def _sign(file: MeteredFile) -> None:
    # A zip archive ends with the length of its comment, which `torch.save` leaves at zero.
    size = file.seek(-2, os.SEEK_END) + file.write(_COMMENT_SIZE.to_bytes(2, "little"))
    file.write(_comment_for(file, size))


def _comment_for(file: MeteredFile, size: int) -> bytes:
    """Hash the first `size` bytes, and leave the file at their end."""
    file.seek(0)
    digest, buffer = hashlib.sha256(), memoryview(bytearray(1 << 20))
    while read := file.readinto(buffer[: size - file.tell()]):
        digest.update(buffer[:read])
    return _MARK + digest.hexdigest().encode()


def _find_damage(path: Path, on_progress: OnProgress = _ignore) -> str | None:
    try:
        with MeteredFile(path, "r", on_progress) as file:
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
