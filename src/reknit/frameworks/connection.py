"""The one job that all trainers of a script share, and one trainer's loops in it."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import metadata
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader

from reknit.coordinates import coordinates
from reknit.core.scaling import require_count
from reknit.errors import UsageError
from reknit.frameworks.data import plan_for
from reknit.frameworks.wording import Framework
from reknit.masking import mask_setting
from reknit.training.api import Loop, Settings, Start, Worker, fork_rng

T = TypeVar("T")

_NOTE = "reference-world-size"
_UNDERSTOOD = ("accelerate", "lightning", "peft", "sentence_transformers", "torchmetrics", "transformers", "trl")


class Connection:
    def __init__(self, worker: Worker, reference_world_size: int | None, shard: str | None) -> None:
        self.worker = worker
        self.shard = shard
        self.loop: Loop | None = None
        """The loop exists from the trainer's first step until `end_loop`."""
        noted = self._noted_size()
        self.reference_world_size = int(reference_world_size or noted or worker.client.welcome.first_world_size)
        if worker.folder and not (noted or worker.has_checkpoint()):
            with suppress(OSError):  # A replacement must get in even if the store is down.
                worker.folder.write_note(_NOTE, str(self.reference_world_size))

    @property
    def has_state(self) -> bool:
        """Whether the job's first loop is still to come here, and will be given state by a peer or a checkpoint."""
        welcome = self.worker.client.welcome
        is_late = not welcome.is_initial and welcome.has_trained
        return not self.worker.loops_begun and (is_late or self.worker.has_checkpoint())

    def begin_loop(
        self,
        loader: DataLoader[Any],
        start: Start,
        trainer: Mapping[str, object],
        on_lead_change: Callable[[bool], None],
        **plan: Any,
    ) -> Loop:
        """The worker tracks the trainer's `model` and `optimizer` by now. `plan` has the settings of a `BatchPlan`.

        `trainer` has the framework's settings that bear on the result. Only plain values count.
        """
        worker = self.worker
        if self.shard:
            worker.to_shard.add(worker.tracked.objects[self.shard])
        source = worker.make_source(*plan_for(loader, **plan))
        fixed = {"reference_world_size": self.reference_world_size}
        recipe = {name: mask_setting(name, each) for name, each in trainer.items() if _is_plain(each)}
        self.loop = Loop(worker, source, start=start, fixed=fixed, trainer=recipe, on_lead_change=on_lead_change)
        return self.loop

    def end_loop(self) -> None:
        loop = self.loop
        self.loop = None
        if loop is not None:
            loop.abandon()
            self.worker.forget_tracked()

    def exchange(self, value: T, call: str) -> list[T]:
        """Every member's `value`. Where members cannot call together, it is this worker's alone."""
        return self.loop.exchange(value, call) if self.loop and self.loop.can_share else [value]

    def run_on_lead(self, fn: Callable[[], T], call: str, *, is_a_save: bool = False) -> T:
        """Where members cannot call together, each runs `fn`, which must then check whether it is the lead."""
        return self.loop.run_on_lead(fn, call, is_a_save=is_a_save) if self.loop and self.loop.can_share else fn()

    def on_every_member(self) -> AbstractContextManager[None]:
        return self.loop.on_every_member() if self.loop else nullcontext()

    def require_device(self, device: torch.device, setting: str) -> None:
        if device.type != self.worker.device.type:
            raise UsageError(
                f"{setting} asks for {device.type}, but this worker has {self.worker.device}. Remove that setting, or "
                "to train without the GPUs, launch with CUDA_VISIBLE_DEVICES set to nothing"
            )

    def warn_if_untested(self, versions: Mapping[str, tuple[str, str]]) -> None:
        """`versions` has each package's oldest and newest tested one, as major.minor."""
        for package, (oldest, newest) in versions.items():
            if not _release(oldest) <= _release(own := metadata.version(package)) <= _release(newest):
                self.worker.warn(
                    f"reknit has been tested with {package} {oldest} to {newest}, and this is {own}. It relies on some "
                    "of that package's private names, so compare a short run with one that does not use reknit"
                )

    def _noted_size(self) -> int | None:
        """A note counts only beside a checkpoint. Without one, the job starts afresh."""
        with suppress(OSError, ValueError):
            if self.worker.folder and self.worker.has_checkpoint():
                return int(self.worker.folder.read_note(_NOTE) or "")
        return None


class _Shared(NamedTuple):
    worker: Worker
    options: dict[str, Any]


_shared: list[_Shared] = []


def connect(
    options: dict[str, Any],
    defaults: dict[str, Any],
    reference_world_size: int | None,
    shard: str | None,
    framework: Framework,
) -> Connection:
    """`options` are the script's arguments for `reknit.init`. A further trainer is a further loop of the same job."""
    if unknown := sorted(options.keys() - {field.name for field in dataclasses.fields(Settings)}):
        raise UsageError(
            f"{framework.entry} has no argument {unknown[0]!r}. It takes reference_world_size, shard, "
            "and those of reknit.init"
        )
    if shard not in (None, "optimizer", "model"):
        raise UsageError(f"shard must be 'optimizer', 'model' or None, got {shard!r}")
    if reference_world_size is not None:
        require_count("reference_world_size", reference_world_size)
    changed = [key for key, value in options.items() if _shared and (defaults | _shared[0].options).get(key) != value]
    if changed and coordinates():
        raise UsageError(
            f"{framework.entry} was given another {changed[0]} than the first time. A script is one job, whatever the "
            "number of its trainers: give those settings only to the first"
        )
    if not _shared or (not coordinates() and options != _shared[0].options):
        with fork_rng():  # The script has seeded its generators as it wants them.
            _shared[:] = [_Shared(Worker(Settings(**defaults | options), framework.wording, _UNDERSTOOD), options)]
    _shared[0].worker.warn.wording = framework.wording
    return Connection(_shared[0].worker, reference_world_size, shard)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in (bool, int, float, str, type(None))


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))
