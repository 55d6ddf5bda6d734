"""The driver: hosts the store, and keeps a supervisor running on as many machines as the job may have."""

import asyncio
import os
import secrets
import signal
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ray.exceptions import RayActorError

from reknit.core.events import Event, Kind, Outcome
from reknit.core.record import EXIT_REQUEUE, EXIT_TIMEOUT, Settings
from reknit.errors import UsageError
from reknit.ray import cluster
from reknit.ray.copies import CheckpointCopy, Files, LogCopy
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
    timeout_s: float | None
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
        # A machine that sees this file has the driver's own run folder.
        marker = launch.run_dir / f".driver-{secrets.token_hex(4)}"
        Files().append(marker, b"")
        stack.callback(marker.unlink, missing_ok=True)
        return asyncio.run(_Driver(launch, endpoint, console, marker).run())


@dataclass
class _Supervisor:
    node: Any
    name: str
    log: LogCopy
    has_joined: bool = False
    """It has seen the job running. One that came too late knows nothing about why the job ended."""
    is_leaving: bool = False
    unsent: list[signal.Signals] = field(default_factory=list)
    fetch: asyncio.Task[None] | None = None
    has_new_checkpoint: bool = False

    def ask_to_leave(self, number: signal.Signals) -> None:
        self.is_leaving = True
        self.unsent.append(number)


class _Driver:
    def __init__(self, launch: RayLaunch, store: Endpoint, console: Console, marker: Path) -> None:
        self._launch, self._store, self._console, self._marker = launch, store, console, marker
        self._gpus = launch.workers * (cluster.has_gpus() if launch.uses_gpus is None else launch.uses_gpus)
        self._checkpoints = CheckpointCopy(launch.run_dir)
        self._secret, self._job_id = secrets.token_hex(16), secrets.token_hex(8)
        self._began = self._idle_since = time.monotonic()
        self._running: dict[str, _Supervisor] = {}
        """By Ray's id of the machine."""
        self._avoided: set[str] = set()
        """The machines that have an actor, and those whose supervisor has left or failed."""
        self._heals, self._restarts = launch.settings.expects_init, 0
        self._signal: signal.Signals | None = None
        self._has_finished = False
        self._last_status: int | None = None
        """Of the supervisor that knows best how the job ended."""
        self._status: int | None = None

    async def run(self) -> int:
        launch = self._launch
        for number in launch.signals:
            asyncio.get_running_loop().add_signal_handler(number, self._stop, number)
        self._say(f"the run folder is {launch.run_dir}")
        most, each = launch.settings.max_nodes, f"{launch.workers} {'GPU' if self._gpus else 'CPU'}"
        self._say(f"asking Ray for {most} machine{'s' * (most > 1)} with {each}{'s' * (launch.workers > 1)}")
        places = {asyncio.create_task(self._keep_filled()) for _ in range(most)}
        while self._status is None:
            ended, places = await asyncio.wait(places, timeout=_TICK_S, return_when=asyncio.FIRST_EXCEPTION)
            for place in ended:
                place.result()
            self._drain()
            self._enforce_deadlines()
        return self._status

    async def _keep_filled(self) -> None:
        """Fill one of the job's places for a machine, again and again."""
        while self._status is None and self._signal is None and not self._has_finished:
            node, machine = cluster.request_node(self._launch.workers, self._gpus, self._avoided), None
            try:
                offered = await node.enter.remote(str(self._launch.folder))
                if offered in self._avoided:  # A large machine has room for two.
                    continue
                self._avoided.add(machine := offered)
                status = await self._supervise(node, machine)
            except RayActorError as error:
                if error.actor_init_failed:
                    raise UsageError(f"install reknit on each of the cluster's machines: {error}") from None
                status = _LEFT
                if machine:  # It may be that only the actor has died.
                    self._avoided.discard(machine)
                if machine in self._running:
                    self._say(f"Ray has lost node {self._running[machine].name}")
            finally:
                cluster.release(node)
            if machine in self._running:
                self._note_exit(self._running.pop(machine), status)
            if status == 0:  # The job has ended, or `reknit scale` has emptied this node.
                return
            if status != _LEFT:
                await asyncio.sleep(_SETTLE_S)

    async def _supervise(self, node: Any, machine: str) -> int:
        """Run one supervisor to its end, and return its exit status. One that was killed counts as having left."""
        name, run_dir = machine[:8], self._launch.run_dir
        await self._checkpoints.give(node)
        log = run_dir / log_name(name if self._launch.settings.max_nodes > 1 else None)
        copy = None if await node.size.remote(self._marker) is not None else run_dir / log_name(name)
        supervisor = _Supervisor(node, name, LogCopy(node, log, copy, await node.size.remote(log) or 0))
        if self._signal or self._status is not None:
            return _LEFT
        self._running[machine] = supervisor
        variables = {SECRET_VARIABLE: self._secret, UNDER_RAY: "1"}
        # Ray would give each worker as many threads as the whole actor has CPUs.
        variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
        variables |= {} if self._gpus else {"CUDA_VISIBLE_DEVICES": ""}
        await node.start.remote(self._arguments(name), variables, has_one_stream=os.path.sameopenfile(1, 2))
        returncode = None
        while returncode is None:
            while supervisor.unsent:
                await node.signal.remote(supervisor.unsent.pop(0))
            output = await node.output.remote()
            for descriptor, data in output.streams.items():
                self._console.write(descriptor, data, supervisor)
            for event in await supervisor.log.new_events():
                self._observe(supervisor, event)
            returncode = output.returncode
        if supervisor.fetch:
            await supervisor.fetch
        return _LEFT if returncode == -signal.SIGKILL else shell_status(returncode)

    def _arguments(self, name: str) -> list[str]:
        launch = self._launch
        own = [f"--run-dir={launch.run_dir}", f"--node-name={name}"]
        if launch.settings.max_nodes > 1:
            own += ["--rdzv-backend=c10d", f"--rdzv-endpoint={self._store}", f"--rdzv-id={self._job_id}"]
        if launch.timeout_s is not None:
            own.append(f"--timeout={max(self._began + launch.timeout_s - time.monotonic(), _TICK_S):.1f}")
        return [*launch.flags, *own, "--", *launch.program]

    def _observe(self, supervisor: _Supervisor, event: Event) -> None:
        supervisor.has_joined |= event.kind is Kind.ROSTER
        self._heals |= event.kind is Kind.GROUPED
        self._has_finished |= event.kind is Kind.JOB_ENDED and event.outcome is Outcome.FINISHED
        if event.kind is Kind.CHECKPOINT and self._checkpoints.note(event.path):
            supervisor.has_new_checkpoint = True
            if supervisor.fetch is None or supervisor.fetch.done():
                supervisor.fetch = asyncio.create_task(self._fetch(supervisor))

    async def _fetch(self, supervisor: _Supervisor) -> None:
        while supervisor.has_new_checkpoint:
            supervisor.has_new_checkpoint = False
            try:
                with suppress(RayActorError):
                    await self._checkpoints.fetch(supervisor.node)
            except OSError as error:
                self._console.print(f"reknit: warning: the newest checkpoint is only on the job's machines: {error}")

    def _note_exit(self, supervisor: _Supervisor, status: int) -> None:
        is_expected = self._signal is not None and status in (128 + self._signal, _LEFT)
        if not is_expected and (supervisor.has_joined or self._last_status is None):
            self._last_status = status
        if self._running:
            return
        self._idle_since, limit = time.monotonic(), self._launch.settings.max_restarts
        if self._has_finished:
            self._status = 0
        elif self._signal:
            self._status = 128 + self._signal if self._last_status in (None, 0, _LEFT) else self._last_status
        elif self._last_status != _LEFT:
            self._status = self._last_status
        elif self._heals or self._restarts < (limit or 0):
            self._say("no machine is left, so the job starts again from its checkpoint once Ray has new ones")
            self._job_id, self._last_status, self._restarts = secrets.token_hex(8), None, self._restarts + 1
        else:
            self._give_up(EXIT_REQUEUE, "no machine is left, and --max-restarts allows no restart")

    def _stop(self, number: signal.Signals) -> None:
        self._signal, self._last_status = self._signal or number, None
        for supervisor in self._running.values():
            supervisor.ask_to_leave(number)

    def _drain(self) -> None:
        for machine in cluster.draining_machines():
            if (supervisor := self._running.get(machine)) and not supervisor.is_leaving:
                self._say(f"Ray is draining node {supervisor.name}")
                supervisor.ask_to_leave(signal.SIGTERM)

    def _enforce_deadlines(self) -> None:
        """While any supervisor runs, they do this."""
        launch, now = self._launch, time.monotonic()
        if self._running or self._status is not None:
            return
        if self._signal:
            self._give_up(128 + self._signal, f"stopped by {self._signal.name}")
        elif launch.timeout_s is not None and now > self._began + launch.timeout_s:
            self._give_up(EXIT_TIMEOUT, f"the job ran past its timeout of {launch.timeout_s:g} s")
        elif now > self._idle_since + (wait_s := launch.settings.join_timeout_s):
            self._give_up(EXIT_REQUEUE, f"Ray has given no machine in {wait_s:g} s (--join-timeout): see `ray status`")

    def _give_up(self, status: int, reason: str) -> None:
        self._status = status
        self._console.print(f"reknit: {reason}")

    def _say(self, message: str) -> None:
        if not self._launch.quiet:
            self._console.print(f"reknit: {message}")
