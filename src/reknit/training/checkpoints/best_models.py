"""Keeps a copy of the file or folder that a framework calls its best model, beside the job's checkpoints."""

import re
import shutil
import tarfile
import tempfile
from collections.abc import Collection
from pathlib import Path

from reknit.training.checkpoints.folder import CheckpointFolder

_ROOT = "model"
_KEPT = 2
"""The newest checkpoint may be from just before the newest best model."""


class BestModels:
    """A job may have several, as for several metrics, each in its own `slot`. The methods raise `OSError`."""

    def __init__(self, folder: CheckpointFolder, loop: int) -> None:
        self._folder = folder
        self._storage = folder.storage
        self._loop = loop

    def has(self, slot: int, step: int) -> bool:
        return not self._storage.unpublished([self._name(slot, step)])

    def keep(self, slot: int, step: int, path: Path, without: Collection[str] = ()) -> None:
        """`without` has the names of files to leave out of a folder."""
        size = sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.name not in without)
        self._folder.require_claim()
        with (
            self._storage.publish(self._name(slot, step), size, self._folder.require_claim) as file,
            tarfile.open(fileobj=file, mode="w|", dereference=True) as archive,
        ):
            archive.add(path, _ROOT, filter=lambda each: None if Path(each.name).name in without else each)
        found = (re.fullmatch(rf"{self._prefix(slot)}(\d+)\.tar", name) for name in self._storage.sizes())
        steps = sorted(int(each[1]) for each in found if each)
        for old in set(steps).difference([each for each in steps if each <= step][-_KEPT:]):
            self._storage.remove(self._name(slot, old))

    def put_back(self, slot: int, step: int, path: Path) -> None:
        """It appears whole or not at all, also if several workers of a machine do this at once."""
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".best-model-", dir=path.parent))
        try:
            with self._storage.open(self._name(slot, step)) as file, tarfile.open(fileobj=file, mode="r|") as archive:
                archive.extractall(draft, filter="data")
            (draft / _ROOT).replace(path)
        except tarfile.TarError as error:
            raise OSError(str(error)) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _prefix(self, slot: int) -> str:
        return f"best-model-{self._loop}-{slot}-of-step-"

    def _name(self, slot: int, step: int) -> str:
        return f"{self._prefix(slot)}{step}.tar"
