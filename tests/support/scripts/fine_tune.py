"""Fine-tunes a Llama that is built from its configuration, in bfloat16, under `OPTIONS["framework"]`.

It needs only transformers, PEFT, Lightning and, for `OPTIONS["qlora"]`, bitsandbytes. It downloads nothing.
"""

import hashlib
import sys
import tempfile

from faults import OPTIONS, Faults

if OPTIONS.get("qlora"):
    import stand_in_extras  # noqa: F401
if OPTIONS["framework"] == "trainer":
    import reknit.transformers  # It must come before the arguments are made.
else:
    import reknit.lightning

import peft
import torch
import transformers

from reknit.frameworks import connection
from reknit.training.rounds.audit import Auditor

STEPS, WORDS = 12, 64
SETTINGS = {"exact": OPTIONS.get("exact", True), "reference_world_size": 3}
waits, models_own = [], []
"""On the stand-in, how often the host has waited for the device before each step, apart from the model's own waits."""


def begin_step(number):
    faults.step = number
    faults.at("before step")
    if fake_cuda:
        waits.append(fake_cuda.state.syncs - sum(models_own))


def end_step(number):
    if number + 2 < STEPS:
        faults.await_replacement()


def with_the_trainer():
    global faults

    class Hurt(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            begin_step(state.global_step + 1)

        def on_step_end(self, args, state, control, **_):
            end_step(state.global_step)

    arguments = transformers.TrainingArguments(
        "out",
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        optim="paged_adamw_8bit" if OPTIONS.get("qlora") else "adamw_torch_fused",
        bf16=True,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = peft.LoraConfig(r=64, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(peft.get_peft_model(llama, lora), arguments, train_dataset=data, callbacks=[Hurt()])
    reknit.transformers.heal(trainer, **SETTINGS)
    faults = Faults(reknit.Job(connection._shared[0].worker))
    trainer.train()


def with_lightning():
    global faults
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.llama, self.losses = llama, []

        def on_before_batch_transfer(self, batch, dataloader_idx):
            assert all(each.is_cpu for each in batch), "Lightning promises this hook a batch that has not been moved"
            return batch

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch[0].to(device, non_blocking=True), batch[1]

        def training_step(self, batch):
            words, lengths = batch
            assert words.is_cuda and lengths.is_cpu, "the hook above keeps the lengths on the host"
            words = words[:, : lengths.max()]
            loss = self.llama(words, labels=words).loss
            self.log_dict({f"loss times {factor}": factor * loss for factor in range(5)}, batch_size=len(words))
            self.losses.append(loss.detach())
            return loss

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx % 2 == 0:
                begin_step(self.global_step + 1)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx % 2:
                end_step(self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    strategy = reknit.lightning.ReknitStrategy(**SETTINGS)
    faults = Faults(reknit.Job(connection._shared[0].worker))
    trainer = lightning.Trainer(
        strategy=strategy,
        max_steps=STEPS,
        accumulate_grad_batches=2,
        precision="bf16-mixed",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = torch.utils.data.TensorDataset(rows, torch.arange(len(rows)) % 4 + 5)
    trainer.fit(Module(), torch.utils.data.DataLoader(data, batch_size=2))


if OPTIONS.get("without audits"):  # They come by the clock.
    Auditor.is_due = lambda *_, **__: False
torch.manual_seed(0)
rows = torch.randint(WORDS, (12 * STEPS, 8))
sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, **sizes))
if OPTIONS.get("qlora"):
    with tempfile.TemporaryDirectory() as parent:
        llama.save_pretrained(folder := f"{parent}/base")
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
        llama = transformers.LlamaForCausalLM.from_pretrained(folder, quantization_config=four_bits)
if fake_cuda := sys.modules.get("fake_cuda"):
    llama.model.register_forward_pre_hook(lambda *_: models_own.append(-fake_cuda.state.syncs))
    llama.model.register_forward_hook(lambda *_: models_own.append(fake_cuda.state.syncs))
{"trainer": with_the_trainer, "lightning": with_lightning}[OPTIONS["framework"]]()
if faults.job.is_lead:
    weights = b"".join(each.detach().cpu().float().numpy().tobytes() for each in llama.parameters())
    torch.save({"hash": hashlib.sha256(weights).hexdigest(), "waits": waits}, "result.pt")
