"""What the parts of one worker share."""

from dataclasses import dataclass

import torch

from reknit.training.client import LocalClient, SupervisorClient
from reknit.training.rounds import Rounds
from reknit.training.state.manager import StateManager


@dataclass(frozen=True)
class Context:
    seed: int
    exact: bool
    device: torch.device
    client: SupervisorClient | LocalClient
    manager: StateManager
    rounds: Rounds
