"""Where the members keep the state. The rest of the worker sees replicated and sharded state through this interface."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from reknit.core.messages import Directive, Holding
from reknit.training.checkpoints.writer import SaveRequest, Writer
from reknit.training.comm.group import Group
from reknit.training.tensors import map_distinct

RunRound = Callable[[str, Callable[[Group], Any]], Any]
"""Runs some work as a round of its own, with a label."""


class Placement:
    """Every member has all of the state. `sharding.placement` has the subclass in which none does."""

    is_sharded = False
    computes_in_step = False
    """The members go through their micro-batches together, since each needs the others for its weights."""

    def __init__(self, writer: Writer | None) -> None:
        self._writer = writer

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

    def save(self, group: Group, request: SaveRequest) -> str | None:
        """Every member that writes checkpoints calls this. Returns why one has failed, if one has."""
        return self._writer.save(request) if self._writer else None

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
