"""Writes and reads what is in a checkpoint file. `folder` has their names.

A file is what `torch.save` writes, a zip archive, whose comment is the SHA-256 of every byte before it. So
`torch.load` opens it as it is, and it is published together with its checksum. A sharded job's file lists
*parts*, which are files of the same kind. Reading maps them into memory, and gives what an unsharded job would save.
The parts that have a sharded model's frozen weights serve all of its checkpoints.
"""

import contextlib
import errno
import hashlib
import io
import os
import pickle
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

import torch

from reknit.errors import CheckpointError
from reknit.masking import mask_url
from reknit.training import failpoints
from reknit.training.checkpoints.folder import (
    CheckpointFile,
    CheckpointFolder,
    CheckpointId,
    checked_name,
    require_name,
    root_cause,
)
from reknit.training.checkpoints.initial_weights import describe_left_out
from reknit.training.checkpoints.metered_file import MeteredFile
from reknit.training.failpoints import Failpoint
from reknit.training.state.compatibility import from_format_1
from reknit.training.tensors import is_plain, tensors_in

T = TypeVar("T")

FORMAT = 3

_MARK = b"reknit sha256 "
_COMMENT_SIZE = len(_MARK) + 64
_PIECE_BYTES = 1 << 20


class Damaged(CheckpointError):
    """Reading it again would not help."""


def load_checkpoint(path: str | os.PathLike[str], name: str | None = None) -> dict[str, Any]:
    """The tracked state in a checkpoint, or in a folder's newest, by tracked name. Tensors are on the CPU.

    `path` may be a URL. With `name`, it is the checkpoint that `job.checkpoint(name)` saved in that folder.
    """
    problems: list[str] = []
    found, content = read_any(path, name, problems.append)
    for problem in filter(None, [*problems, describe_left_out(content, found)]):
        warnings.warn(problem, stacklevel=2)
    state: dict[str, Any] = content["state"]
    return state


def read_any(
    path: str | os.PathLike[str], name: str | None, warn: Callable[[str], None], *, is_mapped: bool = False
) -> tuple[str, dict[str, Any]]:
    """The path and the content of the checkpoint that a user means by `path` and `name`."""
    if name is not None:
        require_name(name)
    text = os.fspath(path).removeprefix("file://").rstrip("/") or "/"
    parent, file_name = text.rsplit("/", 1) if "://" in text else os.path.split(text)
    path = mask_url(os.fspath(path))
    try:
        if Path(text).is_dir() or ("://" in text and ".pt" not in Path(file_name).suffixes):
            folder = CheckpointFolder.at_or_in(text)
            if not (files := folder.published(name=name)):
                names = sorted({file.id.name for file in folder.files() if file.id.name and not file.status})
                others = f". The named ones are: {', '.join(names) or 'none'}" if names or name else ""
                raise CheckpointError(f"there is no checkpoint {f'named {name!r} ' if name else ''}in {path}{others}")
            found, content = read_newest(folder, files, warn, is_mapped=is_mapped)
            return folder.path_of(found.file_name), content
        if name is not None:
            raise CheckpointError(f"{path} is not a folder, so it has no checkpoint named {name!r}")
        return mask_url(text), _read_whole(CheckpointFolder(parent), file_name, None, is_mapped=is_mapped)
    except (OSError, Damaged) as error:
        raise CheckpointError(f"cannot load {path}: {root_cause(error)}") from None


def find_newest(folder: CheckpointFolder, files: list[CheckpointFile], warn: Callable[[str], None]) -> CheckpointFile:
    """The first of `files` that is whole. It may list parts that are not."""

    def verify(name: str) -> None:
        with _verified(folder, name, None):
            pass

    return first_whole(folder, files, warn, verify)[0]


def read_newest(
    folder: CheckpointFolder,
    files: list[CheckpointFile],
    warn: Callable[[str], None],
    spool: Path | None = None,
    *,
    is_mapped: bool = False,
) -> tuple[CheckpointFile, dict[str, Any]]:
    """The first of `files` that is whole. Under a URL, or given `spool`, it is fetched once, to a temporary file."""
    return first_whole(folder, files, warn, lambda name: _read_whole(folder, name, spool, is_mapped=is_mapped))


def read(path: Path, on_progress: Callable[[], None] = lambda: None) -> dict[str, Any]:
    """Without a look at its checksum, or at any parts."""
    with MeteredFile(path, "r", on_progress) as file:
        return _parse(file, str(path))


def peek(path: Path) -> dict[str, Any]:
    """As `read`, but the tensors are only mapped, so this is quick."""
    with path.open("rb") as file:
        return _parse(file, str(path), is_mapped=True)


def write(folder: CheckpointFolder, id: CheckpointId, content: dict[str, Any], keep: int) -> str:
    """Publish a checkpoint, whole or not at all, and then remove those that it replaces. Returns its name."""
    with _writing(folder, id.file_name):
        folder.require_claim()
        folder.remove_abandoned(id.version)
        if free := folder.free_id(id):
            _publish(folder, (id := free).file_name, content, Failpoint.SAVE)
    with contextlib.suppress(OSError):  # The next checkpoint will remove them.
        folder.prune(id, keep, content.get("progress", {}))
        if free:
            folder.prune_parts(id, content.get("parts", ()))
    return id.file_name


def write_part(folder: CheckpointFolder, content: dict[str, Any]) -> None:
    """`content` has its name as "part"."""
    with _writing(folder, content["part"]):
        _publish(folder, content["part"], content, Failpoint.SAVE_PART)


def write_to(path: Path, content: dict[str, Any]) -> None:
    """For a file that is published later."""
    try:
        with path.open("wb") as file:
            _sign(file, content, Failpoint.SAVE)
    except RuntimeError as error:
        raise CheckpointError(f"could not write {path}: {root_cause(error)}") from error


class _Signer:
    """Hashes what is on its way to a file, which is then never read or sought in."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._digest = hashlib.sha256()
        self._held = b""
        """The last two bytes. A zip archive ends with the length of its comment, which `torch.save` leaves at zero."""
        self._error: OSError | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B") if len(data) else memoryview(b"")
        for start in range(0, len(view), _PIECE_BYTES):
            piece = memoryview(self._held + view[start : start + _PIECE_BYTES])
            self._held = bytes(piece[-2:])
            self._pass_on(piece[:-2])
        return len(view)

    def flush(self) -> None:
        pass

    def sign(self) -> None:
        self._pass_on(_COMMENT_SIZE.to_bytes(2, "little"))
        self._file.write(_MARK + self._digest.hexdigest().encode())

    def _pass_on(self, data: bytes | memoryview) -> None:
        if self._error is not None:  # After an error, `torch.save` still tries to write the end of the archive.
            raise self._error
        self._digest.update(data)
        try:
            if data:
                self._file.write(data)
        except OSError as error:
            self._error = error
            raise


def _publish(folder: CheckpointFolder, name: str, content: dict[str, Any], failpoint: Failpoint) -> None:
    with folder.write_file(name, sum(tensor.nbytes for tensor in tensors_in(content) if is_plain(tensor))) as file:
        _sign(file, content, failpoint)


def _sign(file: BinaryIO, content: dict[str, Any], failpoint: Failpoint) -> None:
    signer = _Signer(file)
    torch.save({"format": FORMAT, **content}, cast(BinaryIO, signer))
    failpoints.reach(failpoint)
    signer.sign()


@contextlib.contextmanager
def _writing(folder: CheckpointFolder, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"could not write the checkpoint {folder.path_of(name)}: {root_cause(error)}") from error


def first_whole(
    folder: CheckpointFolder, files: list[CheckpointFile], warn: Callable[[str], None], read: Callable[[str], T]
) -> tuple[CheckpointFile, T]:
    damaged = []
    for found in files:
        try:
            content = read(found.file_name)
        except Damaged as damage:
            damaged.append(f"{folder.path_of(found.file_name)}: {damage}")
            continue
        for description in damaged:
            warn(f"skipping the checkpoint {description}. Falling back to step {found.id.step}")
        return found, content
    raise CheckpointError(
        f"no checkpoint is readable ({'; '.join(damaged)}). Restore one, or move them away to start over"
    )


def read_main(folder: CheckpointFolder, name: str, spool: Path | None, *, is_mapped: bool) -> dict[str, Any]:
    """Without the parts that it may list."""
    with _verified(folder, name, spool) as file:
        content = _parse(file, folder.path_of(name), is_mapped=is_mapped)
    if "part" in content:
        raise CheckpointError(f"{folder.path_of(name)} is only a part of a sharded checkpoint: give its folder")
    return content


def read_part(folder: CheckpointFolder, part: str, spool: Path | None) -> dict[str, Any]:
    """The part's state, mapped into memory."""
    try:
        with _verified(folder, checked_name(part), spool) as file:
            found = _parse(file, folder.path_of(part), is_mapped=True)
        if found.get("part") != part:
            raise Damaged("it belongs to another checkpoint")
    except Damaged as damage:
        raise Damaged(f"its part {part}: {damage}") from None
    state: dict[str, Any] = found["state"]
    return state


def frozen_parts_of(content: dict[str, Any]) -> list[str]:
    return sorted({part for part, _ in content.get("frozen_weights", {}).values() if part})


def merge(state: dict[Any, Any], part: dict[Any, Any]) -> None:
    for key, value in part.items():
        if isinstance(state.get(key), dict):
            merge(state[key], value)
        else:
            state[key] = value


def _read_whole(folder: CheckpointFolder, name: str, spool: Path | None, *, is_mapped: bool = False) -> dict[str, Any]:
    content = read_main(folder, name, spool, is_mapped=is_mapped)
    for part in (*content.get("parts", ()), *frozen_parts_of(content)):
        merge(content["state"], read_part(folder, part, spool))
    return content


@contextlib.contextmanager
def _verified(folder: CheckpointFolder, name: str, spool: Path | None) -> Iterator[BinaryIO]:
    storage = folder.storage
    is_fetched = storage.is_remote or spool is not None
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(storage.open(name))
            if is_fetched:
                path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".download-", dir=spool))) / name
                source = file
                file = stack.enter_context(MeteredFile(path, "w+", storage.on_progress))
                path.unlink()  # So that a killed worker leaves nothing.
                shutil.copyfileobj(source, file, _PIECE_BYTES)
            _require_whole(file, storage.on_progress)
        except OSError as error:
            if is_fetched and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise CheckpointError(
                    f"there is no room in {spool or tempfile.gettempdir()} for a copy of {folder.path_of(name)}: "
                    "set TMPDIR to a folder on a larger disk"
                ) from None
            if is_fetched and not isinstance(error, FileNotFoundError):
                raise  # A store that is down says nothing about the file.
            raise Damaged(root_cause(error)) from None
        file.seek(0)
        yield file


def _require_whole(file: BinaryIO, on_progress: Callable[[], None]) -> None:
    left = max(0, file.seek(0, io.SEEK_END) - _COMMENT_SIZE)
    digest = hashlib.sha256()
    file.seek(0)
    while piece := file.read(min(left, _PIECE_BYTES)):
        digest.update(piece)
        left -= len(piece)
        on_progress()
    if not (comment := file.read()).startswith(_MARK):
        raise Damaged("it is cut short, or was not written by reknit")
    if comment != _MARK + digest.hexdigest().encode():
        raise Damaged("it does not match its checksum")


def _parse(file: BinaryIO, path: str, *, is_mapped: bool = False) -> dict[str, Any]:
    """The tensors of a mapped file take memory only while they are used."""
    try:
        source = f"/dev/fd/{file.fileno()}" if is_mapped else file  # A download has no other name.
        content: dict[str, Any] = torch.load(source, map_location="cpu", weights_only=True, mmap=is_mapped)
    except (OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise CheckpointError(f"cannot load {path}: {error}") from error
    if content["format"] > FORMAT:
        raise CheckpointError(
            f"{path} has format {content['format']}, and this reknit reads up to format {FORMAT}: upgrade reknit"
        )
    if content["format"] == 1:
        content["fixed"] = from_format_1(content["fixed"])
    return content
