"""`reknit.supervise`: a program that launches its own workers."""

import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from reknit.coordinates import coordinates
from reknit.core.events import Outcome
from reknit.core.record import Settings
from reknit.errors import ReknitError, UsageError
from reknit.recipe import own_command
from reknit.rendezvous.config import StoreSpec
from reknit.supervisor import loop
from reknit.supervisor.config import LaunchConfig
from reknit.supervisor.devices import DevicePlan, plan_devices
from reknit.supervisor.process.program import Program


@dataclass(frozen=True)
class JobReport:
    job: str
    """The job's unique id."""
    elapsed: timedelta
    exits: dict[int, int]
    """For each rank that started, the exit status of the last worker to have it: 128 + n for signal n."""


class JobFailed(ReknitError):
    """A job of `supervise` did not finish. The message is its first cause, and every worker has been reaped."""

    def __init__(self, message: str, status: int, report: JobReport) -> None:
        super().__init__(message, status, report)
        self.status = status
        """What `reknit run` would exit with."""
        self.report = report

    def __str__(self) -> str:
        return str(self.args[0])


class JobTimedOut(JobFailed):
    """A job of `supervise` ran past its timeout."""


def supervise(
    *,
    devices: Sequence[int | str] | None = None,
    lead_rank: int = 0,
    timeout: float | timedelta | None = None,
    run_dir: str | os.PathLike[str] | None = None,
) -> JobReport:
    """Run one copy of the current program on each device, and wait for them all.

    `devices` are GPUs in rank order, or `["cpu"] * n`; the default is every visible GPU, or else every core. The
    copies start from the top of the program, and tell that they are workers by `reknit.coordinates()`.
    """
    if coordinates() is not None:
        raise UsageError("a worker cannot supervise: call reknit.supervise only if reknit.coordinates() is None")
    timeout_s = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if timeout_s is not None and not timeout_s > 0:
        raise UsageError(f"the timeout must be positive, not {timeout}")
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script in (None, "<stdin>") and sys.argv[0] != "-c":
        raise UsageError("reknit.supervise runs copies of the current program, and an interactive session has none")
    arguments = sys.orig_argv[1:]
    if script and sys.argv[0] in arguments and not Path(sys.argv[0]).exists() and Path(script).exists():
        # The program has changed its working directory, so use the script's absolute path.
        arguments[arguments.index(sys.argv[0])] = script
    launch = LaunchConfig(
        program=Program("executable", sys.executable, ("-u", *arguments)),
        devices=_plan_devices(devices),
        settings=Settings(lead_rank=lead_rank, expects_init=bool(script and Program("script", script).calls_init())),
        store=StoreSpec(),
        run_dir=None if run_dir is None else Path(run_dir),
        timeout_s=timeout_s,
        command=own_command(),
    )
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError, ValueError):
            stream.flush()
    began = time.monotonic()
    finished = loop.run(launch, print_result=False)
    result = finished.result
    report = JobReport(finished.job, timedelta(seconds=time.monotonic() - began), dict(sorted(finished.exits.items())))
    if finished.stopped_by:
        signal.raise_signal(finished.stopped_by)  # The signal was meant for the calling program too.
    if result.outcome is Outcome.FINISHED:
        return report
    error = JobTimedOut if finished.timed_out else JobFailed
    raise error("\n".join(filter(None, (result.reason, result.detail))), result.status, report)


def _plan_devices(devices: Sequence[int | str] | None) -> DevicePlan:
    if devices is None:
        return plan_devices("auto", None)
    if isinstance(devices, str) or not isinstance(devices, Sequence):
        raise UsageError(f'devices must be a list such as [5, 2] or ["cpu"] * 4, not {devices!r}')
    return plan_devices(None, [str(device) for device in devices])
