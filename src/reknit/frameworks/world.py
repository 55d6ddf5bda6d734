"""The world that a framework's program is shown: the reference size, and the lead as its one main process."""

import os
from contextlib import ExitStack
from pathlib import Path

import torch

from reknit import reference
from reknit.coordinates import coordinates
from reknit.errors import UsageError
from reknit.system import sources
from reknit.training.api import watching_process_groups

UNDERSTOOD = (
    *("accelerate", "lightning", "peft", "pytorch_lightning", "sentence_transformers"),
    *("torchmetrics", "transformers", "trl"),
)
"""The adapters make the collectives of these packages needless."""


class World:
    """There is one for the process, since a program asks for it before it has a trainer."""

    def __init__(self) -> None:
        self.size = 1
        self.is_lead = True
        self.gpu: int | None = None
        """The index of this worker's GPU."""
        self.is_settled = False
        """Until the job is connected, `size` is the supervisor's guess."""
        self.was_read = False
        """The program has asked its framework for that guess."""
        self.refusals: list[UsageError] = []
        """These wait until it is known what the job allows."""
        self._is_launched = False
        self._until_settled = ExitStack()

    @property
    def rank(self) -> int:
        return int(not self.is_lead)

    @property
    def local_rank(self) -> int:
        """Programs take this for the index of their GPU."""
        return self.rank if self.gpu is None else self.gpu

    def enter(self) -> bool:
        """Call this when an adapter is imported. Returns whether a supervisor has started this process."""
        if not self._is_launched and (given := coordinates()):
            self._is_launched = True
            self.size, is_lead = _guess()
            self.gpu = torch.device(given.device).index if torch.backends.cuda.is_built() else None  # type: ignore[no-untyped-call]
            self.follow(bool(is_lead))
            watching = watching_process_groups(self.refusals.append, UNDERSTOOD, is_late=False, in_libraries=False)
            self._until_settled.enter_context(watching)
        return self._is_launched

    def stop_watching(self) -> None:
        """The worker that is about to be made will watch for itself."""
        self._until_settled.close()

    def settle(self, size: int) -> None:
        if self._is_launched and not self.is_settled and size != self.size and (self.was_read or _reads_variable()):
            raise UsageError(
                f"the job's reference_world_size is {size}, but that was not yet known when the script read the world "
                f"size, and it was told {self.size}. The run folder now has a note of it: launch again with the same "
                f"--run-dir, or with {size} workers"
            )
        self.size = size
        self.is_settled = True

    def follow(self, is_lead: bool) -> None:
        self.is_lead = is_lead
        if self._is_launched:
            numbers = {"RANK": self.rank, "LOCAL_RANK": self.local_rank, "GROUP_RANK": 0, "GROUP_WORLD_SIZE": 1}
            numbers |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), self.size)
            os.environ.update({name: str(each) for name, each in numbers.items()})


def guessed_size() -> int:
    """The reference world size, as far as the supervisor knows it."""
    return _guess()[0]


def _guess() -> tuple[int, ...]:
    return tuple(map(int, os.environ.get(reference.VARIABLE, f"{os.environ['REKNIT_WORLD_SIZE']},1").split(",")))


def _reads_variable() -> bool:
    return any(b"WORLD_SIZE" in Path(path).read_bytes() for path in sources.note_imported() if Path(path).is_file())


WORLD = World()
