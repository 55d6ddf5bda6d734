"""A Lightning project's model and data. Nothing in this folder imports reknit."""

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset


class Classifier(L.LightningModule):
    def __init__(self, lr: float = 0.01):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))

    def training_step(self, batch):
        return self._loss("loss", batch)

    def validation_step(self, batch):
        self._loss("val_loss", batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)

    def _loss(self, name, batch):
        loss = torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log(name, loss, sync_dist=True)
        return loss


class Points(L.LightningDataModule):
    def __init__(self, batch_size: int = 8):
        super().__init__()
        self.batch_size = batch_size
        inputs = torch.randn(48, 4, generator=torch.Generator().manual_seed(1))
        self.points = TensorDataset(inputs, (inputs.sum(1) > 0).long())

    def train_dataloader(self):
        return DataLoader(self.points, self.batch_size // self.trainer.world_size, shuffle=True)

    val_dataloader = train_dataloader
