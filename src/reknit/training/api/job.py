"""`reknit.init` and the `Job` that it returns."""

import math
import multiprocessing
import os
import random
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch.utils.data import DataLoader

from reknit.coordinates import coordinates
from reknit.core.member import Member
from reknit.core.scaling import Scaling, require_count
from reknit.errors import FolderError, UsageError
from reknit.masking import mask_url
from reknit.training.api.loop import Steps
from reknit.training.api.worker import Stages
from reknit.training.checkpoints.folder import CheckpointFolder, require_name
from reknit.training.checkpoints.writer import Checkpointer
from reknit.training.checks import process_groups, untracked
from reknit.training.context import Context
from reknit.training.data.from_loader import refuse_beside_a_loader
from reknit.training.data.plan import BatchPlan, BatchSize
from reknit.training.data.sequential import SequentialData
from reknit.training.process import determinism, device_check, same_code, tuning
from reknit.training.process.client import LocalClient, SupervisorClient
from reknit.training.process.crashes import exit_as_the_launcher_would
from reknit.training.rounds.rounds import Rounds
from reknit.training.state.training_state import StateManager
from reknit.training.step.calls import SharedCalls
from reknit.training.step.evaluation import Evaluation
from reknit.training.step.metric_states import MetricStates
from reknit.training.warn import WarnOnce

T = TypeVar("T")
Hook = TypeVar("Hook", bound=Callable[[], object])

_LOCAL_JOB_ID = uuid.uuid4().hex
"""One for the process, so that a notebook can start over in a folder that it has used."""
_clients: list[SupervisorClient] = []


def init(
    *,
    seed: int = 0,
    exact: bool = False,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | timedelta = timedelta(minutes=10),
    keep_checkpoints: int = 3,
    verify_every: int | None = None,
    save_frozen: bool = True,
) -> "Job":
    """Join the job that launched this process, or make a world of one, and seed torch, NumPy and `random`.

    With `exact`, the result is the same bit for bit whoever takes part. `checkpoint_dir` defaults to `checkpoints/`
    in the run folder; under plain `python` there are then no checkpoints. A folder that holds one is resumed from.
    It may be a URL such as `s3://bucket/run`. `checkpoint_every` is a number of steps or a time. With `verify_every`,
    members check each other's arithmetic in every such step, which needs `exact`. Without `save_frozen`, checkpoints
    leave out the parameters that are still as they were at `job.track`, and a resume takes those from the script.
    """
    require_count("seed", seed, least=0)
    require_count("keep_checkpoints", keep_checkpoints)
    if not isinstance(checkpoint_every, timedelta):
        require_count("checkpoint_every, if it is not a timedelta,", checkpoint_every)
    elif checkpoint_every <= timedelta(0):
        raise UsageError(f"checkpoint_every must be positive, got {checkpoint_every!r}")
    if verify_every is not None:
        require_count("verify_every", verify_every)
        if not exact:
            raise UsageError("verify_every needs exact=True: only then must two workers get the very same gradient")
        verify_every = int(verify_every)

    client: SupervisorClient | LocalClient
    given = coordinates()
    if _is_imported_by_a_child():
        given = checkpoint_dir = None
    elif given is None:
        _refuse_other_launchers()
    if given is None:
        client, job_id, member = LocalClient(), _LOCAL_JOB_ID, Member(0, is_lead=True)
        device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    elif _clients:
        raise UsageError("reknit.init was called a second time: pass the first job to where it is needed")
    else:
        # The supervisor hands out GPUs without knowing whether this build of torch can use one.
        job_id, device = given.job, torch.device(given.device if torch.backends.cuda.is_built() else "cpu")  # type: ignore[no-untyped-call]
        _clients.append(client := SupervisorClient(given, verifies=verify_every is not None))
        is_lead = client.welcome.is_initial and given.rank == given.lead_rank
        member = Member(given.worker, given.rank, given.world_size, is_lead)
        if client.welcome.backend == "nccl" and not (device.type == "cuda" and torch.distributed.is_nccl_available()):
            raise UsageError(f"--backend nccl needs a GPU and a build of torch with NCCL; this worker has {device}")
        untracked.search()
        tuning.stop_scanning_imports()
        if device.type == "cpu":
            tuning.yield_less_often()
            tuning.keep_freed_memory()

    if checkpoint_dir is None and given is not None:
        checkpoint_dir = Path(client.welcome.run_dir) / "checkpoints"
    at_loop_end = ExitStack()
    folder, spool = (None, None) if checkpoint_dir is None else _claim(checkpoint_dir, job_id, client, member)
    _seed(int(seed))
    if exact:
        determinism.turn_on(device)
    if device.type == "cuda":
        if isinstance(client, SupervisorClient):
            client.crashes.blame_device = partial(device_check.blame, device)
            client.crashes.hints |= determinism.HINTS if exact else {}
            device_check.check(device)
        torch.cuda.set_device(device)
    warn = WarnOnce(client.log_event, lambda: member.step)
    state = StateManager(device, bool(exact), spool, warn)
    checkpointer = Checkpointer(
        state, folder, checkpoint_every, keep_checkpoints, client.log_event, save_frozen=bool(save_frozen)
    )
    rounds = Rounds(member, client, state, checkpointer)
    rounds.may_hide_joins = not verify_every  # A step can be verified only if every member computes.
    if given is not None:
        same_code.note_code(warn)
        at_loop_end.callback(process_groups.watch(warn, is_initial=client.welcome.is_initial))
    at_loop_end.callback(checkpointer.close)
    context = Context(int(seed), bool(exact), verify_every, device, client, state, checkpointer, rounds, warn)
    return Job(context, at_loop_end)


class Job:
    """This worker's part in a job. `reknit.init` makes it."""

    def __init__(self, context: Context, at_loop_end: ExitStack) -> None:
        self._context, self._stages = context, Stages(context, at_loop_end.close)

    @property
    def device(self) -> torch.device:
        return self._context.device

    @property
    def rank(self) -> int:
        """Like `world_size` and `is_lead`, this can change in any inner loop."""
        return self._context.rounds.member.rank

    @property
    def world_size(self) -> int:
        return self._context.rounds.member.world_size

    @property
    def is_lead(self) -> bool:
        """True on exactly one member. Before the loop, a joiner is never the lead."""
        return self._context.rounds.member.is_lead

    def track(self, **objects: Any) -> None:
        """Name the state that joiners receive and checkpoints hold. Restored values are there from the first step.

        Each object has `state_dict` and `load_state_dict`, or is a plain dict, which is restored in place. The
        gradients of every tracked module are averaged. Between two loops, a name may be given to another object.
        """
        if self._stages.is_running:
            raise UsageError("call job.track before the loop: a joiner must have the object to load its state into")
        self._context.state.tracked.add(objects, may_replace=bool(self._stages.begun))

    def shard(
        self,
        item: torch.optim.Optimizer | torch.nn.Module,
        /,
        *,
        blocks: Iterable[torch.nn.Module] | None = None,
        dtype: torch.dtype | None = None,
        copies: int = 2,
        param_init_fn: Callable[[torch.nn.Module], object] | None = None,
        weights: str | os.PathLike[str] | None = None,
    ) -> None:
        """Keep each parameter's share of a tracked optimizer or model on only `copies` workers, during the loop.

        For an optimizer that is its state. For a model it is the weights, the gradients and its optimizers' state.
        Its `blocks` are gathered one at a time, and the passes run in `dtype`. A model on the meta device gets its
        values from the safetensors file or folder `weights`, and from `param_init_fn(module)`.
        """
        if self._stages.is_running:
            raise UsageError("call job.shard before the loop, since that is when the state is divided")
        self._stages.to_shard.add(item, copies, blocks, dtype, param_init_fn, weights)

    def on_resume(self, fn: Hook) -> Hook:
        """Have `fn()` called after every load of a checkpoint, to set a new rate or schedule. Also a decorator.

        It runs on one worker, and the others get its changes to tracked state. A job also resumes by itself, so `fn`
        must give the same result when it is called twice.
        """
        _require_function(fn, "job.on_resume")
        if self._stages.is_running:
            raise UsageError("call job.on_resume before the loop, since that is when a checkpoint is loaded")
        self._stages.on_resume.append((self._stages.begun, fn))
        return fn

    def steps(
        self,
        dataset: Any,
        *,
        micro_batch_size: int | None = None,
        global_batch_size: BatchSize | None = None,
        micro_batches_per_step: BatchSize | None = None,
        micro_batches_per_worker: int | None = None,
        epochs: int | None = None,
        max_steps: int | None = None,
        shuffle: bool | EllipsisType = ...,
        order: Callable[[int], Iterable[int]] | None = None,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        lr_scaling: Scaling | None = None,
    ) -> Steps:
        """The training loop, over a map-style dataset, `Shards`, or a `DataLoader` whose batches are the micro-batches.

        Give `global_batch_size` or `micro_batches_per_step` for a batch that is the same in any world: a number, or a
        function of the step's number. Or give `micro_batches_per_worker`, for one that grows with the world.
        `epochs` and `max_steps` are totals over all resumes. With `epochs` an epoch's last step may be short; without,
        steps run across the ends of epochs. `order(epoch)` returns that epoch's indices, in place of a shuffle,
        which is the default.
        """
        self._stages.require_ended()
        if has_loader := isinstance(dataset, DataLoader):
            refuse_beside_a_loader(
                "job.steps",
                micro_batch_size=micro_batch_size is not None,
                shuffle=shuffle is not ...,
                order=order is not None,
                collate_fn=collate_fn is not None,
                num_workers=bool(num_workers),
            )
        plan = BatchPlan(
            has_loader=has_loader,
            micro_batch_size=micro_batch_size,
            global_batch_size=global_batch_size,
            micro_batches_per_step=micro_batches_per_step,
            micro_batches_per_worker=micro_batches_per_worker,
            epochs=epochs,
            max_steps=max_steps,
            shuffle=shuffle is ... or bool(shuffle),
            order=order,
            drop_last=bool(drop_last),
            collate_fn=collate_fn,
            num_workers=num_workers,
            lr_scaling=lr_scaling,
        )
        return Steps(self._stages, dataset, plan)

    def evaluate(
        self,
        dataset: Any,
        fn: Callable[[Any], Mapping[str, Any] | None],
        *,
        micro_batch_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        metrics: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """The weighted means of what `fn(batch)` returns: a dict of means, with an optional `"weight"`.

        It runs under `no_grad` and `eval()`. In the loop every member must call it, and they share the work. Outside
        the loop it runs on this worker alone. `metrics` names torchmetrics objects that `fn` updates, and the result
        has their values over the whole dataset too.
        """
        states = MetricStates(metrics) if metrics else None
        with self._evaluation("job.evaluate", dataset, fn, micro_batch_size, collate_fn, num_workers) as evaluation:
            return evaluation.evaluate(states)

    def predict(
        self,
        dataset: Any,
        fn: Callable[[Any], Any],
        *,
        micro_batch_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
    ) -> Any:
        """As `evaluate`, but returns all that `fn(batch)` returns, on the CPU and concatenated in the dataset's order.

        `fn` returns a tensor or a list with an item for each sample, or a tuple or a dict of those.
        """
        with self._evaluation("job.predict", dataset, fn, micro_batch_size, collate_fn, num_workers) as evaluation:
            return evaluation.predict()

    def checkpoint(self, name: str | None = None) -> None:
        """Save the state as it is at the end of this step. Every member calls it, below the inner loop.

        The next step waits until it is published. A named one replaces only its namesake, and a resume ignores it.
        """
        if name is not None:
            require_name(name)
        self._shared_calls("job.checkpoint").request_checkpoint(name)
        if self._context.state.folder is None:
            self._context.warn("job.checkpoint saves nothing, since plain `python` needs a checkpoint_dir for that")

    def run_on_lead(self, fn: Callable[[], T]) -> T:
        """Have the lead call `fn()`, and its successor if it is lost. Every member calls this, and gets the outcome.

        After a loop only the lead gets the result, and the others get None.
        """
        _require_function(fn, "job.run_on_lead")
        runner = self._stages.runner
        if runner is not None and runner.is_attached:
            return cast(T, self._shared_calls("job.run_on_lead").run_on_lead(fn))
        if not self._stages.begun:
            raise UsageError(
                "job.run_on_lead was called before the loop, where workers are not yet connected. Do that work on "
                "every worker, or before the launch"
            )
        return fn() if self.is_lead else cast(T, None)

    def end_loop(self) -> None:
        """End the loop after this step, as `break` does. Every member calls it, below the inner loop."""
        self._shared_calls("job.end_loop").request_end()

    def slow_section(self, timeout: float | timedelta) -> AbstractContextManager[None]:
        """For long work on one member: in this block, its peers wait `timeout` (seconds) beyond the step timeout."""
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not isinstance(seconds, int | float) or not (math.isfinite(seconds) and seconds > 0):
            raise UsageError(f"slow_section needs a positive number of seconds or a timedelta, got {timeout!r}")
        return self._context.rounds.slow_section(seconds)

    def _shared_calls(self, call: str) -> SharedCalls:
        if (runner := self._stages.runner) is None:
            raise UsageError(f"{call} was called outside the loop: call it in a step, below the inner loop")
        runner.allow_round(call)
        return runner.calls

    @contextmanager
    def _evaluation(self, call: str, dataset: Any, fn: Callable[[Any], Any], *loading: Any) -> Iterator[Evaluation]:
        context, runner = self._context, self._stages.runner
        _require_function(fn, call)
        if runner is not None:
            runner.allow_round(call)
        elif not self._stages.begun and context.client.welcome.is_initial and context.checkpointer.has_any():
            context.warn(
                f"{call} before the loop scores the model as the script has built it. This job has a checkpoint, but "
                "that is loaded only when the loop starts"
            )
        size, collate_fn, num_workers = loading
        data = SequentialData(dataset, size, collate_fn, num_workers, context.seed, context.device, call)
        calls = runner.calls if runner is not None and runner.is_attached else None
        with context.state.dataset.reading() if runner else nullcontext(), closing(data):
            yield Evaluation(context, data, fn, calls)


def parts_of(job: Job) -> tuple[Context, Stages]:
    """For the adapters of frameworks."""
    return job._context, job._stages


def _require_function(fn: object, call: str) -> None:
    if not callable(fn):
        raise UsageError(f"{call} needs a function, not a {type(fn).__name__}")


def _claim(
    location: str | os.PathLike[str], job: str, client: SupervisorClient | LocalClient, member: Member
) -> tuple[CheckpointFolder, Path]:
    """Returns the folder for checkpoints, and a local one for temporary files."""
    try:
        _refuse_broken_url(os.fspath(location))
        folder = CheckpointFolder(location)
        folder.claim(job, lambda: member.is_lead, is_initial=client.welcome.is_initial)
    except FolderError as error:
        if isinstance(client, LocalClient):
            exit_as_the_launcher_would(error)
        raise
    return folder, Path(tempfile.gettempdir() if folder.storage.is_bucket else str(folder))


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


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
