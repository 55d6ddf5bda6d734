"""Two fits in a row. For faults, a step is Lightning's `global_step` from 1, which goes on through both."""

import os
from pathlib import Path

import lightning as L
import torch
from faults import OPTIONS, Faults
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from lit import Classifier, trainer_in

import reknit.lightning
from reknit.frameworks import connection

strategy = reknit.lightning.ReknitStrategy(exact=True, **OPTIONS.get("init", {}))
faults = Faults(reknit.Job(connection._shared[0].worker))


class Hurt(Classifier):
    def prepare_data(self):
        with Path("prepared").open("a") as file:
            print(self.trainer.state.fn.value, file=file)

    def training_step(self, batch, batch_idx):
        faults.at("forward")
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        faults.at("evaluation")
        return super().validation_step(batch, batch_idx)


class HurtIO(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        faults.at("export")
        super().save_checkpoint(*args, **kwargs)


class Watcher(L.Callback):
    """It has state, but offers none."""

    def on_fit_start(self, trainer, module):
        self.seen, self.epochs = [], 0

    def on_train_epoch_start(self, trainer, module):
        self.epochs += 1

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        faults.step = trainer.global_step + 1
        if batch_idx % trainer.accumulate_grad_batches == 0:
            faults.at("before step")

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.seen.append((trainer.current_epoch, batch_idx, batch[0].sum().item(), outputs["loss"].item()))
        if trainer.global_step == faults.step:
            faults.at("unlogged")
            if batch_idx + 1 < trainer.num_training_batches:
                faults.await_replacement()

    def on_lead_change(self, trainer, module):
        Path(f"promoted-{os.getpid()}").touch()


model, watcher = Hurt(dropout=0.1, samples=58, shuffle=True, **OPTIONS.get("module", {})), Watcher()
loggers = [CSVLogger(".", name="csv"), TensorBoardLogger(".", name="board")]
settings = {
    "logger": loggers,
    "plugins": [HurtIO()],
    "enable_progress_bar": True,
    "use_distributed_sampler": True,
} | OPTIONS.get("trainer", {})
trainer = trainer_in(".", [watcher], strategy=strategy, **settings)
trainer.fit(model)
first = watcher.seen, watcher.epochs
trainer.fit_loop.max_epochs += 1
trainer.fit(model)
faults.step = None
faults.at("after fit")
result = {
    "weights": dict(model.state_dict()),
    "watched": [first, (watcher.seen, watcher.epochs)],
    "means": model.epoch_means,
    "best": os.path.relpath(trainer.checkpoint_callback.best_model_path),
    "test": trainer.test(model, ckpt_path="best", verbose=False),
    "device": str(strategy.root_device),
}
if trainer.is_global_zero:
    torch.save(result, "result.pt")
