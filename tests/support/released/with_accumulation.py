"""Jobs that note the rows of each step. A folder is named after the framework and the data, as "trainer-stream"."""

from pathlib import Path

import datasets
import lightning as L
import torch
import transformers
from common import OPTIONS, main

import reknit.lightning
import reknit.transformers

STEPS = 12


def rows_of(kind):
    rows = [{"row": at} for at in range(32)]
    return datasets.Dataset.from_list(rows).to_iterable_dataset(8) if kind == "stream" else rows


class Model(L.LightningModule):
    def __init__(self, after_step):
        super().__init__()
        torch.manual_seed(0)
        self.line = torch.nn.Linear(1, 1)
        self.after_step = after_step

    def forward(self, row):
        SEEN.append(row.tolist())
        return {"loss": (self.line(row[:, None] / 32) - 1).square().mean()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def on_before_optimizer_step(self, optimizer):
        self.after_step(self.global_step + 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Progress(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        model.after_step(state.global_step)


SEEN = []


def train(after_step):
    framework, kind = Path.cwd().name.split("-")
    model = Model(after_step)
    if framework == "trainer":
        settings = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
        args = transformers.TrainingArguments(
            "out", max_steps=STEPS, gradient_accumulation_steps=2, per_device_train_batch_size=2, **settings
        )
        trainer = transformers.Trainer(model, args, train_dataset=rows_of(kind), callbacks=[Progress()])
        reknit.transformers.heal(trainer, reference_world_size=2, **OPTIONS).train()
    else:
        strategy = reknit.lightning.ReknitStrategy(reference_world_size=2, **OPTIONS)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = L.Trainer(strategy=strategy, max_epochs=STEPS // 4, accumulate_grad_batches=2, **quiet)
        trainer.fit(model, torch.utils.data.DataLoader(rows_of(kind), 2, shuffle=kind != "stream"))
    return {"rows": SEEN, "weights": [model.line.weight.item(), model.line.bias.item()]}


if __name__ == "__main__":
    main(train)
