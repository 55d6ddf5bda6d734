"""Healing for Lightning: `L.Trainer(strategy=reknit.lightning.ReknitStrategy())`, or `strategy="reknit"`."""

from reknit.lightning import strategy
from reknit.lightning.strategy import ReknitStrategy

__all__ = ["ReknitStrategy"]

strategy.register()
strategy.prepare_worker()
