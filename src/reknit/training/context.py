"""What the parts of one worker share."""

from dataclasses import dataclass

import torch

from reknit.training.client import Link, SoloLink
from reknit.training.rounds import Rounds
from reknit.training.state.manager import Keeper


@dataclass(frozen=True)
class Context:
    seed: int
    exact: bool
    device: torch.device
    link: Link | SoloLink
    keeper: Keeper
    rounds: Rounds
