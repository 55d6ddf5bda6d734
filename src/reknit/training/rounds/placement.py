"""Where the members keep the state. The rest of the worker sees replicated and sharded state through this interface."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from reknit.core.messages import Directive, Holding
from reknit.training.checkpoints.initial_weights import Key
from reknit.training.checkpoints.reader import Checkpoint
from reknit.training.comm.group import Group
from reknit.training.state.compatibility import ScriptSettings
from reknit.training.tensors import map_distinct

RunRound = Callable[[str, Callable[[Group], Any]], Any]
"""Runs some work as a round of its own, with a label."""


class Part(NamedTuple):
    """One member's part of a sharded checkpoint."""

    state: dict[str, Any]
    keys: list[Key]
    """The keys of the weights that are in any member's part, or frozen."""
    of_main: dict[str, Any]
    """Entries for the main file. Its `in_files` has the keys of the weights that the checkpoint leaves out."""


class Placement:
    """Every member has all of the state. `sharding.placement` has the subclass in which none does."""

    is_sharded = False
    computes_in_step = False
    """The members go through their micro-batches together, since each needs the others for its weights."""

    def describe(self) -> dict[str, object]:
        """What must be alike on all members."""
        return {}

    # When a group forms, and at a save or a load.

    def holding(self) -> Holding | None:
        """The shards that this member has."""
        return None

    def drop_shards(self) -> None:
        """This member has been sent the rest of the state, so the shards that it was built with are out of date."""

    def reshard(self, group: Group, directive: Directive, *, may_move: bool) -> None:
        """Every member calls this when a group has formed."""

    def shard_checksums(self) -> dict[str, int]:
        return {}

    def capture_part(self, rank: int) -> Part | None:
        """The result shares its tensors with the live objects."""
        return None

    def read_together(self, group: Group, source: int, fixed: ScriptSettings) -> Checkpoint | None:
        """Every member of a sharded job calls this for a resume. The worker `source` gets the checkpoint to load."""
        raise NotImplementedError

    def forget_read(self) -> None:
        """The group has ended, so what was read together will not be used."""

    def take_shards(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Returns the rest of the checkpoint, for the tracked objects to load."""
        # An optimizer would keep the mapped files of a sharded job's checkpoint open for good.
        return map_distinct(torch.clone, checkpoint) if "parts" in checkpoint else checkpoint

    def after_load(self) -> None:
        """The tracked objects have loaded a state."""

    def require_intact(self) -> None:
        """Raise if the script has done to the state what this placement cannot follow."""

    def lend_to_lead(self, group: Group) -> AbstractContextManager[None]:
        """Every member calls this. In the block that it returns, the lead has the whole state."""
        return nullcontext()

    def complete(self, step: int) -> None:
        """The loop has ended after `step`, and its final checkpoint is published."""

    # When the model computes.

    def sharing(self, group: Group) -> AbstractContextManager[None]:
        """Encloses a member's work in a round without gradients."""
        return nullcontext()

    def micro_batch(self) -> AbstractContextManager[None]:
        return nullcontext()

    def in_lockstep(self, run_round: RunRound) -> AbstractContextManager[None]:
        """Encloses forward passes outside any round, which all members make alike."""
        return nullcontext()
