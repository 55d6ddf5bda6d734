"""TRL's SFT with LoRA, stock under torchrun and healed under reknit. Usage: with_sft SAMPLING_STRATEGY"""

import json
import os
import sys
import time
from datetime import timedelta
from typing import Any

import reknit
from bench import texts
from bench.linux import die_with_parent, use_sched_batch
from bench.settings import Settings
from bench.trace import TraceWriter

BATCH_SIZE = 8


def main(strategy: str) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    if heals := reknit.coordinates() is not None:
        from reknit.transformers import heal
    import datasets
    import peft
    import transformers
    import trl

    settings = Settings.inherited()
    trace = TraceWriter(settings.trace_file)

    class Note(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            trace.append(state.global_step, settings.workers, BATCH_SIZE * settings.workers, time.monotonic())

    args = trl.SFTConfig(
        output_dir=settings.folder,
        per_device_train_batch_size=BATCH_SIZE,
        train_sampling_strategy=strategy,
        max_length=texts.MAX_LENGTH,
        gradient_checkpointing=False,
        bf16=bool(settings.gpus),
        use_cpu=not settings.gpus,
        save_strategy="no",
        ddp_find_unused_parameters=False,
        dataloader_pin_memory=bool(settings.gpus),
        disable_tqdm=True,
        report_to=[],
    )
    rows = datasets.Dataset.from_dict({"input_ids": json.loads(settings.texts_file.read_text())})
    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    trainer = trl.SFTTrainer(texts.MODEL, args, train_dataset=rows, peft_config=lora, callbacks=[Note()])
    (heal(trainer, rebatch=True, checkpoint_every=timedelta(days=1)) if heals else trainer).train()


if __name__ == "__main__":
    die_with_parent()  # torchrun's workers would outlive it.
    use_sched_batch()
    main(sys.argv[1])
