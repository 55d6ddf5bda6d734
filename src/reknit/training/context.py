"""What the parts of one worker share."""

from dataclasses import dataclass

import torch

from reknit.training.keeper import Keeper
from reknit.training.link import Link
from reknit.training.rounds import Rounds
from reknit.training.solo import SoloLink


@dataclass(frozen=True)
class Context:
    seed: int
    exact: bool
    device: torch.device
    link: Link | SoloLink
    keeper: Keeper
    rounds: Rounds
