"""What the parts of one worker share."""

from dataclasses import dataclass

import torch

from reknit.core.events import Event, Kind
from reknit.training.client import LocalClient, SupervisorClient
from reknit.training.rounds import Rounds
from reknit.training.state.checkpointer import Checkpointer
from reknit.training.state.manager import StateManager


@dataclass(frozen=True)
class Context:
    seed: int
    exact: bool
    device: torch.device
    client: SupervisorClient | LocalClient
    state: StateManager
    checkpointer: Checkpointer
    rounds: Rounds

    def warn(self, message: str) -> None:
        """Every member may call this. Only the lead's warning is shown."""
        if self.rounds.member.is_lead:
            self.client.log_event(Event(kind=Kind.WARNING, message=message, step=self.state.progress.step))
