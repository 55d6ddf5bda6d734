"""A small LightningModule that uses much of what Lightning offers."""

import lightning as L
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def dataset(count, seed):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] + inputs[:, 1] > 0).long())


class Classifier(L.LightningModule):
    def __init__(self, dropout=0.0, samples=48, shuffle=False, num_workers=0):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 2))
        self.accuracy, self.auc = torchmetrics.Accuracy("multiclass", num_classes=2), torchmetrics.AUROC("binary")
        self.val_accuracy = self.accuracy.clone()
        self.outputs, self.epoch_means = [], []

    def forward(self, x):
        return self.layers(x)

    def train_dataloader(self):
        settings = {"shuffle": self.hparams.shuffle, "num_workers": self.hparams.num_workers}
        return DataLoader(dataset(self.hparams.samples, 0), 2, **settings)

    def val_dataloader(self):
        return DataLoader(dataset(10, 1), batch_size=4)

    test_dataloader = predict_dataloader = val_dataloader

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.auc.update(logits.softmax(1)[:, 1].detach(), batch[1])
        self.outputs.append(loss.detach())
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("largest", logits.max(), on_step=False, on_epoch=True, reduce_fx="max")
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log("auc", self.auc, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.epoch_means.append(torch.stack(self.outputs).mean().item())
        self.outputs.clear()

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.val_accuracy.update(logits, batch[1])
        self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "val_accuracy": self.val_accuracy})

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.3, momentum=0.5)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1 - 1 / self.trainer.estimated_stepping_batches)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.5)
        return [optimizer], [{"scheduler": decay, "interval": "step"}, {"scheduler": plateau, "monitor": "val_loss"}]


def trainer_in(folder, callbacks=(), **settings):
    own = [ModelCheckpoint(monitor="val_loss", save_last=True), EarlyStopping("val_loss", patience=3)]
    defaults = {
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.5,
        "log_every_n_steps": 1,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "logger": CSVLogger(folder, name="csv"),
        "use_distributed_sampler": False,
    }
    return L.Trainer(
        default_root_dir=folder, callbacks=[*own, LearningRateMonitor(), *callbacks], **defaults | settings
    )
