"""Programs that note which batches each worker evaluates. Under plain `python` they use no reknit."""

import json
import os
from collections import Counter
from pathlib import Path

import torch
from like_ddp import HEALS, OPTIONS, Hurt

SEEN = []


def note(stage):
    with Path(f"batches-{os.getpid()}").open("a") as file:
        file.write(f"{stage}\n")


def write(values):
    Path(f"values-{os.getpid()}").write_text(json.dumps(values))


def with_lightning():
    import lightning as L
    import lit
    import torchmetrics
    from torch.utils.data import DataLoader

    from reknit.lightning import ReknitStrategy

    class Module(lit.Classifier):
        def __init__(self):
            super().__init__()
            metrics = {"f1": torchmetrics.F1Score, "recall": torchmetrics.Recall, "precision": torchmetrics.Precision}
            self.scores = torchmetrics.MetricCollection({name: each("binary") for name, each in metrics.items()})
            self.rows, self.count, self.late, self.values = [], 0, Counter(), []

        def val_dataloader(self):
            return [DataLoader(lit.dataset(count, count), batch_size=2) for count in (25, 18, 12, 6)]

        def test_dataloader(self):
            return DataLoader(lit.dataset(37, 1), batch_size=2)

        def on_train_batch_start(self, *_):
            hurt.before_step(self.global_step + 1)

        def validation_step(self, batch, batch_idx, dataloader_idx):
            note(f"validation {self.current_epoch} {dataloader_idx}")
            logits = self(batch[0])
            if dataloader_idx == 0:
                hurt.at("validation")
                self.scores.update(logits.argmax(1), batch[1])
                self.log_dict(self.scores, add_dataloader_idx=False)
                self.log("val_loss", torch.nn.functional.cross_entropy(logits, batch[1]), add_dataloader_idx=False)
                self.rows.append({"index": batch_idx, "logits": logits})
            elif dataloader_idx == 1:
                self.count += int(batch[1].sum())
            elif dataloader_idx == 2 and batch_idx > 2:
                self.late[batch_idx] += 1
            elif dataloader_idx == 3:
                SEEN.append(batch_idx)
            self.log("largest", logits.max(), reduce_fx="max")

        def on_validation_epoch_end(self):
            total = sum(each["index"] * float(each["logits"].sum()) for each in self.rows)
            self.values.append([total, self.count, self.late.total(), len(SEEN)])
            self.rows, self.count, self.late = [], 0, Counter()
            SEEN.clear()

        def test_step(self, batch):
            note("test")
            self.log("test_loss", torch.nn.functional.cross_entropy(self(batch[0]), batch[1]))
            return batch[0].sum()

    class Outputs(L.Callback):
        total = 0.0

        def on_test_batch_end(self, trainer, module, outputs, batch, batch_idx):
            assert outputs == batch[0].sum()
            self.total += batch_idx * float(outputs)

    hurt, module, outputs = Hurt(), Module(), Outputs()
    own = {"strategy": ReknitStrategy(reference_world_size=1, rebatch=True)} if HEALS else {}
    trainer = lit.trainer_in("out", [outputs], num_sanity_val_steps=0, accumulate_grad_batches=4, **own)
    trainer.fit(module)
    metrics = {name: float(each) for name, each in trainer.callback_metrics.items() if "_step" not in name}
    metrics |= trainer.test(module, verbose=False)[0]
    write(metrics | {"outputs": outputs.total} | dict(enumerate(each for row in module.values for each in row)))


def with_trainer():
    import reknit.transformers  # isort: skip
    import hf_trainers
    import transformers

    class Noting(transformers.Trainer):
        def prediction_step(self, *args, **kwargs):
            note("after training")
            hurt.at("prediction")
            return super().prediction_step(*args, **kwargs)

    hurt = Hurt()
    quiet = {"eval_strategy": "no", "load_best_model_at_end": False, "max_steps": 2}
    trainer = reknit.transformers.heal(hf_trainers.build("trainer", "out", cls=Noting, **quiet), reference_world_size=3)
    trainer.train()
    first, second = hf_trainers.tokens(71, 1), hf_trainers.tokens(71, 2)
    if OPTIONS.get("habit") == "on the lead" and trainer.is_world_process_zero():
        trainer.evaluate(second)
    elif OPTIONS.get("habit") == "other weights" and not trainer.is_world_process_zero():
        trainer.model.lm_head.weight.data.mul_(-1)
    values = trainer.evaluate(first) | trainer.predict(second).metrics
    if trainer.is_world_process_zero():
        write({name: each for name, each in values.items() if name.endswith(("loss", "checksum", "rows"))})


{"Lightning": with_lightning, "Trainer": with_trainer}[OPTIONS["framework"]]()
