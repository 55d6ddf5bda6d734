"""One script for Trainer and one for Lightning. Under torchrun they are stock DDP, and under reknit they heal."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

import reknit
from bench.linux import die_with_parent
from bench.settings import Settings
from bench.trace import TraceWriter
from bench.workers.work import WORK, make_optimizer, windows

SETTINGS = Settings.inherited()
HEALS = reknit.coordinates() is not None
_, _, MICRO_BATCH_SIZE, ACCUMULATION = WORK["B"]
_STEPS = 10**6
_OPTIONS = {"checkpoint_every": timedelta(days=1)}
_trace = TraceWriter(SETTINGS.trace_file)


def note(step: int) -> None:
    from reknit.frameworks import connection

    if SETTINGS.gpus:
        torch.cuda.synchronize()
    world_size = connection._shared[0].worker.member.world_size if HEALS else SETTINGS.workers
    _trace.append(step, world_size, MICRO_BATCH_SIZE * ACCUMULATION * SETTINGS.workers, time.monotonic())


def with_trainer() -> None:
    if HEALS:
        import reknit.transformers
    import transformers

    class Note(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            note(state.global_step)

    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 5, "num_attention_heads": 6}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1024, **sizes))
    args = transformers.TrainingArguments(
        output_dir=SETTINGS.folder,
        per_device_train_batch_size=MICRO_BATCH_SIZE,
        gradient_accumulation_steps=ACCUMULATION,
        max_steps=_STEPS,
        learning_rate=1e-6,
        save_strategy="steps" if SETTINGS.checkpoint_every else "no",
        save_steps=SETTINGS.checkpoint_every or 1,
        save_total_limit=2,
        use_cpu=not SETTINGS.gpus,
        ddp_find_unused_parameters=False,
        dataloader_pin_memory=bool(SETTINGS.gpus),
        disable_tqdm=True,
        report_to=[],
    )
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in windows()[0]]
    trainer = transformers.Trainer(model, args, train_dataset=rows, callbacks=[Note()])
    if HEALS:
        reknit.transformers.heal(trainer, **_OPTIONS).train()
    else:
        whole = sorted(
            Path(SETTINGS.folder).glob("checkpoint-*/trainer_state.json"), key=lambda each: each.stat().st_mtime
        )
        trainer.train(str(whole[-1].parent) if whole else None)


def with_lightning() -> None:
    import lightning as L
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.strategies import DDPStrategy

    from reknit.lightning import ReknitStrategy

    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = WORK["B"].model()

        def training_step(self, batch: Any) -> torch.Tensor:
            loss = torch.nn.functional.cross_entropy(self.model(batch[0]).flatten(0, 1), batch[1].flatten())
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
            if not self.trainer.fit_loop._should_accumulate():
                note(self.global_step)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return make_optimizer(self)

    every, saved = SETTINGS.checkpoint_every, Path(SETTINGS.folder, "newest.ckpt")
    saving = ModelCheckpoint(saved.parent, saved.stem, every_n_train_steps=every, enable_version_counter=False)
    trainer = L.Trainer(
        strategy=ReknitStrategy(**_OPTIONS) if HEALS else DDPStrategy(gradient_as_bucket_view=True),
        devices="auto" if HEALS else SETTINGS.workers,
        accumulate_grad_batches=ACCUMULATION,
        max_steps=_STEPS,
        callbacks=[saving] if every else [],
        enable_checkpointing=bool(every),
        enable_progress_bar=False,
        logger=False,
    )
    loader = DataLoader(TensorDataset(*windows()), batch_size=MICRO_BATCH_SIZE, shuffle=True)
    trainer.fit(Module(), loader, ckpt_path=saved if saved.exists() else None)


if __name__ == "__main__":
    die_with_parent()  # torchrun's workers would outlive it.
    if SETTINGS.sched_batch:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.manual_seed(0)
    {"Trainer": with_trainer, "Lightning": with_lightning}[sys.argv[1]]()
