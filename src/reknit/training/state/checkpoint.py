"""Writes and reads what is in a checkpoint file. `folder` has their names.

A file is what `torch.save` writes, a zip archive, whose comment is the SHA-256 of every byte before it. So
`torch.load` opens it as it is, and it is published together with its checksum.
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
from typing import Any, BinaryIO, cast

import torch

from reknit.errors import CheckpointError
from reknit.training import failpoints
from reknit.training.failpoints import Failpoint
from reknit.training.state.bucket import Bucket
from reknit.training.state.compatibility import from_format_1
from reknit.training.state.folder import CheckpointFile, CheckpointFolder, root_cause
from reknit.training.state.folder import CheckpointId as CheckpointId
from reknit.training.state.folder import require_name as require_name
from reknit.training.state.initial_weights import describe_left_out
from reknit.training.state.metered_file import MeteredFile

FORMAT = 2

_MARK = b"reknit sha256 "
_COMMENT_SIZE = len(_MARK) + 64
_PIECE_BYTES = 1 << 20


class _Damaged(CheckpointError):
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


def read_any(path: str | os.PathLike[str], name: str | None, warn: Callable[[str], None]) -> tuple[str, dict[str, Any]]:
    """The path and the content of the checkpoint that a user means by `path` and `name`."""
    if name is not None:
        require_name(name)
    text = os.fspath(path).removeprefix("file://").rstrip("/") or "/"
    parent, file_name = text.rsplit("/", 1) if "://" in text else os.path.split(text)
    try:
        if Path(text).is_dir() or ("://" in text and ".pt" not in Path(file_name).suffixes):
            folder = CheckpointFolder.at_or_in(text)
            if not (files := folder.published(name=name)):
                names = sorted({file.id.name for file in folder.files() if file.id.name and not file.status})
                others = f". The named ones are: {', '.join(names) or 'none'}" if names or name else ""
                raise CheckpointError(f"there is no checkpoint {f'named {name!r} ' if name else ''}in {path}{others}")
            found, content = read_newest(folder, files, warn)
            return folder.path_of(found.file_name), content
        if name is not None:
            raise CheckpointError(f"{path} is not a folder, so it has no checkpoint named {name!r}")
        with _verified(CheckpointFolder(parent), file_name, None) as file:
            return text, _parse(file, text)
    except (OSError, _Damaged) as error:
        raise CheckpointError(f"cannot load {path}: {root_cause(error)}") from None


def find_newest(folder: CheckpointFolder, files: list[CheckpointFile], warn: Callable[[str], None]) -> CheckpointFile:
    """The first of `files` that is whole."""
    with _first_whole(folder, files, warn, None) as (found, _):
        return found


def read_newest(
    folder: CheckpointFolder, files: list[CheckpointFile], warn: Callable[[str], None], spool: Path | None = None
) -> tuple[CheckpointFile, dict[str, Any]]:
    """The first of `files` that is whole. Under a URL, or given `spool`, it is fetched once, to a temporary file."""
    with _first_whole(folder, files, warn, spool) as (found, file):
        return found, _parse(file, folder.path_of(found.file_name))


def read(path: Path, on_progress: Callable[[], None] = lambda: None) -> dict[str, Any]:
    """Without a look at its checksum."""
    with MeteredFile(path, "r", on_progress) as file:
        return _parse(file, str(path))


def write(folder: CheckpointFolder, id: CheckpointId, content: dict[str, Any], keep: int) -> str:
    """Publish a checkpoint, whole or not at all, and then remove those that it replaces. Returns its name."""
    try:
        folder.require_claim()
        folder.remove_abandoned(id.version)
        if free := folder.free_id(id):
            with folder.write_file((id := free).file_name) as file:
                signer = _Signer(file)
                torch.save({"format": FORMAT, **content}, cast(BinaryIO, signer))
                failpoints.reach(Failpoint.SAVE)
                signer.sign()
    except (OSError, RuntimeError) as error:
        path = folder.path_of(id.file_name)
        raise CheckpointError(f"could not write the checkpoint {path}: {root_cause(error)}") from error
    with contextlib.suppress(OSError):  # The next checkpoint will remove them.
        folder.prune(id, keep, content.get("progress", {}))
    return id.file_name


class _Signer:
    """Hashes what is on its way to a file, which is then never read or sought in."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._digest = file, hashlib.sha256()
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


@contextlib.contextmanager
def _first_whole(
    folder: CheckpointFolder, files: list[CheckpointFile], warn: Callable[[str], None], spool: Path | None
) -> Iterator[tuple[CheckpointFile, BinaryIO]]:
    damaged = []
    for found in files:
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(_verified(folder, found.file_name, spool))
            except _Damaged as damage:
                damaged.append(f"{folder.path_of(found.file_name)}: {damage}")
                continue
            for description in damaged:
                warn(f"skipping the checkpoint {description}. Falling back to step {found.id.step}")
            yield found, file
            return
    raise CheckpointError(
        f"no checkpoint is readable ({'; '.join(damaged)}). Restore one, or move them away to start over"
    )


@contextlib.contextmanager
def _verified(folder: CheckpointFolder, name: str, spool: Path | None) -> Iterator[BinaryIO]:
    storage = folder.storage
    is_fetched = isinstance(storage, Bucket) or spool is not None
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(storage.open(name))
            if is_fetched:
                path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".download-", dir=spool))) / name
                source, file = file, stack.enter_context(MeteredFile(path, "w+", storage.on_progress))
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
            raise _Damaged(root_cause(error)) from None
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
        raise _Damaged("it is cut short, or was not written by reknit")
    if comment != _MARK + digest.hexdigest().encode():
        raise _Damaged("it does not match its checksum")


def _parse(file: BinaryIO, path: str) -> dict[str, Any]:
    try:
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
