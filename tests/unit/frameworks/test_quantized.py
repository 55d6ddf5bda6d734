"""The Trainer and Lightning resume a quantized model, which they evaluate before reknit tracks it."""

import bitsandbytes as bnb
import lightning as L
import peft
import pytest
import torch
import transformers
from support.scripts import hf_trainers, low_bit
from torch import nn
from torch.utils.data import DataLoader

from reknit.frameworks import connection
from reknit.lightning import ReknitStrategy
from reknit.training.api import CallbackAttributes
from reknit.training.state.checksums import checksum
from reknit.transformers import heal

DATA = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _a_cpu_that_repacks(monkeypatch):
    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: True)


def with_the_trainer(folder, steps, bits, **options):
    connection._shared.clear()
    settings = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_use_double_quant=True)
    model = transformers.AutoModelForCausalLM.from_pretrained("base", quantization_config=settings, device_map="cpu")
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    arguments = {"max_steps": steps, "optim": "paged_adamw_8bit", "lr_scheduler_type": "constant"}
    arguments |= {"save_strategy": "no", "load_best_model_at_end": False}
    trainer = hf_trainers.build("trainer", folder, given={"model": model}, **arguments)
    heal(trainer, exact=True, checkpoint_dir=f"{folder}/checkpoints", allow={"changes"}, **options).evaluate()
    assert trainer.train().global_step == steps
    return checksum(model.state_dict())


@pytest.mark.parametrize(("bits", "save_frozen"), [(4, False), (4, True), (8, False)])
def test_the_trainer_resumes(capsys, bits, save_frozen):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)).save_pretrained("base")
    with_the_trainer("resumed", 2, bits, save_frozen=save_frozen)
    assert with_the_trainer("resumed", 4, bits, save_frozen=save_frozen) == with_the_trainer("undisturbed", 4, bits)
    assert "reknit: warning" not in (printed := capsys.readouterr().err) and "checkpoint of step 2" in printed


class Adapted(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = low_bit.build("double")

    def training_step(self, batch, batch_idx):
        return self.layers(batch).square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        return low_bit.optimizer_for(self, "AdamW8bit")


def with_lightning(folder, epochs):
    connection._shared.clear()
    torch.manual_seed(0)
    module, strategy = Adapted(), ReknitStrategy(exact=True, checkpoint_dir=folder, allow={"changes"})
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(strategy=strategy, max_epochs=epochs, **quiet)
    trainer.fit(module, DataLoader(DATA, 8), DataLoader(DATA, 8))
    return checksum(module.state_dict())


def test_lightning_resumes(capsys):
    with_lightning("resumed", 1)
    assert with_lightning("resumed", 2) == with_lightning("undisturbed", 2)
    assert "reknit: warning" not in (printed := capsys.readouterr().err) and "checkpoint of step 2" in printed


def test_a_callback_may_hold_a_quantized_model():
    source, joiner = transformers.TrainerCallback(), transformers.TrainerCallback()
    source.teacher, joiner.teacher = low_bit.build("nf4"), low_bit.build("nf4", base_seed=1)
    sender, receiver = (CallbackAttributes([each], nn.Identity(), DATA.device, print) for each in (source, joiner))
    with receiver.restoring(sender.capture()):
        pass
    assert joiner.teacher(DATA).equal(source.teacher(DATA))
