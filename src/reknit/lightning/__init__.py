"""Healing for Lightning: `L.Trainer(strategy=reknit.lightning.ReknitStrategy())`."""

from reknit.lightning.strategy import ReknitStrategy

__all__ = ["ReknitStrategy"]
