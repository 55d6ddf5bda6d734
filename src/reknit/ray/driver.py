"""The driver: hosts the store, and keeps a supervisor running on as many machines as the job may have."""

import asyncio
import math
import os
import secrets
import signal
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray.exceptions import RayActorError, RayError, RayTaskError, RuntimeEnvSetupError

from reknit.core.events import Event, Kind, Outcome, count
from reknit.core.record import EXIT_FAILED, EXIT_REQUEUE, EXIT_TIMEOUT, Settings
from reknit.errors import UsageError
from reknit.ray import cluster
from reknit.ray.copies import CheckpointCopy, LogCopy, OutputCopy
from reknit.rendezvous.config import SECRET_VARIABLE, Endpoint
from reknit.rendezvous.stores.tcp_server import host_store
from reknit.supervisor.config import UNDER_RAY
from reknit.supervisor.event_log import log_name
from reknit.supervisor.exits import shell_status
from reknit.supervisor.output.console import Console

_TICK_S = 0.5
_SETTLE_S = 10.0
"""A node that exits by itself is replaced only after this long. If the job has ended, the others have followed it."""
_LEFT = 128 + signal.SIGTERM
"""The status of a supervisor whose machine is being taken away. One that is lost counts as having had it."""
_STUCK_S = 60.0
_LAST_OUTPUT_S = 10.0


@dataclass(frozen=True, kw_only=True)
class RayLaunch:
    flags: list[str]
    program: list[str]
    """The script and its arguments."""
    settings: Settings
    workers: int
    """On each machine."""
    uses_gpus: bool | None
    """None leaves it to the cluster."""
    folder: Path
    """The working folder."""
    run_dir: Path
    checkpoint_dir: str | None
    """If `--heal-conf` names it."""
    timeout_s: float | None
    shutdown_timeout_s: float
    signals: tuple[signal.Signals, ...]
    """Those that are passed on, and stop the job."""
    quiet: bool


def run(launch: RayLaunch) -> int:
    """Returns the job's exit status."""
    with ExitStack() as stack:
        # torch cannot load in a deleted folder, and Ray unpacks ours anew for each further node on this machine.
        import torch.distributed  # noqa: F401

        address = cluster.connect()
        stack.callback(cluster.disconnect)
        _server, endpoint = host_store(Endpoint(address, 0))
        console = stack.enter_context(closing(Console()))
        stack.callback(console.flush, _LAST_OUTPUT_S)
        # A machine that sees this file in a folder shares that folder with the driver.
        marker = f".driver-{secrets.token_hex(4)}"
        for folder in [launch.run_dir] if cluster.is_temporary(launch.folder) else [launch.run_dir, launch.folder]:
            with suppress(OSError):  # The working folder may be read-only.
                (folder / marker).touch()
                stack.callback((folder / marker).unlink, missing_ok=True)
        return asyncio.run(_Driver(launch, endpoint, console, marker).run())


@dataclass
class _Supervisor:
    node: Any
    name: str
    log: LogCopy
    has_joined: bool = False
    """It has seen the job running. One that came too late knows nothing about why the job ended."""
    lead: str | None = None
    """The name of the node that has the lead, as this one has last seen it."""
    began: float = math.inf
    """By its machine's clock."""
    is_leaving: bool = False
    unsent: list[signal.Signals] = field(default_factory=list)
    fetch: asyncio.Task[None] | None = None
    has_new_checkpoint: bool = False

    def ask_to_leave(self, number: signal.Signals) -> None:
        self.is_leaving = True
        self.unsent.append(number)


class _Driver:
    def __init__(self, launch: RayLaunch, store: Endpoint, console: Console, marker: str) -> None:
        self._launch = launch
        self._store = store
        self._console = console
        self._marker = marker
        self._gpus = launch.workers * (cluster.has_gpus() if launch.uses_gpus is None else launch.uses_gpus)
        self._checkpoints = CheckpointCopy(launch.run_dir, launch.checkpoint_dir)
        self._output = OutputCopy(launch.run_dir)
        self._secret = secrets.token_hex(16)
        self._job_id = secrets.token_hex(8)
        self._began = self._idle_since = time.monotonic()
        self._running: dict[str, _Supervisor] = {}
        """By Ray's id of the machine."""
        self._avoided: set[str] = set()
        """The machines that have an actor, and those whose supervisor has left or failed."""
        self._arriving = 0
        """How many machines are being given the checkpoints."""
        self._departing = 0
        """How many machines are handing over what the script wrote."""
        self._working_folders: set[Path] = set()
        """Of all nodes. One may write to another's, since a Trainer keeps the first lead's `output_dir`."""
        self._uncopied: set[str] = set()
        """The nodes on which the script may have written files that the driver lacks."""
        self._finishers: set[str] = set()
        """The nodes that may have the trained model."""
        self._is_cut_short = False
        """A signal has come after the job's end, so the driver waits for no more copies."""
        self._heals = launch.settings.expects_init
        self._restarts = 0
        self._end_by = math.inf
        """Once the job is ending, when a supervisor that is still there counts as stuck."""
        self._signal: signal.Signals | None = None
        self._has_finished = False
        self._last_status: int | None = None
        """Of the supervisor that knows best how the job ended."""
        self._late_failure = 0
        """The status of one that failed although the job had finished, or was being stopped."""
        self._status: int | None = None

    async def run(self) -> int:
        launch = self._launch
        for number in launch.signals:
            asyncio.get_running_loop().add_signal_handler(number, self._stop, number)
        self._say(f"the run folder is {launch.run_dir}")
        most, each = launch.settings.max_nodes, f"{launch.workers} {'GPU' if self._gpus else 'CPU'}"
        self._say(f"asking Ray for {most} machine{'s' * (most > 1)} with {each}{'s' * (launch.workers > 1)}")
        places = [asyncio.create_task(self._keep_filled()) for _ in range(most)]
        while self._status is None or (self._departing and not self._is_cut_short):
            await asyncio.sleep(_TICK_S)
            for place in filter(asyncio.Task.done, places):
                place.result()  # It may have raised.
            self._drain()
            self._enforce_deadlines()
        if self._status == 0 and (nodes := ", ".join(self._finishers & self._uncopied)):
            advice = f"Launch again with --run-dir {launch.run_dir}, which runs the code after training"
            self._give_up(EXIT_FAILED, f"what the script wrote on node {nodes} has not all been copied. {advice}")
        return self._status

    async def _keep_filled(self) -> None:
        """Fill one of the job's places for a machine, again and again."""
        while self._status is None and self._signal is None and not self._has_finished:
            node = cluster.request_node(self._launch.workers, self._gpus, self._avoided)
            try:
                machine = await self._await_machine(node)
                pause_s = await self._use(node, machine) if machine else 0.0
            finally:
                cluster.release(node)
            await asyncio.sleep(pause_s)

    async def _await_machine(self, node: Any) -> str | None:
        """None if Ray must be asked again."""
        try:
            machine: str = await node.enter.remote(str(self._launch.folder))
        except RayError as error:
            if isinstance(error, RuntimeEnvSetupError) or getattr(error, "actor_init_failed", False):
                advice = "a machine cannot run reknit, which must be installed on all of them"
                if not self._running:
                    raise UsageError(f"{advice}: {error}") from None
                self._console.print(f"reknit: warning: {advice}: {error}")
                await asyncio.sleep(_SETTLE_S)
            return None
        return None if machine in self._avoided else machine  # A large machine has room for two.

    async def _use(self, node: Any, machine: str) -> float:
        """Returns how long to wait before asking for another machine."""
        self._avoided.add(machine)
        try:
            returncode = await self._supervise(node, machine)
            is_lost = is_sound = returncode == -signal.SIGKILL
        except RayTaskError as error:
            self._console.print(f"reknit: warning: node {machine[:8]} cannot take part: {error.cause}")
            returncode, is_lost, is_sound = _LEFT, True, False
        except RayError:
            self._say(f"Ray has lost node {machine[:8]}")
            returncode, is_lost, is_sound = _LEFT, True, True  # It may be that only the actor has died.
        status = _LEFT if is_lost else shell_status(returncode)
        if supervisor := self._running.pop(machine, None):
            self._note_exit(supervisor, status)
            await self._fetch_output(supervisor)
        came_too_late = status == 0 and not (supervisor and supervisor.has_joined)
        if is_sound or came_too_late:
            self._avoided.remove(machine)
        if status == 0 and not came_too_late:
            return math.inf  # The job has ended, or `reknit scale` has emptied this node.
        return 0.0 if status == _LEFT else _SETTLE_S

    async def _supervise(self, node: Any, machine: str) -> int:
        """Run one supervisor to its end, and return its return code."""
        name, run_dir = machine[:8], self._launch.run_dir
        self._arriving += 1
        try:
            await self._checkpoints.give(node)
        finally:
            self._arriving -= 1
            self._idle_since = time.monotonic()
        log = run_dir / log_name(name if self._launch.settings.max_nodes > 1 else None)
        copy = None if await self._shares(node, run_dir) else run_dir / log_name(name)
        supervisor = _Supervisor(node, name, LogCopy(node, log, copy, await node.size.remote(log) or 0))
        if self._signal or self._status is not None:
            return _LEFT
        self._running[machine] = supervisor
        variables = {SECRET_VARIABLE: self._secret, UNDER_RAY: "1"}
        # Ray would give each worker as many threads as the whole actor has CPUs.
        variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
        variables |= {} if self._gpus else {"CUDA_VISIBLE_DEVICES": ""}
        has_one_stream = os.path.sameopenfile(1, 2)
        arguments = self._arguments(name)
        folder, supervisor.began = await node.start.remote(arguments, variables, has_one_stream=has_one_stream)
        self._working_folders.add(folder)
        if len(self._working_folders) > 1:
            self._uncopied |= {each.name for each in self._running.values()}
        elif not await self._shares(node, folder):
            self._uncopied.add(name)
        returncode: int | None = None
        while returncode is None:
            while supervisor.unsent:
                await node.send_signal.remote(supervisor.unsent.pop(0))
            output = await node.output.remote()
            for descriptor, data in output.streams.items():
                self._console.write(descriptor, data, supervisor)
            for event in await supervisor.log.new_events():
                self._observe(supervisor, event)
            returncode = output.returncode
        if supervisor.fetch:
            await supervisor.fetch
        return returncode

    async def _shares(self, node: Any, folder: Path) -> bool:
        return await node.size.remote(folder / self._marker) is not None

    def _arguments(self, name: str) -> list[str]:
        launch = self._launch
        least, most = launch.settings.min_nodes, launch.settings.max_nodes
        own = [f"--run-dir={launch.run_dir}", f"--node-name={name}"]
        # The driver may have these two from variables that the machines lack.
        own += [f"--nnodes={least}:{most}", f"--nproc-per-node={launch.workers}"]
        if most > 1:
            own += ["--rdzv-backend=c10d", f"--rdzv-endpoint={self._store}", f"--rdzv-id={self._job_id}"]
        if launch.timeout_s is not None:
            own.append(f"--timeout={max(self._began + launch.timeout_s - time.monotonic(), _TICK_S):.1f}")
        return [*launch.flags, *own, "--", *launch.program]

    def _observe(self, supervisor: _Supervisor, event: Event) -> None:
        supervisor.has_joined |= event.kind is Kind.ROSTER
        supervisor.lead = next((row.node for row in event.workers or () if row.is_lead), supervisor.lead)
        self._heals |= event.kind is Kind.GROUPED
        if event.kind is Kind.JOB_ENDED and event.outcome is Outcome.FINISHED:
            self._has_finished = True
            if supervisor.has_joined:
                self._finishers.add(supervisor.lead or supervisor.name)
            self._expect_the_end()
        if event.kind is Kind.CHECKPOINT and self._checkpoints.note(event.path):
            supervisor.has_new_checkpoint = True
            if supervisor.fetch is None or supervisor.fetch.done():
                supervisor.fetch = asyncio.create_task(self._fetch(supervisor))

    async def _fetch(self, supervisor: _Supervisor) -> None:
        while supervisor.has_new_checkpoint:
            supervisor.has_new_checkpoint = False
            try:
                await self._checkpoints.fetch(supervisor.node)
            except RayActorError:
                return
            except (OSError, RayError) as error:
                self._console.print(f"reknit: warning: the newest checkpoint is only on the job's machines: {error}")

    async def _fetch_output(self, supervisor: _Supervisor) -> None:
        name, node = supervisor.name, supervisor.node
        if name not in self._uncopied:
            return
        is_final = self._has_finished and name == supervisor.lead
        self._departing += 1
        try:
            for folder in [each for each in sorted(self._working_folders) if not await self._shares(node, each)]:
                if copied := await self._output.fetch(node, folder, supervisor.began, is_final=is_final):
                    self._say(f"copied {count(copied, 'file')} from node {name} to {self._output.folder}")
            self._uncopied.discard(name)
        except RayActorError:
            self._say(f"what the script wrote on node {name} is lost with it")
        except (OSError, RayError) as error:
            self._console.print(f"reknit: warning: cannot copy what the script wrote on node {name}: {error}")
        finally:
            self._departing -= 1

    def _note_exit(self, supervisor: _Supervisor, status: int) -> None:
        if supervisor.has_joined or self._last_status is None:
            self._last_status = status
        is_failure = status not in (0, _LEFT, 128 + (self._signal or 0))
        if is_failure and (self._has_finished or self._signal):
            self._late_failure = status
        if not self._running:
            self._idle_since = time.monotonic()
            self._decide_after_the_last_exit()

    def _decide_after_the_last_exit(self) -> None:
        limit = self._launch.settings.max_restarts
        if self._has_finished:
            self._status = self._late_failure
        elif self._signal:
            self._status = self._late_failure or 128 + self._signal
        elif self._last_status != _LEFT:
            self._status = self._last_status
        elif self._heals if limit is None else self._restarts < limit:
            self._say("no machine is left, so the job starts again from its checkpoint once Ray has new ones")
            self._job_id = secrets.token_hex(8)
            self._last_status = None
            self._restarts += 1
        else:
            self._give_up(EXIT_REQUEUE, "no machine is left, and --max-restarts allows no restart")

    def _stop(self, number: signal.Signals) -> None:
        self._is_cut_short = self._status is not None
        self._signal = self._signal or number
        self._expect_the_end()
        for supervisor in self._running.values():
            supervisor.ask_to_leave(number)

    def _expect_the_end(self) -> None:
        self._end_by = min(self._end_by, time.monotonic() + self._launch.shutdown_timeout_s + _STUCK_S)

    def _drain(self) -> None:
        for machine in cluster.draining_machines():
            if (supervisor := self._running.get(machine)) and not supervisor.is_leaving:
                self._say(f"Ray is draining node {supervisor.name}")
                supervisor.ask_to_leave(signal.SIGTERM)

    def _enforce_deadlines(self) -> None:
        """A supervisor that runs enforces its own."""
        launch, now = self._launch, time.monotonic()
        if self._status is not None:
            return
        if self._running:
            is_copying = any(each.fetch and not each.fetch.done() for each in self._running.values())
            if now > self._end_by and not is_copying:
                names = ", ".join(each.name for each in self._running.values())
                self._console.print(f"reknit: warning: node {names} has not ended, and is killed")
                self._decide_after_the_last_exit()
        elif self._signal:
            self._give_up(128 + self._signal, f"stopped by {self._signal.name}")
        elif launch.timeout_s is not None and now > self._began + launch.timeout_s:
            self._give_up(EXIT_TIMEOUT, f"the job ran past its timeout of {launch.timeout_s:g} s")
        elif not self._arriving and now > self._idle_since + (wait_s := launch.settings.join_timeout_s):
            self._give_up(EXIT_REQUEUE, f"Ray has given no machine in {wait_s:g} s (--join-timeout): see `ray status`")

    def _give_up(self, status: int, reason: str) -> None:
        self._status = status
        self._console.print(f"reknit: {reason}")

    def _say(self, message: str) -> None:
        if not self._launch.quiet:
            self._console.print(f"reknit: {message}")
