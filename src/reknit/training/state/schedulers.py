"""Tells which optimizer a learning-rate scheduler belongs to."""

from typing import Any

from torch.optim import Optimizer


def is_scheduler_of(scheduler: Any, optimizer: Optimizer) -> bool:
    """The scheduler may know the optimizer through wrappers, such as Accelerate's."""
    inner = vars(scheduler).get("optimizer")
    return inner is optimizer or (hasattr(inner, "__dict__") and is_scheduler_of(inner, optimizer))
