"""An ordinary Trainer, which trains until the file that it is given appears, and saves to a relative folder."""

import sys
import time
from pathlib import Path

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments


class Regressor(torch.nn.Linear):
    def forward(self, inputs, labels):
        return {"loss": (super().forward(inputs) - labels).square().mean()}


class UntilTheFileAppears(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        time.sleep(0.1)
        print("trained", state.global_step, flush=True)
        control.should_training_stop = Path(sys.argv[1]).exists()


samples = [{"inputs": row, "labels": row.sum(0, keepdim=True)} for row in torch.eye(8).repeat(8, 1)]
arguments = TrainingArguments("out", use_cpu=True, max_steps=10**6, save_strategy="no", disable_tqdm=True)
trainer = Trainer(Regressor(8, 1), arguments, train_dataset=samples, callbacks=[UntilTheFileAppears()])
trainer.train()
trainer.save_model()
print("bias", trainer.model.bias.item())
