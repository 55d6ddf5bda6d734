"""What a Lightning script may use that cannot heal."""

from typing import Any

import torch

from reknit.frameworks.wording import Framework
from reknit.lightning import internals, packages

FRAMEWORK = Framework(
    entry="ReknitStrategy",
    terms={
        "checkpoint": "ckpt_path",
        "is_lead": "trainer.is_global_zero",
        "steps": "trainer.fit",
    },
    without="use one of Lightning's own strategies, such as strategy='ddp'",
)


def check(trainer: Any) -> None:
    module = trainer.lightning_module

    def has_callback(name: str) -> bool:
        return any(isinstance(each, packages.each(f"callbacks.{name}")) for each in trainer.callbacks)

    FRAMEWORK.refuse(
        {
            "a torch.distributed process group": torch.distributed.is_available()
            and torch.distributed.is_initialized(),
            "manual optimization": not module.automatic_optimization,
            "an overridden backward": internals.overrides(module, "backward"),
            "training_step(dataloader_iter)": "dataloader_iter" in internals.parameters_of(module.training_step),
            "reload_dataloaders_every_n_epochs": trainer.reload_dataloaders_every_n_epochs,
            "GradientAccumulationScheduler": has_callback("GradientAccumulationScheduler"),
            "StochasticWeightAveraging": has_callback("StochasticWeightAveraging"),
            "the Tuner": has_callback("BatchSizeFinder") or has_callback("LearningRateFinder"),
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
