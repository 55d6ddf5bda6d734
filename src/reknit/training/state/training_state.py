"""The job's whole state as one nested dict: the tracked objects, the progress through the data, and the settings.

`transfer` sends that dict to joiners, and `checkpointer` writes it to a file.
"""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import torch
from torch import Tensor

from reknit.core.effects import Maintenance, StateInfo
from reknit.core.timings import Timings
from reknit.training.checks.non_finite import FiniteWeights
from reknit.training.data.changes import DatasetChanges
from reknit.training.state.compatibility import ScriptSettings
from reknit.training.state.module_attributes import ModuleAttributes
from reknit.training.state.progress import Progress
from reknit.training.state.serialize import flatten_state, unflatten_state
from reknit.training.state.structure import Structure
from reknit.training.state.tracked import TrackedObjects
from reknit.training.tensors import byte_chunks
from reknit.training.warn import WarnOnce

if TYPE_CHECKING:
    from reknit.training.sharding.holdings import Holdings

_SPOOL_BYTES = 32 << 20


class StateManager:
    structure: Structure
    attributes: ModuleAttributes
    dataset: DatasetChanges
    finite_weights: FiniteWeights
    data_fingerprint: dict[str, Any]
    """These five exist from `begin` on."""

    def __init__(self, device: torch.device, exact: bool, folder: Path | None, warn: WarnOnce) -> None:
        self.device, self.exact, self.warn = device, exact, warn
        self.folder = folder
        """A local folder for temporary copies of the state, or None if the job has no checkpoints."""
        self.has_checkpoint: Callable[[], bool] = lambda: False
        self.tracked, self.progress = TrackedObjects(), Progress(loads_like_torch=True)
        self.fixed_settings: ScriptSettings = {}
        """These must be the same in every resume."""
        self.run_settings: ScriptSettings = {}
        """These need only be the same among the members of one run."""
        self.built_with: dict[str, str] = {}
        """The settings that the script gave its optimizers and schedulers when the loop first began."""
        self.lead_results: list[bytes] = []
        """Of shared calls above this step's inner loop. A worker that gets that state runs that code again."""
        self.holdings: Holdings | None = None
        """During a loop with sharded state, this worker's shards. They are not part of what `capture` returns."""
        self.timings = Timings()
        """Joiners are sent these too, but checkpoints do not have them."""
        self._mid_step: _Backup | None = None

    def begin(
        self,
        fixed: dict[str, object],
        for_this_run: dict[str, object],
        dataset: DatasetChanges,
        data_fingerprint: dict[str, Any],
    ) -> None:
        """Call this when the loop starts, before any state is restored."""
        self.progress = Progress(loads_like_torch=True, version_base=self.progress.version_base)
        self._mid_step, self.timings = None, Timings()
        self.fixed_settings = {key: str(value) for key, value in fixed.items()} | self.tracked.describe()
        self.run_settings = {key: str(value) for key, value in for_this_run.items()}
        self.tracked.require_loadable()
        self.tracked.begin()
        self.dataset, self.data_fingerprint = dataset, data_fingerprint
        self.structure = Structure(self.tracked, self.warn, is_saved=self.folder is not None)
        self.finite_weights = FiniteWeights(self.tracked, self.warn)
        self.attributes = ModuleAttributes(self.tracked, self.warn)

    def capture(self, info: StateInfo) -> dict[str, Any]:
        """The result shares its tensors with the live objects. Its keys are part of the checkpoint format."""
        self.tracked.require_loadable()
        return self.tracked.capture() | {
            "structure": self.structure.capture(),
            "attributes": self.attributes.capture(),
            "dataset": self.dataset.capture(self._tracked_ids()),
            "data_fingerprint": self.data_fingerprint,
            "progress": msgspec.json.decode(msgspec.json.encode(self.progress)),
            "round": info.round,
            "mid_step": info.mid_step,
            "lead_results": list(self.lead_results) if info.mid_step else [],
            "fixed": self.fixed_settings,
            "built_with": self.built_with,
            "threads": torch.get_num_threads(),
        }

    def restore(self, content: dict[str, Any], *, same_threads: bool) -> StateInfo:
        self.keep_for_inner_loop(content)
        self.built_with, self.lead_results = content.get("built_with", {}), content.get("lead_results", [])
        self._restore_objects(content)
        self.progress = msgspec.convert(content["progress"], Progress, str_keys=True)
        if same_threads and content["threads"] != torch.get_num_threads():
            torch.set_num_threads(content["threads"])
        return StateInfo(content["round"], self.progress.step, content["mid_step"], Maintenance(content.get("due", 0)))

    def keep_for_inner_loop(self, content: dict[str, Any]) -> None:
        self._mid_step = _Backup(content, self.folder) if content["mid_step"] else None

    def enter_step(self) -> None:
        if self._mid_step is None:
            self.lead_results = []
            self.structure.enter_step()
        else:
            self.structure.undo_step()

    def enter_inner_loop(self) -> None:
        """State that was taken at an inner loop already has the changes of the code above that loop.

        A worker that was given such state has now run that code again, so it goes back to what it was given.
        """
        if self._mid_step is not None:
            self._restore_objects(self._mid_step.take(self))
            self._mid_step = None
        self.structure.review()

    def find_own(self, content: dict[str, Any]) -> dict[Tensor, Tensor]:
        """As for `TrackedObjects`, once the modules have the structure of `content`."""
        self.structure.restore(content.get("structure", {}))
        return self.tracked.find_own(content)

    def allocate(
        self, structure: bytes | bytearray, content: dict[str, Any], blanks: list[Tensor], *, free_old: bool
    ) -> tuple[dict[str, Any], list[Tensor]]:
        """Rebuild what `unflatten_state` returned, with memory on the GPU for the tensors that belong there."""
        if not any(blank.is_meta for blank in blanks):
            return content, blanks
        self.structure.restore(content.get("structure", {}))
        return unflatten_state(structure, self.tracked.allocate(content, blanks, self.device, free_old=free_old))

    def _tracked_ids(self) -> set[int]:
        entries = (value for each in self.tracked.of_type(dict).values() for value in each.values())
        return set(map(id, [*self.tracked.objects.values(), *entries]))

    def _restore_objects(self, content: dict[str, Any]) -> None:
        self.structure.restore(content.get("structure", {}))
        self.tracked.restore(content, self.device)
        if self.holdings:
            self.holdings.guard_states()  # An optimizer's own `load_state_dict` may have replaced its guard.
        if "attributes" in content:
            self.attributes.restore(content["attributes"], self.device)
            self.dataset.restore(content["dataset"], self.device)


class _Backup:
    """A copy of the state, to be put back once. The GPU has no room for one, so its part waits in a file."""

    def __init__(self, content: dict[str, Any], folder: Path | None) -> None:
        self._structure, tensors = flatten_state(content)
        self._tensors = [torch.empty_like(each, device="meta") if each.is_cuda else each.clone() for each in tensors]
        where = str(folder) if folder else None
        self._file = tempfile.SpooledTemporaryFile(_SPOOL_BYTES, dir=where)  # noqa: SIM115 (`take` closes it)
        for piece in _gpu_pieces(tensors):
            self._file.write(piece.cpu().numpy().data)

    def take(self, state: StateManager) -> dict[str, Any]:
        content, blanks = unflatten_state(self._structure, self._tensors)
        content, tensors = state.allocate(self._structure, content, blanks, free_old=True)
        with self._file as file:
            file.seek(0)
            for piece in _gpu_pieces(tensors):
                file.readinto((on_host := torch.empty_like(piece, device="cpu")).numpy().data)
                piece.copy_(on_host)
        return content


def _gpu_pieces(tensors: list[Tensor]) -> Iterator[Tensor]:
    for chunk in byte_chunks([tensor for tensor in tensors if tensor.is_cuda], _SPOOL_BYTES):
        yield from chunk
