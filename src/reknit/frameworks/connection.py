"""The one job that all trainers of a script share, and one trainer's loops in it."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader

from reknit import heal_conf, reference
from reknit.coordinates import coordinates
from reknit.core.events import Event, Kind
from reknit.core.scaling import require_count
from reknit.errors import UsageError
from reknit.frameworks.collectives import find_untrue
from reknit.frameworks.data import Reading, batch_size_of, plan_for
from reknit.frameworks.deepspeed import Sharding
from reknit.frameworks.wording import Framework
from reknit.frameworks.world import UNDERSTOOD, WORLD
from reknit.masking import mask_setting
from reknit.recipe import CHANGES, LOCAL_COLLECTIVES
from reknit.training.api import (
    SAMPLES_IN_A_STEP,
    AfterLoop,
    BestModels,
    Caller,
    Loop,
    Settings,
    Start,
    Worker,
    fork_rng,
    samples_of,
)

T = TypeVar("T")

Origin = tuple[str, str]
"""The launch that a state is from, and its checkpoint folder."""
Sharers = Loop | AfterLoop


class Connection:
    def __init__(
        self, worker: Worker, reference_world_size: int | None, shard: str | None, rebatch: bool, lengths: Any
    ) -> None:
        self.worker = worker
        self.shard = shard
        self.rebatch = rebatch or lengths is not None
        self.lengths = lengths
        self.loop: Loop | None = None
        """The loop exists from the trainer's first step until `end_loop`."""
        self.trainer: object = None
        """The one that is training."""
        self.is_in_batch = False
        self.written: set[str] = set()
        """The trainer's attributes that this worker's own batches have changed."""
        self.built_with: dict[str, str] = {}
        """The optimizer's settings before the framework has loaded one of its own checkpoints."""
        noted = self._noted_size()
        self.reference_world_size = int(reference_world_size or noted or worker.client.welcome.first_world_size)
        if worker.folder and not (noted or worker.has_checkpoint()):
            with suppress(OSError):  # A replacement must get in even if the store is down.
                worker.folder.write_note(reference.NOTE, str(self.reference_world_size))
        if worker.is_launched and not worker.loops_begun:
            needs_help = reference_world_size or worker.settings.checkpoint_dir is not None
            reference.remember(Path(worker.client.welcome.run_dir), self.reference_world_size if needs_help else None)

    @property
    def has_state(self) -> bool:
        """Whether the job's first loop is still to come here, and will be given state by a peer or a checkpoint."""
        welcome = self.worker.client.welcome
        is_late = not welcome.is_initial and welcome.has_trained
        return not self.worker.loops_begun and (is_late or self.worker.has_checkpoint())

    @property
    def starts_afresh(self) -> bool:
        """Whether this is a launched job that is in its very first step."""
        worker = self.worker
        return worker.is_launched and (worker.loops_begun, worker.progress.step) == (1, 0)

    @property
    def origin(self) -> Origin:
        return self.worker.job, str(self.worker.folder)

    def is_this_launch(self, origin: Origin | None) -> bool:
        return origin is not None and origin[0] == self.worker.job

    def is_this_job(self, origin: Origin | None) -> bool:
        """Not if its checkpoints were copied, or the script is meant to differ, as for a new experiment."""
        return origin is not None and origin[1] == self.origin[1] and CHANGES not in self.worker.allowed

    def trains(self, trainer: object) -> bool:
        return self.trainer is trainer

    def take_over(self) -> None:
        """From now on, the program is shown this connection's world."""
        WORLD.settle(self.reference_world_size)
        WORLD.follow(self.worker.is_lead)
        _latest[:] = [self]
        while WORLD.refusals:
            refuse_collective(WORLD.refusals.pop(0))

    def begin_loop(
        self,
        loader: DataLoader[Any],
        reading: Reading,
        start: Start,
        trainer: Mapping[str, object],
        on_lead_change: Callable[[bool], None],
        total_steps: int | None,
        find_in_files: Callable[[torch.Tensor], torch.Tensor | None] | None = None,
        **plan: Any,
    ) -> Loop:
        """The worker tracks the trainer's `model` and `optimizer` by now. `plan` has the settings of a `BatchPlan`.

        `trainer` has the framework's settings that bear on the result. Only plain values count.
        """
        worker = self.worker
        if self.shard:
            worker.to_shard.add(worker.tracked.objects[self.shard], find_in_files=find_in_files)
        source = worker.make_source(*plan_for(loader, self.reference_world_size, reading, **plan))
        fixed = {"reference_world_size": self.reference_world_size}
        recipe = {name: mask_setting(name, each) for name, each in trainer.items() if _is_plain(each)}
        recipe[SAMPLES_IN_A_STEP] = str(plan["micro_batches_per_step"] * (batch_size_of(loader) or 1))
        self.loop = Loop(
            worker,
            source,
            start=start,
            fixed=fixed,
            trainer=recipe,
            built_with=self.built_with,
            total_steps=total_steps,
            on_lead_change=on_lead_change,
            keeps_group=True,
        )
        return self.loop

    def end_loop(self) -> None:
        loop = self.loop
        self.loop = self.trainer = None
        self.built_with = {}
        if loop is not None:
            loop.abandon()
            self.worker.forget_tracked()

    def find_sharers(
        self, trainer: object, model: torch.nn.Module, loaders: list[DataLoader[Any]], call: str
    ) -> Sharers | None:
        """What the workers can share an evaluation through, if all of them have come to it."""
        if self.worker.is_in_loop:
            return self.loop if self.trains(trainer) and self.loop and self.loop.can_share else None

        def describe_data() -> object:
            return [(len(each), len(each.dataset), samples_of(each.dataset)) for each in loaders]  # type: ignore[arg-type]

        return AfterLoop.find(self.worker, call, model, describe_data)

    def exchange(self, value: T, call: str) -> list[T]:
        """Every member's `value`. Where members cannot call together, it is this worker's alone."""
        return self.loop.exchange(value, call) if self.loop and self.loop.can_share else [value]

    def run_on_lead(self, fn: Callable[[], T], call: str, *, is_a_save: bool = False) -> T:
        """Where members cannot call together, each runs `fn`, which must then check whether it is the lead."""
        return self.loop.run_on_lead(fn, call, is_a_save=is_a_save) if self.loop and self.loop.can_share else fn()

    def save(self, write: Callable[[], T], call: str) -> T:
        """The lead writes one of the framework's checkpoints, and the job then one of its own for that step."""
        if self.loop and self.loop.can_share and self.worker.folder:
            self.loop.calls.request_checkpoint_of_this_step()
        return self.run_on_lead(write, call, is_a_save=True)

    def keep_best(self, slot: int, step: int, path: Path, *, is_new: bool, without: Collection[str] = ()) -> None:
        """Call this after every save, so that a copy which has failed is tried again."""
        worker = self.worker
        try:
            if worker.folder and worker.is_lead and self.loop and path.exists():
                models = BestModels(worker.folder, worker.loops_begun)
                if is_new or not models.has(slot, step):
                    models.keep(slot, step, path, without)
        except OSError as error:
            worker.warn(f"the best model is not yet copied to {worker.folder}: {error}", topic="best model")

    def fetch_best(self, slot: int, step: int, path: Path) -> bool:
        """Put it back if it is missing, as on a new disk. Returns whether it is there."""
        if self.worker.folder and not path.exists():
            with suppress(OSError):  # The last lead may have been lost while it saved this one.
                BestModels(self.worker.folder, self.worker.loops_begun).put_back(slot, step, path)
        return path.exists()

    def review_collective(self, call: str, caller: Caller) -> None:
        loop = self.loop
        if loop and loop.is_gathering:  # The adapter adds up what every batch gives.
            return
        written = self.written | (loop.written_in_passes if loop else set())
        if error := find_untrue(call, caller, is_in_batch=self.is_in_batch, written=written):
            refuse_collective(error)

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

    def tell_of(self, asked: Sharding) -> None:
        if self.worker.is_lead and self.worker.client.welcome.is_initial:
            instead = f'shard="{self.shard}"' if self.shard else "no sharding"
            message = f"in place of {asked.source}, the job trains with {instead}"
            self.worker.client.log_event(Event(kind=Kind.TRANSLATED, message=message))

    def _noted_size(self) -> int | None:
        """A note counts only beside a checkpoint. Without one, the job starts afresh."""
        with suppress(OSError, ValueError):
            if self.worker.folder and self.worker.has_checkpoint():
                return int(self.worker.folder.read_note(reference.NOTE) or "")
        return None


class _Shared(NamedTuple):
    worker: Worker
    options: dict[str, Any]


_shared: list[_Shared] = []
_latest: list[Connection] = []


def latest_connection() -> Connection | None:
    return _latest[0] if _latest else None


def refuse_collective(error: UsageError) -> None:
    """In a world of one, every collective is true."""
    if not _latest:
        WORLD.refusals.append(error)
    elif WORLD.size > 1 and LOCAL_COLLECTIVES not in _latest[0].worker.allowed:
        error.reword(_latest[0].worker.warn.wording)
        raise error


def connect(
    options: dict[str, Any], defaults: dict[str, Any], framework: Framework, asked: Sharding | None = None
) -> Connection:
    """A further trainer is a further loop of the same job.

    `options` are the adapter's arguments. The program has `asked` DeepSpeed or FSDP to shard.
    """
    options = dict(options)
    reference_world_size = options.pop("reference_world_size", None)
    shard = options.pop("shard", asked and asked.shard)
    rebatch = bool(options.pop("rebatch", False))
    lengths = options.pop("lengths", None)
    if unknown := sorted(options.keys() - {field.name for field in dataclasses.fields(Settings)}):
        raise UsageError(
            f"{framework.entry} has no argument {unknown[0]!r}. It takes reference_world_size, shard, rebatch, "
            "lengths, and those of reknit.init"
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
        WORLD.stop_watching()
        with fork_rng():  # The script has seeded its generators as it wants them.
            _shared[:] = [_Shared(Worker(Settings(**defaults | options), framework.wording, UNDERSTOOD), options)]
    _shared[0].worker.warn.wording = framework.wording
    connection = Connection(_shared[0].worker, reference_world_size, shard, rebatch, lengths)
    connection.take_over()
    heal_conf.keep_hook_from_children()
    if asked:
        connection.tell_of(asked)
    return connection


def _is_plain(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in (bool, int, float, str, type(None))


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))
