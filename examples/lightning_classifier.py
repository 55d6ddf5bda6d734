"""Trains a small convolutional network with Lightning, to tell which quarter of a noisy image is the brightest.

pip install '.[lightning]'
reknit run --nproc-per-node 2 --run-dir runs/lightning examples/lightning_classifier.py
"""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import Accuracy

import reknit.lightning

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.AvgPool2d(4),
            nn.Flatten(),
            nn.Linear(128, 4),
        )
        self.train_accuracy = Accuracy("multiclass", num_classes=4)
        self.val_accuracy = Accuracy("multiclass", num_classes=4)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        logits = self.layers(images)
        self.train_accuracy(logits, labels)
        self.log("train_accuracy", self.train_accuracy, on_step=False, on_epoch=True, prog_bar=True)
        return F.cross_entropy(logits, labels)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        self.val_accuracy.update(self.layers(images), labels)
        self.log("val_accuracy", self.val_accuracy, prog_bar=True)

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


L.seed_everything(0)
images = torch.randn(4096, 1, 16, 16)
train, validation = random_split(TensorDataset(images, F.avg_pool2d(images, 8).flatten(1).argmax(1)), [0.9, 0.1])

best = ModelCheckpoint(monitor="val_accuracy", mode="max")
trainer = L.Trainer(
    strategy=reknit.lightning.ReknitStrategy(),
    max_epochs=args.epochs,
    callbacks=[best, EarlyStopping("val_accuracy", mode="max")],
)
trainer.fit(Classifier(), DataLoader(train, batch_size=32, shuffle=True), DataLoader(validation, batch_size=128))
if trainer.is_global_zero:
    print(f"best accuracy {best.best_model_score:.3f}, in {best.best_model_path}")
