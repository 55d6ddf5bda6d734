"""A Trainer whose loss depends on attributes of a callback, of the Trainer's subclass and of the model."""

import torch.nn.functional as F
from common import EPOCHS, INPUTS, OPTIONS, TARGETS, Teacher, main, network, with_noise
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

import reknit.transformers


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()
        self.temperature = 1.0

    def forward(self, inputs, labels=None):
        return self.layers(with_noise(inputs)) / self.temperature


class TeacherCallback(Teacher, TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        self.update(model.layers)
        model.temperature += 1 / 16


class Progress(TrainerCallback):
    def __init__(self, after_step):
        self.after_step = after_step

    def on_step_end(self, args, state, control, **kwargs):
        self.after_step(state.global_step)


class Distilling(Trainer):
    def __init__(self, teacher, **given):
        super().__init__(**given)
        self.teacher = teacher
        self.strength = 0.25
        self.losses = []

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(inputs["inputs"])
        loss = F.mse_loss(outputs, inputs["labels"])
        self.losses.append(loss.item())
        return loss + self.strength * F.mse_loss(outputs, self.teacher.target(inputs["inputs"]))

    def log(self, logs, *args, **kwargs):
        self.strength += sum(self.losses) / 32
        super().log(logs, *args, **kwargs)


def train(after_step):
    model = Model()
    teacher = TeacherCallback(model.layers)
    args = TrainingArguments(
        "out",
        per_device_train_batch_size=2,
        num_train_epochs=EPOCHS,
        learning_rate=0.02,
        adam_epsilon=1e-4,
        logging_steps=4,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    rows = [{"inputs": x, "labels": y} for x, y in zip(INPUTS, TARGETS, strict=True)]
    trainer = Distilling(teacher, model=model, args=args, train_dataset=rows, callbacks=[teacher, Progress(after_step)])
    reknit.transformers.heal(trainer, reference_world_size=2, **OPTIONS).train()
    return {
        "weights": dict(model.state_dict()),
        "temperature": model.temperature,
        "callback": teacher.result(),
        "subclass": {"strength": trainer.strength, "losses": trainer.losses},
        "logged": {row["step"]: row["loss"] for row in trainer.state.log_history if "loss" in row},
        "position": [trainer.state.global_step, trainer.state.epoch],
    }


if __name__ == "__main__":
    main(train)
