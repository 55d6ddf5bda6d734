"""What a Lightning script may use that cannot heal."""

from typing import Any

import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging
from lightning.pytorch.callbacks.batch_size_finder import BatchSizeFinder
from lightning.pytorch.callbacks.lr_finder import LearningRateFinder

from reknit.frameworks.wording import Framework
from reknit.lightning import internals

FRAMEWORK = Framework(
    entry="ReknitStrategy",
    terms={
        "checkpoint": "one of Lightning's checkpoints, with fit(ckpt_path=...)",
        "is_lead": "trainer.is_global_zero",
        "steps": "trainer.fit",
    },
    without="use one of Lightning's own strategies, such as strategy='ddp'",
)


def check(trainer: Any) -> None:
    module = trainer.lightning_module

    def has_callback(*kinds: type) -> bool:
        return any(isinstance(each, kinds) for each in trainer.callbacks)

    FRAMEWORK.refuse(
        {
            "a torch.distributed process group": torch.distributed.is_available()
            and torch.distributed.is_initialized(),
            "manual optimization": not module.automatic_optimization,
            "an overridden backward": internals.overrides(module, "backward"),
            "training_step(dataloader_iter)": "dataloader_iter" in internals.parameters_of(module.training_step),
            "reload_dataloaders_every_n_epochs": trainer.reload_dataloaders_every_n_epochs,
            "GradientAccumulationScheduler": has_callback(GradientAccumulationScheduler),
            "StochasticWeightAveraging": has_callback(StochasticWeightAveraging),
            "the Tuner": has_callback(BatchSizeFinder, LearningRateFinder),
            "a val_check_interval that is a time": internals.validates_by_the_clock(trainer),
            "sync_batchnorm": internals.syncs_batch_norm(trainer),
        }
    )


def check_optimizers(trainer: Any) -> None:
    FRAMEWORK.refuse(
        {
            "LBFGS": any(isinstance(each, torch.optim.LBFGS) for each in trainer.optimizers),
            "a configure_optimizers that returns None": not any(each.param_groups for each in trainer.optimizers),
        }
    )
