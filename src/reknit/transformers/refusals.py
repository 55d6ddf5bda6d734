"""What a `Trainer` may use that cannot heal."""

from typing import Any

import torch

from reknit.errors import UsageError
from reknit.frameworks.wording import Framework
from reknit.transformers import internals

FRAMEWORK = Framework(
    entry="reknit.transformers.heal",
    terms={
        "checkpoint": "resume_from_checkpoint",
        "is_lead": "state.is_world_process_zero",
        "steps": "trainer.train",
    },
    without="remove the call of heal and the import of reknit.transformers",
)


def check_arguments(args: Any) -> None:
    """Those that the framework itself would stumble over, once it finds no process group."""
    FRAMEWORK.refuse(
        {
            "DeepSpeed": args.deepspeed,
            "FSDP": args.fsdp,
            "tensor or context parallelism (parallelism_config)": getattr(args, "parallelism_config", None),
        }
    )


def check(trainer: Any) -> None:
    args = trainer.args
    optimizer = str(trainer.args.optim).lower()
    check_arguments(args)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        raise UsageError(
            "the script has started a torch.distributed process group, which cannot heal. If TrainingArguments, "
            "Accelerator() or PartialState() did that, import reknit.transformers before it. Otherwise remove the "
            "call of init_process_group"
        )
    losses = [part for each in internals.modules_of(trainer) for part in each.modules()]
    FRAMEWORK.refuse(
        {
            "tensor parallelism": (getattr(trainer.model, "tp_size", None) or 1) > 1,
            "a model that device_map spreads over several GPUs": len(
                {each.device for each in trainer.model.parameters()}
            )
            > 1,
            "auto_find_batch_size": args.auto_find_batch_size,
            "model_init, or a hyperparameter search": trainer.model_init,
            "a LOMO optimizer": "lomo" in optimizer,
            "a layerwise optimizer": "layerwise" in optimizer,
            "enable_jit_checkpoint": getattr(args, "enable_jit_checkpoint", False),
            f"{type(trainer).__name__}, which generates its own batches as GRPO and RLOO do": hasattr(
                args, "num_generations"
            ),
            "negatives from other devices (gather_across_devices)": any(
                getattr(each, "gather_across_devices", False) for each in losses
            ),
            f"{type(trainer).__name__}'s own training loop, or one that a library such as Unsloth has rewritten": (
                internals.has_own_loop(trainer)
            ),
        }
    )
