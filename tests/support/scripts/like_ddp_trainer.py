"""A program for the Trainer, drawn from a seed."""

import copy
import os

from like_ddp import HEALS, Hurt, Shuffled, note, run, stream

if HEALS:
    import reknit.transformers

import peft
import torch
import transformers

ADAPTERS = {
    "lora": lambda: peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False),
    "dora": lambda: peft.LoraConfig(r=2, target_modules=["v_proj"], use_dora=True, modules_to_save=["norm"]),
    "ia3": lambda: peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
}


class Collator:
    """A row's number gives its tokens, and how many of those have a label."""

    def __init__(self, pads):
        self.pads, self.masked = pads, 0

    def __call__(self, samples):
        rows = torch.tensor([each["row"] for each in samples])
        lengths = 3 + rows % 4
        places = torch.arange(int(lengths.max()) if self.pads else 6)
        tokens = (rows[:, None] * 5 + places * (1 + rows[:, None] % 3)) % 16
        labels = tokens.masked_fill((places >= lengths[:, None]) | (places < self.masked), -100)
        return {"input_ids": tokens, "labels": labels, "row": rows}


class Program(transformers.Trainer):
    kind, teacher = "stock", None

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        inputs = dict(inputs)
        rows = inputs.pop("row")
        if model.training:
            note("rows", self.state.global_step + 1, rows.tolist())
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if self.kind == "teacher":
            loss = loss + (outputs.logits - self.teacher(inputs["input_ids"]).logits).square().mean()
        if self.kind == "by the world":
            loss = loss * (1 + 1 / self.accelerator.num_processes)
        if self.kind == "gathers":
            loss = loss / self.accelerator.gather(rows.float().mean()).mean()
        return (loss, outputs) if return_outputs else loss


class Watch(transformers.TrainerCallback):
    def __init__(self, trainer, changes_collator, stops_at):
        self.get, self.hurt = lambda: trainer, Hurt().before_step
        self.changes_collator, self.stops_at, self.rates = changes_collator, stops_at, []

    def on_step_begin(self, args, state, control, optimizer, **kwargs):
        self.hurt(state.global_step + 1)
        self.rates.append(optimizer.param_groups[0]["lr"])

    def on_step_end(self, args, state, control, model, **kwargs):
        if teacher := self.get().teacher:
            for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.2)
        control.should_training_stop |= state.global_step == self.stops_at

    def on_epoch_end(self, args, state, control, **kwargs):
        self.get().data_collator.masked += self.changes_collator and self.get().data_collator.masked < 2


def draw_data(rng, world, size):
    """Returns the dataset and its arguments. An epoch has at least three steps, and a job at least ten."""
    count = size * rng.choice([3, 4])
    if rng.random() < 0.5:
        rows = [{"row": at} for at in range(count + rng.choice([0, 0, 0, 5]))]
        length = rng.choice([{"num_train_epochs": 4}, {"num_train_epochs": 3.5}, {"max_steps": 11}])
        sampling = {"train_sampling_strategy": rng.choice(["random", "random", "sequential"])}
        return rows, length | sampling | {"dataloader_drop_last": rng.random() < 0.3}
    dispatches, processes = rng.choice([None, False]), rng.choice([0, 0, 0, 2])
    arguments = {"max_steps": 11, "dataloader_num_workers": processes}
    arguments["accelerator_config"] = {"dispatch_batches": dispatches}
    if rng.random() < 0.2:
        return Shuffled([{"row": at} for at in range(4 * size)]), arguments
    # Stock DDP hangs, or drops rows, where ranks or loader processes get different numbers of them.
    is_even = processes or dispatches is False
    operators = rng.sample(["shuffle", "map"] + ["filter", "skip", "take", "interleave"] * (not is_even), 2)
    operators = operators[: rng.randint(0, 2)] + ["repeat"] * (rng.random() < 0.4)
    return stream(4 * size, rng.choice([1, 2 * world]), operators), arguments


def train(rng):
    world = int(os.environ["WORLD_SIZE"])
    accumulation = rng.choice([1, 2])
    batch = 6 // world
    rows, arguments = draw_data(rng, world, batch * world * accumulation)
    is_stream = not isinstance(rows, list)
    evaluates = rng.random() < 0.6
    args = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=batch,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=accumulation,
        optim="sgd",
        max_grad_norm=rng.choice([0.0, 1.0]),
        lr_scheduler_type=rng.choice(["linear", "cosine", "constant_with_warmup"]),
        warmup_steps=2,
        average_tokens_across_devices=rng.random() < 0.7,
        logging_steps=2,
        eval_strategy="steps" if evaluates else "no",
        eval_steps=3,
        save_steps=3,
        save_total_limit=rng.choice([None, 2]),
        load_best_model_at_end=evaluates and rng.random() < 0.5,
        seed=rng.randrange(99),
        remove_unused_columns=False,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **arguments,
    )
    args.learning_rate = 0.05 * args.world_size
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, initializer_range=0.3, **sizes))
    if adapter := rng.choice([None, None, *ADAPTERS]):
        model = peft.get_peft_model(model, ADAPTERS[adapter]())
        args.label_names = ["labels"]
    held = [{"row": 200 + at} for at in range(12)]
    collator = Collator(pads=not is_stream or arguments["accelerator_config"]["dispatch_batches"] is False)
    trainer = Program(model, args, collator, rows, held)
    trainer.kind = rng.choice(["stock"] * 6 + ["teacher"] * 3 + ["by the world"] * 2 + ["gathers"])
    trainer.model_accepts_loss_kwargs = rng.random() < 0.75
    if trainer.kind == "teacher":
        trainer.teacher = copy.deepcopy(model).requires_grad_(False)
    watch = Watch(trainer, rng.random() < 0.4, rng.choice([None, None, 10]))
    trainer.add_callback(watch)
    note("drawn", adapter, trainer.kind, arguments, repr(getattr(rows, "_ex_iterable", "")))
    if HEALS:
        reknit.transformers.heal(trainer, exact=rng.random() < 0.3)
    trainer.train()
    last = trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        # Stock's `train_loss` has only the first rank's part of the steps since the last log.
        timed = ("runtime", "per_second", "preparation_time", "train_loss")
        log = [
            {key: 0 if key.endswith(timed) else each for key, each in row.items()} for row in trainer.state.log_history
        ]
        return {"weights": dict(model.state_dict()), "rates": watch.rates, "log": [*log, {"last": last}]}
    return None


run(train)
