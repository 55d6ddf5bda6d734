"""Trains with each of the trainers in `OPTIONS["kinds"]`, in turn. The n-th one's steps count from 100 n."""

import reknit.transformers  # isort: skip

import torch
import transformers
from faults import OPTIONS, Faults
from hf_trainers import build, history

from reknit.frameworks import connection


class Counter(transformers.TrainerCallback):
    """It has state, but offers none."""

    def on_train_begin(self, args, state, control, **kwargs):
        self.epochs, self.losses = 0, []

    def on_epoch_begin(self, args, state, control, **kwargs):
        self.epochs += 1

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        self.losses += [value for key, value in metrics.items() if key.endswith("_loss")]


class Hurt(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        faults.step = 100 * len(results) + state.global_step + 1
        faults.at("before step")

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step % state.eval_steps and state.global_step + 2 < state.max_steps:
            faults.await_replacement()


def hurting(point, function):
    def hurt(*args, **kwargs):
        faults.at(point(*args) if callable(point) else point)
        return function(*args, **kwargs)

    return hurt


results, faults = {}, None
transformers.TrainerState.save_to_json = hurting("export", transformers.TrainerState.save_to_json)
for kind in OPTIONS["kinds"]:
    counter = Counter()
    callbacks = [counter, Hurt(), transformers.EarlyStoppingCallback(3)]
    arguments = {"report_to": ["tensorboard"], "disable_tqdm": False} | OPTIONS.get("arguments", {})
    trainer = build(kind, kind, dropout=0.1, given={"callbacks": callbacks}, **arguments)
    trainer.compute_loss = hurting(lambda model, *_: "forward" if model.training else "other", trainer.compute_loss)
    trainer.floating_point_ops = hurting("count", trainer.floating_point_ops)
    trainer.prediction_step = hurting("evaluation", trainer.prediction_step)
    reknit.transformers.heal(trainer, exact=True, **OPTIONS.get("init", {}))
    faults = faults or Faults(reknit.Job(connection._shared[0].worker))
    output = trainer.train()
    faults.step = None
    faults.at(f"after {kind}")
    results[kind] = {
        "weights": dict(trainer.model.state_dict()),
        "history": history(trainer),
        "best": trainer.state.best_model_checkpoint,
        "counter": dict(vars(counter)),  # Python 3.13.0 can empty a `__dict__` that outlives its object.
        "loss": output.training_loss,
        "evaluation": trainer.evaluate(metric_key_prefix="final")["final_loss"],
    }

if trainer.is_world_process_zero():
    torch.save(results, "result.pt")
