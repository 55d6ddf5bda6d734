"""A program for Lightning, under either of its names, drawn from a seed."""

import csv
import importlib
import math
import os
import random
from pathlib import Path

from like_ddp import HEALS, Hurt, note, run, stream

if HEALS:
    import reknit.lightning

import torch
from datasets.distributed import split_dataset_by_node
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, Sampler

HIDDEN = {}
"""Only the hooks for checkpoints know of this."""


def inputs_of(batch):
    return (batch["row"][:, None] * torch.arange(1.0, 5)).sin()


class Some(Sampler):
    def __init__(self, count):
        self.count, self.epoch = count, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(self.count + 9), self.count))


def train(rng):
    pl = importlib.import_module(rng.choice(["lightning.pytorch", "pytorch_lightning"]))
    pl.seed_everything(rng.randrange(99), verbose=False)
    accumulation = rng.choice([1, 2, 3])
    source = rng.choice(["sorted", "shuffled", "sampler", "distributed", "stream", "stream"])
    count = 12 * accumulation * 3 + (0 if source == "stream" else rng.choice([0, 0, 6, 12, 7]))
    operators = rng.sample(["shuffle", "map"], rng.randint(0, 2)) + ["repeat"] * (rng.random() < 0.3)
    files, drop_last, processes = rng.choice([1, 6]), rng.random() < 0.3, rng.choice([0, 0, 0, 1])
    kind = rng.choice(["plain"] * 4 + ["by the index"] * 4 + ["hidden"] * 3 + ["gathers"])
    schedule, sets_epoch = rng.choice(["cycle", "epochs", "plateau"]), rng.random() < 0.5
    hurt = Hurt().before_step
    HIDDEN["center"] = torch.zeros(4)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))
            self.scores, self.rates, self.ended = [], [], []

        def train_dataloader(self):
            trainer = self.trainer
            settings = {"batch_size": 12 // trainer.world_size, "drop_last": drop_last, "num_workers": processes}
            if source == "stream":
                rows = split_dataset_by_node(stream(count, files, operators), trainer.global_rank, trainer.world_size)
                return DataLoader(rows, **settings)
            rows = [{"row": at} for at in range(count + 9 * (source == "sampler"))]
            if source == "distributed":
                settings["sampler"] = DistributedSampler(rows, trainer.num_devices, trainer.global_rank, seed=5)
            settings |= {"sampler": {"sampler": Some(count)}, "shuffled": {"shuffle": True}}.get(source, {})
            return DataLoader(rows, **settings)

        def val_dataloader(self):
            return DataLoader([{"row": 200 + at} for at in range(12)], 2)

        def loss_of(self, batch):
            outputs = self.layers(inputs_of(batch))
            return (outputs - outputs.mean(0) / 2 - inputs_of(batch).flip(1)).square().mean(), outputs

        def on_train_epoch_start(self):
            if source == "stream" and sets_epoch:
                self.trainer.train_dataloader.dataset.set_epoch(self.current_epoch)

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx % self.trainer.accumulate_grad_batches == 0:
                hurt(self.global_step + 1)

        def training_step(self, batch, batch_idx):
            note("rows", self.global_step + 1, batch["row"].tolist())
            loss, outputs = self.loss_of(batch)
            if kind == "by the index":
                loss = loss * (1 + math.sin(batch_idx) / self.trainer.accumulate_grad_batches / 2)
            if kind == "hidden":
                loss = loss + (outputs - HIDDEN["center"]).square().mean()
            if kind == "gathers":
                loss = loss + self.all_gather(outputs, sync_grads=True).mean()
            self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=1)
            return loss

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.ended.append(batch_idx)
            HIDDEN["center"] = (
                (HIDDEN["center"] + self.layers[2].bias.detach()) / 2
                if self.trainer.fit_loop._should_accumulate() is False
                else HIDDEN["center"]
            )

        def on_before_optimizer_step(self, optimizer):
            self.rates.append(optimizer.param_groups[0]["lr"])

        def validation_step(self, batch, batch_idx):
            self.scores.append((self.layers(inputs_of(batch)) - inputs_of(batch).flip(1)).square().mean(1))

        def on_validation_epoch_end(self):
            self.log("score", self.all_gather(torch.cat(self.scores)).flatten(0, 1).mean())
            self.scores.clear()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["center"] = HIDDEN["center"]

        def on_load_checkpoint(self, checkpoint):
            HIDDEN["center"] = checkpoint["center"]

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.05 * int(os.environ["WORLD_SIZE"]), momentum=0.5)
            steps = self.trainer.estimated_stepping_batches
            if schedule == "cycle":
                scheduler = {"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.2, steps), "interval": "step"}
            elif schedule == "epochs":
                scheduler = {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.8)}
            else:
                scheduler = {"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, patience=0), "monitor": "score"}
            return {"optimizer": optimizer, "lr_scheduler": scheduler}

    settings = {"max_steps": 11} if source == "stream" else rng.choice([{"max_epochs": 4}, {"max_steps": 11}])
    if source == "stream":
        settings["val_check_interval"] = accumulation * 3
    else:
        settings |= rng.choice(
            [{}, {}, {"val_check_interval": 2}, {"limit_train_batches": 3 * accumulation - 1 or 1, "max_epochs": 6}]
        )
    note("drawn", pl.__name__, source, kind, schedule, accumulation, count, drop_last, operators, settings)
    is_exact = rng.random() < 0.3
    strategy = "ddp" if not HEALS else reknit.lightning.ReknitStrategy(exact=True) if is_exact else "reknit"
    trainer = pl.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        accumulate_grad_batches=accumulation,
        logger=pl.loggers.CSVLogger("out", name="logs"),
        callbacks=[pl.callbacks.ModelCheckpoint(monitor="score", save_top_k=2)],
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    )
    trainer.fit(module := Module())
    if trainer.is_global_zero:
        with Path("out/logs/version_0/metrics.csv").open() as file:
            log = [{key: float(each) for key, each in row.items() if each} for row in csv.DictReader(file)]
        return {"weights": dict(module.state_dict()), "rates": module.rates + module.ended, "log": log}
    return None


run(train)
