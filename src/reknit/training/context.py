"""What the parts of one worker share."""

from dataclasses import dataclass

import torch

from reknit.training.client import LocalClient, SupervisorClient
from reknit.training.rounds import Rounds
from reknit.training.state.checkpointer import Checkpointer
from reknit.training.state.manager import StateManager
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
