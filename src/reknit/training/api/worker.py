"""This process as a worker of a job: what it sets up at its start, and what outlasts a loop."""

import atexit
import multiprocessing
import operator
import os
import random
import re
import uuid
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from reknit.coordinates import Coordinates, coordinates
from reknit.core.effects import Publish
from reknit.core.member import Member
from reknit.core.messages import Claimed
from reknit.core.sampling import Purpose, derive_seed
from reknit.core.scaling import require_count
from reknit.errors import FolderError, UsageError
from reknit.masking import mask_url
from reknit.recipe import CHANGES, LOCAL_COLLECTIVES, parse_allow
from reknit.training.api.last_step import LastStep
from reknit.training.checkpoints.folder import CheckpointFolder
from reknit.training.checkpoints.initial_weights import InitialWeights
from reknit.training.checks import process_groups
from reknit.training.data.iterable import IterableData, RankStreams
from reknit.training.data.map_style import MapStyleData
from reknit.training.data.plan import BatchPlan
from reknit.training.data.source import BatchSource
from reknit.training.data.streaming import Shards, StreamingData
from reknit.training.process import determinism, device_check, same_code, tuning
from reknit.training.process.client import Client, LocalClient, SupervisorClient
from reknit.training.process.crashes import exit_as_the_launcher_would
from reknit.training.process.signals import StopSignals
from reknit.training.process.status import Status
from reknit.training.rounds.last_group import LastGroup
from reknit.training.rounds.resume import Hook
from reknit.training.sharding.holdings import Holdings
from reknit.training.sharding.request import Request
from reknit.training.state.guards import ShardedWeight
from reknit.training.state.progress import Progress
from reknit.training.state.tracked import TrackedObjects
from reknit.training.warn import WarnOnce
from reknit.wording import OWN_LOOP, Message, Wording

_LOCAL_JOB_ID = uuid.uuid4().hex
"""There is one for the process, so that a notebook can start over in a folder that it has used."""
_clients: list[SupervisorClient] = []


@dataclass(kw_only=True)
class Settings:
    """The arguments of `reknit.init`."""

    seed: int = 0
    exact: bool = False
    checkpoint_dir: str | os.PathLike[str] | None = None
    checkpoint_every: int | timedelta = timedelta(minutes=10)
    keep_checkpoints: int = 3
    verify_every: int | None = None
    save_frozen: bool = True
    allow: Collection[str] = ()

    def __post_init__(self) -> None:
        require_count("seed", self.seed, least=0)
        self.seed = operator.index(self.seed)
        self.exact = bool(self.exact)
        self.allow = parse_allow(self.allow or ())
        require_count("keep_checkpoints", self.keep_checkpoints)
        if not isinstance(self.checkpoint_every, timedelta):
            require_count("checkpoint_every, if it is not a timedelta,", self.checkpoint_every)
        elif self.checkpoint_every <= timedelta(0):
            raise UsageError(f"checkpoint_every must be positive, got {self.checkpoint_every!r}")
        if self.verify_every is not None:
            require_count("verify_every", self.verify_every)
            self.verify_every = operator.index(self.verify_every)
            if not self.exact:
                raise UsageError("verify_every needs exact=True: only then must two workers get the very same gradient")


class Worker:
    """Only this package sees it. A loop hands each of its parts what that part uses."""

    def __init__(self, settings: Settings, wording: Wording = OWN_LOOP, understood: Collection[str] = ()) -> None:
        """Join the job that launched this process, or make a world of one, and seed the generators.

        An adapter has made the collectives of the `understood` packages needless.
        """
        self.settings = settings
        is_child = _is_imported_by_a_child()
        given = None if is_child else coordinates()
        if given is None and not is_child:
            _refuse_other_launchers()
        self.client, self.member, self.device = _connect(given, settings) if given else _stand_alone()
        self.status = Status(self.member, self.client)
        self.signals = StopSignals()
        self.warn = WarnOnce(self.client.log_event, lambda: self.member.step, wording)

        self.job = given.job if given else uuid.uuid4().hex
        """The id of this launch."""
        self.allowed = {*settings.allow, *self.client.welcome.allow}
        location = None if is_child else settings.checkpoint_dir
        if location is None and given:
            location = Path(self.client.welcome.run_dir) / "checkpoints"
        holder = given.job if given else _LOCAL_JOB_ID
        self.folder = None if location is None else self._claim(location, holder)
        self.last_step = self.folder and LastStep(self.client, self.folder, holder, settings.keep_checkpoints)
        self.member.rolled_back = self.folder.rolled_back() if self.folder else ()
        torch.manual_seed(settings.seed)
        np.random.seed(settings.seed % 2**32)
        random.seed(settings.seed)
        self._set_up_device()

        self.tracked = TrackedObjects()
        self.initial_weights = InitialWeights(self.tracked)
        self.progress = Progress(run=self.job)
        """The progress of the latest loop."""
        self.on_resume: list[Hook] = []
        self.to_shard = Request()
        self.last_holdings: Holdings | None = None
        self.last_group: LastGroup | None = None
        self.loops_begun = self.loops_completed = 0
        self.is_in_loop = False
        self._earlier_objects: list[Any] = []
        """What the latest loop tracked."""
        self._understood = understood
        self._until_loop_ends = ExitStack()
        if given:
            same_code.note_code(self.warn)
            self._watch_process_groups(is_late=not self.client.welcome.is_initial)

    @property
    def is_lead(self) -> bool:
        return self.member.is_lead

    @property
    def is_launched(self) -> bool:
        """Whether it has a supervisor. Under plain `python` it does not."""
        return isinstance(self.client, SupervisorClient)

    @property
    def next_seed(self) -> int:
        """The seed of the loop that is running, or else of the next one."""
        loop = self.loops_completed + 1
        return derive_seed(self.settings.seed, Purpose.LOOP, loop) if loop > 1 else self.settings.seed

    def has_checkpoint(self) -> bool:
        return self.folder is not None and self.folder.has_any()

    def track(
        self, objects: dict[str, Any], may_leave_out: Callable[[str, torch.Tensor], bool] = lambda *_: True
    ) -> None:
        """Without `save_frozen`, `may_leave_out(key, parameter)` says whether a checkpoint may omit a weight."""
        self.tracked.add(objects, may_replace=bool(self.loops_begun))
        if self.folder and not self.settings.save_frozen:
            self.initial_weights.note_new(may_leave_out)

    def forget_tracked(self) -> None:
        """Between two loops, let go of the script's objects, so that it can free one model before it builds another."""
        self.tracked.clear()
        self.to_shard = Request()
        self.last_holdings = None
        self._earlier_objects = []

    def make_source(self, data: Any, plan: BatchPlan) -> BatchSource:
        """For the next loop. `data` is what `job.steps` takes."""
        if not isinstance(data, Shards | RankStreams):
            return MapStyleData(data, plan, self.next_seed, self.device, self.warn)
        if plan.rebatch:
            raise UsageError("rebatch needs a dataset with __getitem__: of a stream, no worker sees a whole step")
        if self.settings.verify_every:
            raise UsageError("verify_every cannot go with a stream, since only one worker can read each lane")
        if isinstance(data, RankStreams):
            return IterableData(data, plan, self.next_seed, self.device, self.warn, self.status.update)
        return StreamingData(data, plan, self.next_seed, self.device, self.warn)

    def require_no_loop(self) -> None:
        """In a notebook, which has no supervisor, a loop that was interrupted may be begun again."""
        if self.is_in_loop:
            raise UsageError(
                Message(
                    "loop-in-a-loop",
                    "{steps} was used again before the last loop had ended",
                    "A `break` does not end a loop whose iterator has a name of its own: call job.end_loop() in its "
                    "place",
                )
            )
        if self.loops_begun > self.loops_completed and self.is_launched:
            raise UsageError(
                Message(
                    "loop-after-an-error",
                    "{steps} was used again, but the last loop was left by an exception, or by a wrapper such as "
                    "islice",
                    "End it with max_steps, `break` or job.end_loop()",
                )
            )

    def begin_loop(self, undo: ExitStack) -> None:
        """`undo` is closed when the loop ends, in whatever way."""
        self.require_no_loop()
        if self.last_group:
            self.last_group.close()
            self.last_group = None
        is_first = not self.loops_begun
        self.loops_begun = self.loops_completed + 1
        self.is_in_loop = True
        undo.callback(setattr, self, "is_in_loop", False)
        undo.push(self._until_loop_ends)
        if self.folder and not self.is_launched:  # A notebook has no end, so it holds the folder only while it trains.
            self.folder.reclaim()
            undo.callback(self.folder.release)
        self.initial_weights.forget_changed()
        self.progress = Progress(
            loads_like_torch=True, deals_like_ddp=True, run=self.progress.run, version_base=self.progress.version_base
        )
        if not is_first:
            self.tracked.drop_outdated(self._earlier_objects)
            self.status.stopwatch.is_disturbed = True
            self.client.begin_loop(self.loops_begun)
            for effect in self.member.begin_loop(self.loops_begun):
                self.status.publish(cast(Publish, effect).position)
            if self.is_launched:
                self._watch_process_groups(is_late=False)
            else:
                self.signals.received = None  # The signal has stopped the last loop, and the user has begun another.
        if self.last_holdings and self.last_holdings.fetch_rest:
            self.last_holdings.fetch_rest()
        for each in self.tracked.index().parameters:
            if isinstance(each, ShardedWeight):  # An earlier loop has left it in its file.
                each.on_use(each)
        present = set(map(id, self.tracked.objects.values()))
        self.to_shard.forget(each for each in self._earlier_objects if id(each) not in present)
        self._earlier_objects = list(self.tracked.objects.values())

    def _watch_process_groups(self, *, is_late: bool) -> None:
        def refuse(error: UsageError) -> None:
            if self.member.world_size > 1 and LOCAL_COLLECTIVES not in self.allowed:
                raise error

        self._until_loop_ends.enter_context(process_groups.watched(refuse, self._understood, is_late=is_late))

    def _claim(self, location: str | os.PathLike[str], job: str) -> CheckpointFolder:
        try:
            _refuse_broken_url(os.fspath(location))
            folder = CheckpointFolder(location)
            folder.claim(job, lambda: self.member.is_lead, is_initial=self.client.welcome.is_initial)
        except FolderError as error:
            if not self.is_launched:
                exit_as_the_launcher_would(error)
            raise
        if self.is_launched:
            atexit.register(folder.release)
            if not folder.storage.is_bucket:
                self.client.send(Claimed(str(folder)))
        return folder

    def _set_up_device(self) -> None:
        if self.settings.exact:
            determinism.turn_on(self.device)
        if self.device.type == "cuda":
            if isinstance(self.client, SupervisorClient):
                self.client.crashes.blame_device = partial(device_check.blame, self.device)
                self.client.crashes.hints |= determinism.HINTS if self.settings.exact else {}
                device_check.check(self.device)
            torch.cuda.set_device(self.device)


def has_joined() -> bool:
    """Whether this process has become a worker of the job that launched it."""
    return bool(_clients)


def _connect(given: Coordinates, settings: Settings) -> tuple[Client, Member, torch.device]:
    if _clients:
        raise UsageError("reknit.init was called a second time: pass the first job to where it is needed")
    # The supervisor hands out GPUs without knowing whether this build of torch can use one.
    device = torch.device(given.device if torch.backends.cuda.is_built() else "cpu")  # type: ignore[no-untyped-call]
    location = _normalized(settings.checkpoint_dir)
    client = SupervisorClient(
        given,
        verifies=settings.verify_every is not None,
        allows_changes=CHANGES in settings.allow,
        checkpoint_dir=location,
    )
    _clients.append(client)
    if location != (first := client.welcome.checkpoint_dir):
        raise FolderError(
            f"checkpoint_dir is {location or 'the default'} here, and {first or 'the default'} on another worker of "
            "this machine, so the checkpoints would be scattered. Give an absolute path that is the same in every "
            "worker and launch. A relative one follows the working directory, which Hydra changes each time"
        )
    if client.welcome.backend == "nccl" and not (device.type == "cuda" and torch.distributed.is_nccl_available()):
        raise UsageError(f"--backend nccl needs a GPU and a build of torch with NCCL; this worker has {device}")
    if device.type == "cpu":
        tuning.yield_less_often()
        tuning.keep_freed_memory()
    is_lead = given.rank == given.lead_rank if client.welcome.is_initial else client.welcome.prepares == 1
    return client, Member(given.worker, given.rank, given.world_size, is_lead), device


def _normalized(location: str | os.PathLike[str] | None) -> str:
    text = "" if location is None else os.fspath(location).removeprefix("file://").removeprefix("local://")
    shown = mask_url(text) if "://" in text or location is None else os.path.realpath(text)
    return shown.encode(errors="backslashreplace").decode()


def _stand_alone() -> tuple[Client, Member, torch.device]:
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    return LocalClient(), Member(0, is_lead=True), device


def _refuse_broken_url(location: str) -> None:
    if "://" not in location and (found := re.search(r"(?:^|/)([a-z][a-z0-9]+):/", location)):
        shown = mask_url(location.replace(":/", "://", 1)).replace("://", ":/", 1)
        raise FolderError(
            f"checkpoint_dir is {shown}, which would be a local folder named '{found[1]}:'. Pass the URL as a "
            f"string that begins with {found[1]}://, since pathlib and os.path drop one of its slashes"
        )


def _is_imported_by_a_child() -> bool:
    """A spawned loader process imports the script again, with the worker's variables. Its job will never train."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def _refuse_other_launchers() -> None:
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise UsageError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but reknit did not launch this process, so each would train "
            "a copy of its own. Launch with `reknit run`, which takes torchrun's flags"
        )
