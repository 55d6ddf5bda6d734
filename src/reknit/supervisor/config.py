"""What one supervisor is asked to run."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntFlag
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from reknit.core.record import Settings
from reknit.errors import UsageError
from reknit.heal_conf import HealConf
from reknit.masking import Masker
from reknit.recipe import command_of
from reknit.rendezvous.config import StoreSpec
from reknit.supervisor.devices import MAX_WORKERS, DevicePlan
from reknit.supervisor.process.program import Program

if TYPE_CHECKING:
    from reknit.simulate.trace import TimedEvent

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
UNDER_RAY = "REKNIT_UNDER_RAY"
"""`reknit ray` sets this variable for the supervisors that it starts."""


class Std(IntFlag):
    """A worker's streams, as torchrun's `--redirects` and `--tee` number them."""

    NONE = 0
    OUT = 1
    ERR = 2


@dataclass(frozen=True)
class RandomFaults:
    faults: tuple[str, ...]
    every_s: float
    seed: int


@dataclass(frozen=True)
class Replay:
    trace: Sequence["TimedEvent"]
    speed: float


@dataclass(frozen=True, kw_only=True)
class Logs:
    """Where the workers' output goes. A mapping is by local rank."""

    folder: Path | None = None
    redirects: Std | dict[int, Std] = Std.NONE
    tee: Std | dict[int, Std] = Std.NONE
    shown_slots: frozenset[int] | None = None
    duplicates: dict[Std, list[str]] = field(default_factory=dict)
    """Each line that is shown and contains one of these texts is also copied to a file."""
    tag_template: str | None = None


@dataclass(frozen=True, kw_only=True)
class LaunchConfig:
    program: Program
    devices: DevicePlan
    settings: Settings
    store: StoreSpec
    run_dir: Path | None = None
    node_name: str | None = None
    backend: str = "auto"
    preload: tuple[str, ...] | None = None
    """The modules that the fork server imports in addition to torch. None if each worker is a fresh interpreter."""
    timeout_s: float | None = None
    shutdown_timeout_s: float = 30.0
    stop_signals: tuple[signal.Signals, ...] = STOP_SIGNALS
    notice_command: str | None = None
    role: str = "default"
    virtual_local_rank: bool = False
    has_adapter: bool = False
    """The program heals through a framework, as far as its text shows, or by `--heal`."""
    heal: HealConf | None = None
    reference_world_size: int | None = None
    """If `--heal-conf` gives it, or the folder that it names."""
    master_addr: str | None = None
    master_port: int = 0
    """This and `master_addr` are the user's choice for a job of one machine."""
    logs: Logs = field(default_factory=Logs)
    quiet: bool = False
    shares_output: bool = False
    """All nodes print into one file, as under `srun` and `reknit ray`."""
    live_view: bool = False
    """Whether a live panel takes over the terminal, once the job turns out to heal."""
    chaos: RandomFaults | Replay | None = None
    allow: frozenset[str] = frozenset()
    command: list[str] | None = None
    """For the run's recipe, if that is not to be taken from `program`."""
    warnings: tuple[str, ...] = ()
    """About flags that have no effect."""

    def __post_init__(self) -> None:
        settings, size, gpus = self.settings, self.devices.size, len(self.devices.gpus)
        if settings.max_workers is not None and settings.min_workers > settings.max_workers:
            raise UsageError(f"--min-workers {settings.min_workers} is above --max-workers {settings.max_workers}")
        if self.one_machine:
            if settings.min_workers > size:
                raise UsageError(f"--min-workers {settings.min_workers} is above the {size} that would start")
            if settings.max_workers is not None and settings.max_workers < size:
                raise UsageError(f"--max-workers {settings.max_workers} is below the {size} that would start")
            if not 0 <= settings.lead_rank < size:
                raise UsageError(f"--lead-rank {settings.lead_rank} lies outside a world of {size}")
        if self.backend == "nccl" and not gpus:
            raise UsageError("--backend nccl needs a GPU, and none is visible")
        if 0 < gpus < size and self.backend == "auto" and (settings.expects_init or self.devices.chosen):
            raise UsageError(
                f"there are more workers ({size}) than GPUs ({gpus}): share them with --backend gloo or nccl, "
                "or set CUDA_VISIBLE_DEVICES= to train on the CPU"
            )

    @property
    def capacity(self) -> int:
        """The most workers that `reknit scale` may ask of this machine. GPUs are shared only on request."""
        may_share = self.backend != "auto" and self.settings.max_workers is not None
        return MAX_WORKERS if may_share or not self.devices.gpus else max(len(self.devices.gpus), self.devices.size)

    @cached_property
    def recipe_command(self) -> list[str]:
        return self.command or command_of(self.program.target, self.program.arguments)

    @cached_property
    def mask(self) -> Masker:
        """Hides the secrets of the workers' command in a text."""
        return Masker(self.program.command())

    @property
    def one_machine(self) -> bool:
        return self.store.backend == "memory"
