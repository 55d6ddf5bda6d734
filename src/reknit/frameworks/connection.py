"""The one job that all trainers of a script share."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch

from reknit.coordinates import coordinates
from reknit.core.scaling import require_count
from reknit.errors import UsageError
from reknit.frameworks.wording import Wording
from reknit.training.api.job import Job, init, parts_of
from reknit.training.checks import process_groups
from reknit.training.rng import fork_rng

_NOTE = "reference-world-size"
_UNDERSTOOD = ("accelerate", "lightning", "peft", "sentence_transformers", "torchmetrics", "transformers", "trl")


class Connection:
    def __init__(self, job: Job, wording: Wording, reference_world_size: int | None, shard: str | None) -> None:
        self.job, self.wording, self.shard = job, wording, shard
        self.context, self.stages = parts_of(job)
        self.context.warn.rephrase = wording.rephrase
        noted = self._noted_size()
        self.reference_world_size = int(reference_world_size or noted or self.context.client.welcome.first_world_size)
        if (folder := self.context.checkpointer.folder) and not (noted or self.context.checkpointer.has_any()):
            with suppress(OSError):  # A replacement must get in even if the store is down.
                folder.write_note(_NOTE, str(self.reference_world_size))

    @property
    def has_state(self) -> bool:
        """Whether the job's first loop is still to come here, and will be given state by a peer or a checkpoint."""
        is_late = not self.context.client.welcome.is_initial and self.context.client.welcome.has_trained
        return not self.stages.begun and (is_late or self.context.checkpointer.has_any())

    def require_device(self, device: torch.device, setting: str) -> None:
        if device.type != self.job.device.type:
            raise UsageError(
                f"{setting} asks for {device.type}, but this worker has {self.job.device}. Remove that setting, or to "
                "train without the GPUs, launch with CUDA_VISIBLE_DEVICES set to nothing"
            )

    def warn_if_untested(self, versions: Mapping[str, tuple[str, str]]) -> None:
        """`versions` has each package's oldest and newest tested one, as major.minor."""
        for package, (oldest, newest) in versions.items():
            if not _release(oldest) <= _release(own := metadata.version(package)) <= _release(newest):
                self.context.warn(
                    f"reknit has been tested with {package} {oldest} to {newest}, and this is {own}. It relies on some "
                    "of that package's private names, so compare a short run with one that does not use reknit"
                )

    def _noted_size(self) -> int | None:
        """A note counts only beside a checkpoint. Without one, the job starts afresh."""
        checkpointer = self.context.checkpointer
        with suppress(OSError, ValueError):
            if checkpointer.folder and checkpointer.has_any():
                return int(checkpointer.folder.read_note(_NOTE) or "")
        return None


@dataclass
class _Shared:
    job: Job
    options: dict[str, Any]


_shared: list[_Shared] = []


def connect(
    options: dict[str, Any],
    defaults: dict[str, Any],
    reference_world_size: int | None,
    shard: str | None,
    wording: Wording,
) -> Connection:
    """`options` are the script's arguments for `reknit.init`. A further trainer is a further loop of the same job."""
    if unknown := sorted(options.keys() - inspect.signature(init).parameters.keys()):
        raise UsageError(
            f"{wording.entry} has no argument {unknown[0]!r}. It takes reference_world_size, shard, "
            "and those of reknit.init"
        )
    if shard not in (None, "optimizer", "model"):
        raise UsageError(f"shard must be 'optimizer', 'model' or None, got {shard!r}")
    if reference_world_size is not None:
        require_count("reference_world_size", reference_world_size)
    changed = [key for key, value in options.items() if _shared and (defaults | _shared[0].options).get(key) != value]
    if changed and coordinates():
        raise UsageError(
            f"{wording.entry} was given another {changed[0]} than the first time. A script is one job, whatever the "
            "number of its trainers: give those settings only to the first"
        )
    if not _shared or (not coordinates() and options != _shared[0].options):
        with fork_rng():  # The script has seeded its generators as it wants them.
            _shared[:] = [_Shared(init(**defaults | options), options)]
    process_groups.understood.update(_UNDERSTOOD)
    return Connection(_shared[0].job, wording, reference_world_size, shard)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))
