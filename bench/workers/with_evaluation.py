"""Evaluates again and again, stock under torchrun and healed under reknit. Each evaluation counts as a step."""

import itertools
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

import reknit
from bench.linux import die_with_parent, use_sched_batch
from bench.settings import Settings
from bench.trace import TraceWriter
from bench.workers.work import WORK, windows

SETTINGS = Settings.inherited()
HEALS = reknit.coordinates() is not None
_BATCHES, _BATCH_SIZE = 64, 8
_trace = TraceWriter(SETTINGS.trace_file)


def note(number: int, loss: float) -> None:
    if number == 1:
        Path(SETTINGS.folder, "loss").write_text(str(loss))
    _trace.append(number, SETTINGS.workers, _BATCHES * _BATCH_SIZE, time.monotonic())


def with_trainer() -> None:
    """After training, when the job's loop has ended."""
    if HEALS:
        from reknit.transformers import heal
    import transformers

    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 5, "num_attention_heads": 6}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1024, **sizes))
    args = transformers.TrainingArguments(
        output_dir=SETTINGS.folder,
        per_device_eval_batch_size=_BATCH_SIZE,
        max_steps=1,
        save_strategy="no",
        use_cpu=not SETTINGS.gpus,
        dataloader_pin_memory=bool(SETTINGS.gpus),
        disable_tqdm=True,
        report_to=[],
    )
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in windows()[0][: _BATCHES * _BATCH_SIZE]]
    trainer = transformers.Trainer(
        model, args, train_dataset=rows, preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1)
    )
    (heal(trainer) if HEALS else trainer).train()
    for number in itertools.count(1):
        trainer.predict(rows)
        note(number, trainer.evaluate(rows)["eval_loss"])


def with_lightning() -> None:
    """After each step, which is too small to count."""
    import lightning as L

    from reknit.lightning import ReknitStrategy

    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = WORK["B"].model().requires_grad_(False)
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch: Any) -> torch.Tensor:
            return self.weight.square()

        def validation_step(self, batch: Any) -> None:
            self.log("loss", F.cross_entropy(self.model(batch[0]).flatten(0, 1), batch[1].flatten()), sync_dist=True)

        def on_validation_end(self) -> None:
            note(self.global_step, float(self.trainer.callback_metrics["loss"]))

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD([self.weight])

    trainer = L.Trainer(
        strategy=ReknitStrategy() if HEALS else "ddp",
        devices="auto" if HEALS else SETTINGS.workers,
        val_check_interval=1,
        num_sanity_val_steps=0,
        max_epochs=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    module, data = Module(), TensorDataset(*windows())
    trainer.fit(module, DataLoader(data), DataLoader(Subset(data, range(_BATCHES * _BATCH_SIZE)), _BATCH_SIZE))


if __name__ == "__main__":
    die_with_parent()  # torchrun's workers would outlive it.
    use_sched_batch()
    torch.manual_seed(0)
    {"Trainer": with_trainer, "Lightning": with_lightning}[sys.argv[1]]()
