"""What the parts of one worker share."""

from dataclasses import dataclass

import torch

from reknit.training.checkpoints.writer import Checkpointer
from reknit.training.process.client import LocalClient, SupervisorClient
from reknit.training.rounds.rounds import Rounds
from reknit.training.state.training_state import StateManager
from reknit.training.warn import WarnOnce


@dataclass(frozen=True)
class Context:
    seed: int
    exact: bool
    verify_every: int | None
    device: torch.device
    client: SupervisorClient | LocalClient
    state: StateManager
    checkpointer: Checkpointer
    rounds: Rounds
    warn: WarnOnce
