"""The job's state as a whole: sending it to joiners, saving it, and taking it back."""

from enum import IntEnum
from typing import Any

import msgspec
import torch

from reknit.core.events import Event, Kind
from reknit.errors import CheckpointError, UsageError
from reknit.training import tuning
from reknit.training.client import LocalClient, MismatchNote, SupervisorClient
from reknit.training.comm.group import Group
from reknit.training.data.plan import Progress
from reknit.training.state import checkpoint, transfer
from reknit.training.state.async_save import CheckpointWriter
from reknit.training.state.audit import Auditor
from reknit.training.state.checkpoint import CheckpointFile, CheckpointId
from reknit.training.state.compatibility import first_difference
from reknit.training.state.serialize import flatten_state, unflatten_state
from reknit.training.state.tracked import TrackedObjects

_COPIES_AT_A_JOIN = 8
"""Of the weights: what arrives, with an optimizer's moments, and then a step's gradients and temporaries."""


class Maintenance(IntEnum):
    """What the lead has asked the group to do before its next step."""

    NOTHING = 0
    AUDIT = 1
    CHECKPOINT = 2
    """After an audit."""


class StateManager:
    def __init__(
        self,
        client: SupervisorClient | LocalClient,
        tracked: TrackedObjects,
        writer: CheckpointWriter,
        device: torch.device,
        exact: bool,
    ) -> None:
        self.tracked, self.writer, self.auditor = tracked, writer, Auditor(tracked)
        self.progress = Progress()
        self.due = Maintenance.NOTHING
        self.exact = exact
        self._client, self._device = client, device
        self._fixed: dict[str, str] = {}
        self._settings: dict[str, str] = {}
        self._found: CheckpointFile | None = None
        self._on_disk: object = None
        """Identifies the state that the newest checkpoint holds."""
        self._mid_step: transfer.Backup | None = None

    def record_settings(self, fixed: dict[str, object], settings: dict[str, object]) -> None:
        """Note how the script began. `fixed` must hold in every resume; `settings` only among one run's members."""
        self._fixed = {key: str(value) for key, value in fixed.items()} | self.tracked.describe()
        self._settings = {key: str(value) for key, value in settings.items()}
        self.tracked.require_loadable()
        if not self._client.welcome.is_initial:
            self._warm_up_for_join()

    @property
    def is_catching_up(self) -> bool:
        """The state came from half way through a step, and the script has yet to get to that step's inner loop."""
        return self._mid_step is not None

    def catch_up(self) -> None:
        """At the inner loop, undo whatever the code above it has now done to the state for a second time."""
        if self._mid_step is not None:
            self.tracked.restore(self._mid_step.take(self.tracked, self._device), self._device)
            self._mid_step = None

    def seek(self) -> tuple[int | None, str | None]:
        """The step of the newest valid checkpoint, or why there is none although there should be."""
        try:
            self._found = checkpoint.find_newest(self.writer.folder, self._warn) if self.writer.folder else None
        except CheckpointError as error:
            return None, str(error)
        return self._found.stamp.step if self._found else None, None

    def resume(self) -> int:
        """Load the checkpoint that `seek` found, and return its count of rounds."""
        if self._found is None:
            raise CheckpointError("told to resume, but no checkpoint was found")
        content = checkpoint.read(self._found.path)
        if difference := first_difference(self._fixed, content["fixed"], "in the checkpoint"):
            raise UsageError(
                f"cannot resume from {self._found.path}: {difference}. "
                "Use the same as before, or another folder to start a new job"
            )
        self._adopt(content, same_threads=self.exact)
        self.progress.version_base = self._found.stamp.version
        self._on_disk = self._identify(content["round"], content["mid_step"])
        return int(content["round"])

    def save(self, round_: int, version: int, *, mid_step: bool, background: bool) -> str | None:
        """Write a checkpoint unless the newest holds this very state. Return why it failed, as far as is known."""
        self.writer.wait()
        identity = self._identify(round_, mid_step)
        # The script's own initial state is not worth a file, which would bind the folder to a mistaken first try.
        is_initial = not round_ and not self.progress.broke_out
        if self.writer.folder is not None and not is_initial and (identity != self._on_disk or self.writer.problem):
            self.tracked.require_loadable()
            stamp = CheckpointId(self.progress.step, self.progress.version_base + version)
            self.writer.save(stamp, self._capture(round_, mid_step), background=background)
            self._on_disk = identity
        return self.writer.problem

    def send(self, group: Group, receivers: list[int], round_: int, *, mid_step: bool) -> None:
        content = self._capture(round_, mid_step) | {"settings": self._settings, "due": int(self.due)}
        transfer.send(group, content, receivers)

    def receive(self, group: Group, source: int, receivers: list[int]) -> int:
        """Take what `send` sends, and return its count of rounds."""
        incoming = transfer.Incoming(group, source, receivers)
        own, theirs = self._fixed | self._settings, incoming.content["fixed"] | incoming.content["settings"]
        if difference := first_difference(own, theirs, f"on worker {group.members[source]}"):
            error = UsageError(difference)
            error.add_note(MismatchNote("Every worker must run the same script with the same settings."))
            raise error
        # If the source dies, a job that has yet to train may start from this worker's own state.
        content = incoming.receive(self.tracked, replaces_all=incoming.content["round"] > 0)
        # On a CPU the number of threads changes the bits of an update, and replicas must not drift.
        self._adopt(content, same_threads=self._device.type == "cpu")
        self.due = Maintenance(content["due"])
        if self.writer.folder and (ahead := checkpoint.find_later(self.writer.folder, self.progress.step)):
            self._warn(
                f"the job is at step {self.progress.step}, but this node has {ahead.path}. It came too late to offer "
                "that: to resume from it, start the job again with a minimum of nodes that makes it wait for this one"
            )
        return int(content["round"])

    def _warm_up_for_join(self) -> None:
        """Code and memory are several times slower at their first use, for which the members would have to wait."""
        _, tensors = unflatten_state(flatten_state(self._capture(0, False))[0])
        self.auditor.checksums()
        if self._device.type == "cpu":
            tuning.touch_memory(_COPIES_AT_A_JOIN * sum(tensor.nbytes for tensor in tensors))

    def _capture(self, round_: int, mid_step: bool) -> dict[str, Any]:
        return self.tracked.capture() | {
            "progress": msgspec.json.decode(msgspec.json.encode(self.progress)),
            "round": round_,
            "mid_step": mid_step,
            "fixed": self._fixed,
            "threads": torch.get_num_threads(),
        }

    def _adopt(self, content: dict[str, Any], *, same_threads: bool) -> None:
        self._mid_step = transfer.Backup(content, self.writer.folder) if content["mid_step"] else None
        self.tracked.restore(content, self._device)
        self.progress = msgspec.convert(content["progress"], Progress, str_keys=True)
        if same_threads and content["threads"] != torch.get_num_threads():
            torch.set_num_threads(content["threads"])

    def _identify(self, round_: int, mid_step: bool) -> object:
        return round_, mid_step, self.progress.broke_out

    def _warn(self, message: str) -> None:
        self._client.log_event(Event(kind=Kind.WARNING, message=message))
