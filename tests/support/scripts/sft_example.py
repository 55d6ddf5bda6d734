"""Runs `examples/sft_lora.py` as it is, with faults, and with the batch of one worker on any number of them."""

import stand_in_extras  # noqa: F401 isort: skip

import runpy
import sys

import datasets
import torch
import transformers
from faults import OPTIONS, Faults

import reknit.transformers
from reknit.frameworks import connection

heal = reknit.transformers.heal
# Each worker would spend seconds hashing the tokenizer, to name cache files that a dataset in memory does not have.
datasets.fingerprint.Hasher.hash = staticmethod(lambda value: "unused")


class Hurt(transformers.TrainerCallback):
    def __init__(self, faults):
        self.faults = faults

    def on_step_begin(self, args, state, control, **kwargs):
        self.faults.step = state.global_step + 1
        self.faults.at("before step")

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step in OPTIONS.get("rejoin_after", ()):
            self.faults.await_replacement()


def heal_with_faults(trainer, **options):
    heal(trainer, reference_world_size=1, **options)
    faults = Faults(reknit.Job(connection._shared[0].worker))
    trainer.add_callback(Hurt(faults))
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda *_: faults.at("forward"))
    return trainer


reknit.transformers.heal, sys.argv = heal_with_faults, OPTIONS["command"]
trainer = runpy.run_path(sys.argv[0], run_name="__main__")["trainer"]
if trainer.is_world_process_zero():
    kinds = {(type(each).__name__, each.device.type) for each in trainer.model.parameters()}
    torch.save({"kinds": kinds, "history": trainer.state.log_history}, "result.pt")
