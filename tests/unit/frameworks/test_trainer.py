"""A healed Trainer in a world of one, against the stock Trainer that accumulates the same batches."""

import contextlib
import gc
import random
import re
import shutil
import weakref
from unittest import mock

import datasets
import pytest
import torch
import transformers
from support.scripts.hf_trainers import KINDS, build, history, llama, tokens

import reknit
from reknit.frameworks import connection
from reknit.transformers import heal, internals

NO_EXPORTS = {"save_strategy": "no", "load_best_model_at_end": False}


def healed(kind="trainer", folder="healed", options=(), **arguments):
    return heal(build(kind, folder, **arguments), **{"reference_world_size": 3} | dict(options))


def stock(kind="trainer", **arguments):
    return build(kind, "stock", **{"gradient_accumulation_steps": 6} | arguments)


def trained(trainer, *args):
    trainer.train(*args)
    return trainer


def assert_close(ours, theirs, tolerance=2e-6):
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=tolerance)


def assert_same_history(ours, theirs, but=None):
    assert len(history(ours)) == len(history(theirs))
    for own, other in zip(history(ours), history(theirs), strict=True):
        assert own | {but: 0} == pytest.approx(other | {but: 0}, rel=2e-4, abs=2e-4)


def relaunch():
    connection._shared.clear()


class Interrupt(transformers.TrainerCallback):
    def __init__(self, step=None):
        self.at = lambda: step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.at():
            raise KeyboardInterrupt


@pytest.mark.parametrize("kind", KINDS)
def test_each_trainer_ends_where_the_stock_one_does(kind, capsys):
    ours, theirs = trained(healed(kind, samples=48)), trained(stock(kind, samples=48))
    assert "reknit" not in capsys.readouterr().err
    assert_close(ours, theirs)
    assert_same_history(ours, theirs, but="eval_loss")  # Under DDP, that is a mean over the tokens of all ranks.
    assert ours.state.best_model_checkpoint == theirs.state.best_model_checkpoint.replace("stock", "healed")


@pytest.mark.parametrize(
    "arguments",
    [
        {"samples": 27},
        {"samples": 27, "dataloader_drop_last": True, "per_device_eval_batch_size": 4},
        {"max_steps": 5, "samples": 14, "eval_on_start": True, "dataloader_num_workers": 1},
        {"samples": 12, "num_train_epochs": 2.5, "eval_strategy": "epoch", "save_strategy": "epoch"},
        {"samples": 12, "lr_scheduler_type": "reduce_lr_on_plateau", "include_for_metrics": ["inputs", "loss"]},
        {"samples": 12, "gradient_checkpointing": True, "label_smoothing_factor": 0.1},
    ],
    ids=lambda arguments: "-".join(arguments),
)
def test_with_one_workers_batch_sizes_the_arguments_mean_what_they_did(arguments):
    ours = trained(healed(options={"reference_world_size": 1}, **arguments))
    theirs = trained(build("trainer", "stock", **arguments))
    assert_close(ours, theirs)
    assert_same_history(ours, theirs)


def test_mixed_precision_is_as_close_as_its_rounding_allows():
    arguments = {"samples": 24, "bf16": True, "use_cpu": True, "optim": "sgd"}
    assert_close(trained(healed(**arguments)), trained(stock(**arguments)), 1e-4)


def test_a_subclass_keeps_its_loss_and_what_it_collects(capsys):
    class Collecting(transformers.Trainer):
        def __init__(self, **given):
            super().__init__(**given)
            self.lengths, self.calls = [], 0

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.lengths.append(inputs["input_ids"].numel())
            self.calls += 1
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    ours, theirs = trained(healed(cls=Collecting, samples=24)), trained(stock(cls=Collecting, samples=24))
    assert ours.lengths == theirs.lengths
    assert "warning" not in capsys.readouterr().err


def test_metrics_that_are_computed_batch_by_batch_see_every_batch():
    def run(trainer):
        calls = []
        trainer.compute_metrics = lambda each, compute_result: calls.append((len(each.label_ids), compute_result)) or {}
        trainer.train()
        return calls

    arguments = {"samples": 12, "batch_eval_metrics": True, "given": {"compute_metrics": None}}
    assert run(healed(**arguments)) == run(stock(**arguments)) == [*[(3, False)] * 4, (2, True)]


@pytest.mark.parametrize("flag", ["should_training_stop", "should_epoch_stop"])
def test_a_callback_stops_training_or_an_epoch(flag):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            setattr(control, flag, getattr(control, flag) or state.global_step == 2)

    ours, theirs = (trained(make(samples=48, given={"callbacks": [Stop()]})) for make in (healed, stock))
    assert ours.state.global_step == theirs.state.global_step == {"should_training_stop": 2}.get(flag, 6)
    assert_close(ours, theirs)


@pytest.mark.parametrize(("flag", "steps"), [("should_training_stop", 1), ("should_epoch_stop", 3)])
def test_a_stop_that_is_asked_for_within_a_step_comes_after_it(flag, steps):
    class Stop(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            setattr(control, flag, state.global_step == 0)

    trainer = healed(samples=24, given={"callbacks": [Stop()]}, eval_strategy="no", **NO_EXPORTS)
    assert trained(trainer).state.global_step == steps


def test_a_compiled_model_trains_as_it_does_under_the_stock_trainer():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class Regression(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x).sum(1) - labels).square().mean()}

    def run(make):
        torch.compiler.reset()
        torch.manual_seed(0)
        rows = [{"x": x, "labels": x.sum()} for x in torch.randn(24, 3)]
        given = {"model": Regression(3, 1), "train_dataset": rows, "eval_dataset": rows[:6], "data_collator": None}
        given |= {"compute_metrics": None, "preprocess_logits_for_metrics": None}
        trainer = make(given=given, torch_compile=True, include_num_input_tokens_seen=False)
        trainer.accelerator.state.dynamo_plugin.to_kwargs = lambda: {"backend": backend}
        return trained(trainer), len(graphs)

    (ours, compiled), (theirs, total) = run(healed), run(stock)
    assert 0 < compiled <= total - compiled
    assert_close(ours, theirs)
    assert_same_history(ours, theirs)


def test_a_second_train_and_predict_work():
    ours, theirs = (trained(trained(make(samples=24))) for make in (healed, stock))
    assert_close(ours, theirs)
    assert (ours.predict(tokens(5, 3)).predictions == theirs.predict(tokens(5, 3)).predictions).all()


def test_a_deleted_trainer_frees_its_model():
    trainer = trained(healed(samples=12, **NO_EXPORTS))
    weight = weakref.ref(next(trainer.model.parameters()))
    del trainer
    gc.collect()
    assert weight() is None


def test_each_resumes_from_the_others_checkpoint():
    arguments = {"samples": 48, "save_total_limit": None, "save_steps": 3, "load_best_model_at_end": False}
    ours, _ = trained(healed(**arguments)), trained(stock(**arguments))
    # With older releases, the stock Trainer's data order changes in a resume, even from a checkpoint of its own.
    assert_close(*(trained(stock(**arguments), f"{folder}/checkpoint-6") for folder in ("healed", "stock")))
    relaunch()
    resumed = trained(healed(**arguments), "stock/checkpoint-3")
    assert_close(resumed, ours)
    assert [row["epoch"] for row in history(resumed)] == [row["epoch"] for row in history(ours)]


def test_the_jobs_own_state_wins_and_brings_its_reference_world_size():
    options = {"checkpoint_dir": "run", "checkpoint_every": 3, "exact": True}
    expected = trained(healed(options={"exact": True}, dropout=0.1, given={"callbacks": [Interrupt()]}))
    with pytest.raises(KeyboardInterrupt):
        healed(options=options, dropout=0.1, given={"callbacks": [Interrupt(7)]}).train()
    relaunch()
    resumed = heal(build("trainer", "healed", dropout=0.1, given={"callbacks": [Interrupt()]}), **options)
    assert_close(trained(resumed, "a folder that is gone"), expected, 0)
    assert history(resumed) == history(expected)

    relaunch()
    with pytest.raises(reknit.ReknitError, match="reference_world_size is 2 here, and 3 in the checkpoint"):
        healed(options=options | {"reference_world_size": 2}).train()


def test_a_finished_job_trains_no_more_until_it_is_given_more_epochs(capsys):
    class Epochs(transformers.TrainerCallback):
        begun = 0

        def on_epoch_begin(self, args, state, control, **kwargs):
            self.begun += 1

    def launch(epochs, folder="run", allow=(), **arguments):
        relaunch()
        arguments |= {"lr_scheduler_type": "constant", "eval_strategy": "epoch", "given": {"callbacks": [Epochs()]}}
        return trained(
            healed(
                options={"checkpoint_dir": folder, "allow": allow}, num_train_epochs=epochs, **NO_EXPORTS, **arguments
            )
        )

    assert history(launch(1)) == history(launch(1))
    with pytest.raises(reknit.UsageError, match=r"num_train_epochs is 2, and was 1\. .*heal allow="):
        launch(2, logging_steps=3)
    longer, expected = launch(2, allow={"changes"}), launch(2, "other")
    assert_close(longer, expected, 0)
    assert longer.pop_callback(Epochs).begun == 2
    faster = launch(3, allow={"changes"}, learning_rate=0.5, logging_steps=1)
    assert faster.lr_scheduler.base_lrs == [0.5, 0.5]
    assert [row["learning_rate"] for row in faster.state.log_history if "learning_rate" in row][-2:] == [0.5, 0.5]
    assert "warning" not in capsys.readouterr().err


def test_with_peft_a_checkpoint_lacks_only_what_the_base_models_files_have():
    import peft

    llama().save_pretrained("base")

    def launch(seed):
        relaunch()
        torch.manual_seed(seed)
        model = transformers.LlamaForSequenceClassification.from_pretrained("base", dtype=torch.bfloat16).float()
        model.resize_token_embeddings(18)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="SEQ_CLS"))
        rows = [{"input_ids": [3, 4, 5 + at], "labels": at % 2} for at in range(6)]
        given = {"model": model, "train_dataset": rows, "data_collator": None}
        with mock.patch.object(torch, "manual_seed"):
            trainer = healed(
                options={"checkpoint_dir": "run"}, given=given, eval_strategy="no", max_steps=1, **NO_EXPORTS
            )
        return trained(trainer)

    assert_close(launch(1), launch(2), 0)
    with pytest.warns(UserWarning, match="lacks the parameters"):
        keys = reknit.load_checkpoint("run")["model"]
    assert {re.search(r"lora_|score|embed_tokens|$", key)[0] for key in keys} == {"lora_", "score", "embed_tokens"}


class Rows(torch.nn.Linear):
    """Notes the rows that it is trained on."""

    def __init__(self, seen):
        super().__init__(1, 1)
        self.note = seen.extend

    def forward(self, row):
        self.note(row.tolist())
        return {"loss": super().forward(row[:, None] / 99).square().mean()}


def over_rows(seen, rows, stop=None, options=(), **arguments):
    relaunch()
    defaults = {"num_train_epochs": 2, "logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    args = transformers.TrainingArguments("out", dataloader_pin_memory=False, **defaults | arguments)
    trainer = transformers.Trainer(Rows(seen), args, train_dataset=rows, callbacks=[Interrupt(stop)])
    options = {"reference_world_size": 2, "checkpoint_dir": "run", "checkpoint_every": 1} | dict(options)
    with pytest.raises(KeyboardInterrupt) if stop else contextlib.nullcontext():
        heal(trainer, **options).train()
    return trainer


@pytest.mark.parametrize("size", [2, 7, 8])
def test_with_another_batch_every_row_comes_once_and_the_schedule_ends_with_the_last(size):
    seen, rows = [], [{"row": at} for at in range(96)]
    over_rows(seen, rows, 5, per_device_train_batch_size=4)
    with pytest.raises(reknit.UsageError, match="--allow changes"):
        over_rows(seen, rows, per_device_train_batch_size=size)
    over_rows(seen, rows, 8, {"allow": "changes"}, per_device_train_batch_size=size)
    trainer = over_rows(seen, rows, per_device_train_batch_size=size)
    assert sorted(seen[:96]) == sorted(seen[96:]) == list(range(96))
    assert (trainer.state.global_step, trainer.state.epoch) == (trainer.state.max_steps, 2)
    rates = [row["learning_rate"] for row in trainer.state.log_history if "learning_rate" in row]
    assert trainer.lr_scheduler.get_last_lr()[0] == 0 < rates[-1]


def test_with_another_batch_max_steps_still_counts_steps():
    seen, rows = [], [{"row": at} for at in range(48)]
    over_rows(seen, rows, 2, per_device_train_batch_size=10, max_steps=20)
    trainer = over_rows(seen, rows, None, {"allow": "changes"}, per_device_train_batch_size=1, max_steps=20)
    assert trainer.state.global_step == 20 and sorted(seen[:48]) == list(range(48))


class Counted(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"row": at} for at in torch.randperm(40).tolist())

    def __len__(self):
        return 40


def test_any_stream_that_repeats_its_order_resumes_with_another_batch():
    seen, whole = [], []
    over_rows(seen, Counted(), 3, per_device_train_batch_size=2)
    over_rows(seen, Counted(), None, {"allow": "changes"}, per_device_train_batch_size=5)
    over_rows(whole, Counted(), None, {"checkpoint_dir": None}, per_device_train_batch_size=2)
    assert seen == whole and sorted(seen[:40]) == sorted(seen[40:]) == list(range(40)) != seen[:40]


def test_a_stream_that_does_not_repeat_its_order_is_refused():
    class Fresh(Counted):
        def __iter__(self):
            return ({"row": at} for at in random.SystemRandom().sample(range(40), 40))

    with pytest.raises(reknit.UsageError, match="the Fresh gave other samples when it was read again"):
        over_rows([], Fresh())


def test_split_batches_makes_the_loaders_batch_that_of_all_ranks():
    config = {"split_batches": True}
    trainer = over_rows([], [{"row": at} for at in range(24)], per_device_train_batch_size=4, accelerator_config=config)
    assert trainer.state.global_step == 12


def test_the_trainers_save_is_a_checkpoint_of_the_job_and_the_best_model_outlives_its_disk():
    def launch(folder, stop=None, **options):
        relaunch()
        given = {"callbacks": [Interrupt(stop)]}
        return trained(healed(folder=folder, options={"exact": True} | options, given=given, greater_is_better=True))

    expected = launch("whole")
    with pytest.raises(KeyboardInterrupt):
        launch("lost", 7, checkpoint_dir="run")
    assert reknit.load_checkpoint("run")["trainer"]["state"]["global_step"] == 6
    shutil.rmtree("lost")
    resumed = launch("fresh", checkpoint_dir="run")
    assert resumed.state.best_global_step < 6 and resumed.state.best_model_checkpoint.startswith("fresh")
    assert_close(resumed, expected, 0)


@pytest.mark.parametrize("ignores", [False, True])
def test_a_start_from_a_stock_checkpoint_takes_the_rows_that_stock_takes(ignores):
    arguments = {"samples": 48, "save_total_limit": None, "load_best_model_at_end": False, "ignore_data_skip": ignores}
    trained(stock(**arguments))
    assert_close(*(trained(make(**arguments), "stock/checkpoint-2") for make in (healed, stock)))


@pytest.mark.parametrize("cut", [0, 5])
def test_a_stream_gives_every_sample_once_in_each_epoch(cut):
    rows = [{"input_ids": [3 + at // 6, 3 + at % 6], "attention_mask": [1, 1]} for at in range(29)]
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=6)

    class Collecting(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            self.seen += inputs["input_ids"].tolist() if model.training else []
            return super().compute_loss(model, inputs, *args, **kwargs)

    given = {"train_dataset": stream.skip(cut) if cut else stream.shuffle(seed=1), "eval_dataset": stream.take(5)}
    trainer = healed(cls=Collecting, given=given, max_steps=7)
    trainer.seen, wanted = [], [row["input_ids"] for row in rows[cut:]]
    assert trained(trainer).state.global_step == 7
    assert sorted(trainer.seen[: len(wanted)]) == sorted(trainer.seen[len(wanted) : 2 * len(wanted)]) == wanted


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("args.deepspeed", "config.json", "DeepSpeed"),
        ("args.fsdp", ["full_shard"], "FSDP"),
        ("args.parallelism_config", object(), "context parallelism"),
        ("args.auto_find_batch_size", True, "auto_find_batch_size"),
        ("args.optim", "adalomo", "LOMO"),
        ("args.optim", "galore_adamw_layerwise", "layerwise"),
        ("args.num_generations", 4, "GRPO and RLOO"),
        ("model.gather_across_devices", True, "gather_across_devices"),
        ("model_init", llama, "model_init"),
    ],
)
def test_what_cannot_heal_is_refused_by_name(name, value, words):
    trainer = build("trainer", "healed", samples=4, max_steps=1)
    *owner, attribute = name.split(".")
    setattr(getattr(trainer, owner[0]) if owner else trainer, attribute, value)
    with pytest.raises(reknit.UsageError, match=f"{words}.*reknit run --max-restarts"):
        heal(trainer).train()
    assert trainer.state.global_step == 0


def test_mistakes_in_the_call_are_named():
    trainer = build("trainer", "healed", samples=4)
    for options, words in [({"workers": 3}, "no argument 'workers'"), ({"reference_world_size": 0}, "reference_world")]:
        with pytest.raises(reknit.UsageError, match=words):
            heal(trainer, **options)
    with pytest.raises(reknit.UsageError, match="not a LlamaForCausalLM"):
        heal(trainer.model)
    with pytest.raises(reknit.UsageError, match="twice"):
        heal(heal(trainer))


def test_an_untested_version_gets_a_warning(monkeypatch, capsys):
    monkeypatch.setitem(internals._TESTED, "transformers", ("3.0", "4.9"))
    healed(samples=4)
    assert f"transformers 3.0 to 4.9, and this is {transformers.__version__}" in capsys.readouterr().err


def test_the_private_names_are_still_there():
    trainer = trained(build("sft", "stock", samples=4, **NO_EXPORTS))
    for name in ("_maybe_log_save_evaluate", "_save_checkpoint", "_evaluate", "_inner_training_loop"):
        assert callable(getattr(trainer, name))
    assert {"_metrics", "_total_train_tokens", "_train_batch_size", "current_gradient_accumulation_steps"} <= set(
        vars(trainer)
    )
    assert {"current_flos", "_total_loss_scalar", "_globalstep_last_logged"} <= set(
        internals.capture(trainer)["counters"]
    )
    assert "_setup_devices" in vars(trainer.args)
    assert "accum_loss_components" in vars(build("sentences", "stock", samples=4))
