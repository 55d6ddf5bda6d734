import lightning
import torch
from common import Regressor, print_result, samples


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Regressor()

    def training_step(self, batch):
        return self.model(**batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.1)


module = Module()
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False, enable_checkpointing=False
)
trainer.fit(module, torch.utils.data.DataLoader(samples(), batch_size=8))
print_result(module)
