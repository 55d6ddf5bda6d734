"""A Lightning job whose loss depends on attributes of a callback and of the module, and on a logged mean."""

from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from common import EPOCHS, INPUTS, OPTIONS, TARGETS, Teacher, main, network, with_noise
from torch.utils.data import DataLoader, TensorDataset

import reknit.lightning


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = network()
        self.temperature = 1.0
        self.strength = 0.25
        self.losses = []

    def training_step(self, batch, batch_idx):
        inputs, targets = batch
        outputs = self.layers(with_noise(inputs)) / self.temperature
        loss = F.mse_loss(outputs, targets)
        self.losses.append(loss.item())
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss + self.strength * F.mse_loss(outputs, self.trainer.callbacks[0].target(inputs))

    def on_train_epoch_end(self):
        self.strength += self.trainer.callback_metrics["loss"].item() / 4 + sum(self.losses) / 32

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


class TeacherCallback(Teacher, L.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        self.update(module.layers)
        module.temperature += 1 / 16


class Progress(L.Callback):
    def __init__(self, after_step):
        self.after_step = after_step

    def on_train_batch_end(self, trainer, *_):
        self.after_step(trainer.global_step)


def train(after_step):
    is_resumed = Path("checkpoints").exists()
    model = Model()
    teacher = TeacherCallback(model.layers)
    trainer = L.Trainer(
        strategy=reknit.lightning.ReknitStrategy(reference_world_size=2, **OPTIONS),
        callbacks=[teacher, Progress(after_step)],
        max_epochs=EPOCHS,
        use_distributed_sampler=is_resumed,  # A new job has the release's order only without it.
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(TensorDataset(INPUTS, TARGETS), batch_size=2, shuffle=True))
    return {
        "weights": dict(model.state_dict()),
        "attributes": {"temperature": model.temperature, "strength": model.strength, "losses": model.losses},
        "callback": teacher.result(),
        "position": [trainer.global_step, trainer.current_epoch],
    }


if __name__ == "__main__":
    main(train)
