"""A loop's whole state as one nested dict: the tracked objects, what is carried, the progress, and the settings.

`rounds.transfer` sends that dict to joiners, and `rounds.saving` puts it into checkpoints.
"""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from reknit.core.effects import StateInfo
from reknit.core.timings import Timings
from reknit.errors import ReplicaError
from reknit.recipe import UNTRACKED, unless_allowed
from reknit.training.state.carrier import Carrier
from reknit.training.state.checksums import checksums
from reknit.training.state.compatibility import ScriptSettings
from reknit.training.state.module_attributes import ModuleAttributes
from reknit.training.state.progress import Progress
from reknit.training.state.recipe import Recipe, optimizer_settings
from reknit.training.state.serialize import flatten_state, unflatten_state
from reknit.training.state.snapshots import SCALARS
from reknit.training.state.structure import Structure
from reknit.training.state.tracked import Bookkeeping, TrackedObjects
from reknit.training.tensors import byte_chunks
from reknit.training.warn import WarnOnce
from reknit.wording import Message

_SPOOL_BYTES = 32 << 20
_FEW_ENTRIES = 64


class Terms(NamedTuple):
    """What two scripts must have in common for one to take the other's state."""

    fixed: ScriptSettings
    """The settings that must be the same in every resume."""
    of_this_run: ScriptSettings
    """These need only be the same among the members of one run."""
    data_fingerprint: dict[str, Any]
    allows_changes: bool
    allows_untracked: bool


class TrainingState:
    def __init__(
        self,
        tracked: TrackedObjects,
        progress: Progress,
        dataset: Carrier,
        terms: Terms,
        recipe: Recipe,
        *,
        device: torch.device,
        spool: Path | None,
        warn: WarnOnce,
        after_load: Callable[[], None],
    ) -> None:
        """Make it when the loop starts, before any state is restored.

        `spool` is a local folder for temporary copies, or None if the job has no checkpoints. `after_load` is called
        whenever the tracked objects have loaded a state.
        """
        tracked.require_loadable()
        tracked.begin()
        self.tracked = tracked
        self.progress = progress
        self.terms = terms
        self.recipe = recipe
        self.structure = Structure(tracked, warn, is_saved=spool is not None)
        self.dataset = dataset
        self.attributes = ModuleAttributes(tracked, device, warn)
        self.built_with = optimizer_settings(tracked, as_built=True)
        """The settings that the script gave its optimizers and schedulers when the loop first began."""
        self.lead_results: list[bytes] = []
        """The results of shared calls above this step's inner loop. A joiner at that loop runs them again."""
        self.timings = Timings()
        """Joiners are sent these too, but checkpoints do not have them."""
        self._carriers = {"attributes": self.attributes, "dataset": dataset}
        self._device = device
        self._spool = spool
        self._after_load = after_load
        self._mid_step: _Backup | None = None
        self._above: dict[str, dict[Any, Any]] | None = None
        """The numbers and strings in the tracked dicts before the code above this step's inner loop."""

    def capture(self, info: StateInfo) -> dict[str, Any]:
        """The result shares its tensors with the live objects. Its keys are a part of the checkpoint format."""
        self.tracked.require_loadable()
        return self.tracked.capture() | {
            **{key: carrier.capture() for key, carrier in self._carriers.items()},
            "structure": self.structure.capture(),
            "data_fingerprint": self.terms.data_fingerprint,
            "progress": msgspec.json.decode(msgspec.json.encode(self.progress)),
            "round": info.round,
            "mid_step": info.mid_step,
            "lead_results": list(self.lead_results) if info.mid_step else [],
            "above": self._above if info.mid_step else None,
            "fixed": self.terms.fixed,
            "recipe": msgspec.to_builtins(self.recipe),
            "built_with": self.built_with,
            "threads": torch.get_num_threads(),
        }

    def restore(self, content: dict[str, Any], *, same_threads: bool) -> StateInfo:
        self.keep_for_inner_loop(content)
        if "recipe" in content:
            self.recipe = msgspec.convert(content["recipe"], Recipe)
            self.built_with = content["built_with"]
        self.lead_results = content.get("lead_results", [])
        self._restore_objects(content)
        assign(self.progress, msgspec.convert(content["progress"], Progress, str_keys=True))
        if same_threads and content["threads"] != torch.get_num_threads():
            torch.set_num_threads(content["threads"])
        return StateInfo(content["round"], self.progress.step, content["mid_step"])

    def carried_settings(self) -> dict[str, Any]:
        """The carried numbers and strings that members must agree on, by name."""
        return {name: each for carrier in self._carriers.values() for name, each in carrier.settings().items()}

    def carried_values(self) -> dict[str, Any]:
        """All that is carried, by name. Members may differ in some of it, such as a callback's timer."""
        of_adapters = (carrier for each in self.tracked.of_type(Bookkeeping).values() for carrier in each.carriers)
        carriers = [*self._carriers.values(), *of_adapters]
        return {name: each for carrier in carriers for name, each in carrier.audited().items()}

    def find_stranded(self) -> str | None:
        """Describes a change of the script's objects that a joiner or a resume would lack."""
        found = (carrier.find_stranded() for carrier in self._carriers.values())
        return (
            self.structure.find_swapped_module() or self.attributes.find_new_hook() or next(filter(None, found), None)
        )

    def keep_for_inner_loop(self, content: dict[str, Any]) -> None:
        self._mid_step = _Backup(content, self._spool) if content["mid_step"] else None
        self._above = content.get("above") if content["mid_step"] else None

    @contextmanager
    def changing_settings(self) -> Iterator[None]:
        """What is set in the tracked dicts meanwhile is not undone for code that runs again above the inner loop."""
        before = self._scalars()
        yield
        after = self._scalars()
        for name, above in (self._above or {}).items():
            for key in [key for key in above if repr(before[name].get(key)) != repr(after[name].get(key))]:
                del above[key]

    def enter_step(self) -> None:
        if self._mid_step is None:
            self.lead_results = []
            self.structure.enter_step()
            self._above = self._scalars()
        else:
            self.structure.undo_step()
            for name, scalars in (self._above or {}).items():
                self.tracked.objects[name].update(scalars)

    def enter_inner_loop(self) -> None:
        """State that was taken at an inner loop already has the changes of the code above that loop.

        A worker that was given such state has now run that code again, so it goes back to what it was given. Only the
        dicts' scalars were put back for that code. If it has changed more a second time, its variables may be wrong.
        """
        if self._mid_step is not None:
            twice = self._readable_checksums()
            self._restore_objects(self._mid_step.take(self))
            self._mid_step = None
            once = self._readable_checksums()
            names = [name for name in twice if twice[name] != once.get(name)]
            if names and self._above is not None and not self.terms.allows_untracked:
                raise ReplicaError(unless_allowed(UNTRACKED, _changed_twice(names[0], self.progress.step)))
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
        return unflatten_state(structure, self.tracked.allocate(content, blanks, self._device, free_old=free_old))

    def _scalars(self) -> dict[str, dict[Any, Any]]:
        return {name: _scalars_in(each) for name, each in self.tracked.of_type(dict).items()}

    def _readable_checksums(self) -> dict[str, int]:
        """Of the state from which the script would fill a variable."""
        return checksums(self.tracked.of_type(dict) | self.attributes.settings())

    def _restore_objects(self, content: dict[str, Any]) -> None:
        self.structure.restore(content.get("structure", {}))
        with ExitStack() as carried:
            for key, carrier in reversed(self._carriers.items()):
                if key in content:  # Checkpoint format 1 has none.
                    carried.enter_context(carrier.restoring(content[key]))
            self.tracked.restore(content, self._device)
            self._after_load()


def _scalars_in(entries: dict[Any, Any]) -> dict[Any, Any]:
    some = itertools.islice(entries.items(), _FEW_ENTRIES)
    return {key: each for key, each in some if type(each) in SCALARS and type(key) in SCALARS}


def _changed_twice(name: str, step: int) -> Message:
    return Message(
        "changed-twice",
        "the job was saved inside step {next}, which had failed. The resume has run the code above {inner_loop} again, "
        "and that has changed {name} a second time. reknit can undo that, but not in a variable that was computed "
        "from it",
        "Go back to an earlier checkpoint, with `reknit checkpoint rollback DIR {earlier}`",
        name=name,
        next=step + 1,
        earlier=step - 1,
    )


def assign(target: msgspec.Struct, source: msgspec.Struct) -> None:
    """Change `target` in place, since several parts hold it."""
    for name in target.__struct_fields__:
        setattr(target, name, getattr(source, name))


class _Backup:
    """A copy of the state, to be put back once. The GPU has no room for one, so its part waits in a file."""

    def __init__(self, content: dict[str, Any], folder: Path | None) -> None:
        self._structure, tensors = flatten_state(content)
        self._tensors = [torch.empty_like(each, device="meta") if each.is_cuda else each.clone() for each in tensors]
        where = str(folder) if folder else None
        self._file = tempfile.SpooledTemporaryFile(_SPOOL_BYTES, dir=where)  # noqa: SIM115 (`take` closes it)
        for piece in _gpu_pieces(tensors):
            self._file.write(piece.cpu().numpy().data)

    def take(self, state: TrainingState) -> dict[str, Any]:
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
