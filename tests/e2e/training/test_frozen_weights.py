"""A sharded model's frozen weights are kept once, and come back from a file. Each job must equal an unsharded one."""

import os
import re
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.devices import on_every_device_at_length, on_the_stand_in
from support.jobs import fault

import reknit
from reknit import cli

SMALL = {"init": {"save_frozen": False, "checkpoint_every": 4}}


def assert_same(job, undisturbed_run, **options):
    expected = undisturbed_run("lora", shard=False, **options)
    assert job.result == expected.result
    assert job.by_step("seen") == expected.by_step("seen")


def stop_at(run, workers, step, **options):
    job = run("lora", workers, "", [fault("await a pause", "before step", step, lead=True)], **options)
    job.marks("fired0")
    assert cli.main(["stop", str(job.folder / "run")]) == 0
    return job.succeed()


def change_the_file(folder, length=None):
    """In place, so that the workers' mappings show it."""
    path = folder / "base.safetensors"
    weights = {key: each.clone() for key, each in load_file(path).items()}
    weights["layers.2.down.weight"][7, 11] += 1
    save_file(weights, folder / "changed")
    path.write_bytes((folder / "changed").read_bytes()[:length])


@on_every_device_at_length
@pytest.mark.parametrize("base", ["meta", pytest.param("mapped", marks=pytest.mark.soak), "random"])
def test_lost_slices_are_read_again_and_a_checkpoint_has_only_the_adapters(run, undisturbed_run, base):
    faults = [fault("kill", "gather", 3, lead=True), fault("kill", "forward", 6, rank=2)]
    job = run("lora", 3, "", faults, base=base, **SMALL).succeed()
    assert not job.events("resumed") and not job.warnings
    assert_same(job, undisturbed_run)
    assert len(list(job.folder.glob("run/checkpoints/frozen-*"))) == (base == "random")
    parts = [torch.load(each, weights_only=True)["state"] for each in job.folder.glob("run/checkpoints/*14-v*.part")]
    assert sorted(key for each in parts for key in each.get("model", ())) == [
        f"layers.{at}.{name}" for at in range(3) for name in "ab"
    ]


@pytest.mark.soak
def test_a_worker_that_is_drained_leaves(run, undisturbed_run):
    job = run("lora", 3, "", [fault("term", "before step", 4, rank=0)], **SMALL).succeed()
    assert len(job.events("worker_left")) == 1 and not job.failures()
    assert_same(job, undisturbed_run)


@on_every_device_at_length
def test_an_unfrozen_weight_gets_owners_and_is_saved(run, undisturbed_run):
    stop_at(run, 3, 8, unfreeze=5, **SMALL)
    job = run("lora", 3, "", [fault("kill", "forward", 10, rank=0)], unfreeze=5, **SMALL).succeed()
    assert_same(job, undisturbed_run, unfreeze=5)
    with pytest.warns(UserWarning, match="save_frozen=False"):
        saved = reknit.load_checkpoint(job.folder / "run")["model"]
    assert "head.weight" in saved and "layers.1.up.weight" in saved and "embedding.weight" not in saved


@pytest.mark.soak
def test_by_default_the_checkpoints_are_whole_and_share_one_copy(run, undisturbed_run):
    stop_at(run, 2, 5, init={"checkpoint_every": 2})
    original = {key: each.clone() for key, each in load_file(run.folder / "base.safetensors").items()}
    change_the_file(run.folder)
    job = run("lora", 3, init={"checkpoint_every": 2}).succeed()
    assert_same(job, undisturbed_run)
    assert len(list(job.folder.glob("run/checkpoints/frozen-*"))) == 1
    saved = reknit.load_checkpoint(job.folder / "run")["model"]
    torch.testing.assert_close({key: saved[key] for key in original}, original, rtol=0, atol=0)


@pytest.mark.parametrize("saves_frozen", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_sharding_may_be_added_and_removed_in_a_resume(run, undisturbed_run, saves_frozen):
    options = {"init": {"save_frozen": saves_frozen}}
    stop_at(run, 1, 3, shard=False, **options)
    stop_at(run, 2, 7, **options)
    assert_same(run("lora", 1, shard=False, **options).succeed(), undisturbed_run)
    assert not list(run.folder.glob("run/checkpoints/frozen-*")) or saves_frozen


@pytest.mark.parametrize("length", [None, 5000], ids=["rewritten", "cut short"])
def test_a_file_that_changes_under_the_job_is_refused(run, length):
    faults = [fault("await a signal", "after step", 5, rank=2)]
    job = run("lora", 3, "", faults, heal_until=0, **SMALL)
    job.marks("fired0")
    change_the_file(job.folder, length)
    os.kill(next(each["pid"] for each in job.events("worker_started") if each["worker"] == 2), signal.SIGKILL)
    assert re.search(r"the frozen model\.\S+ in \S+/base.safetensors has changed", job.end_with(1).stderr)


def test_a_save_from_a_file_that_has_changed_is_refused(run):
    job = run("lora", 1, steps=1, overwrites_the_file=True, **SMALL)
    assert re.search(r"the frozen model\.\S+ in \S+/base.safetensors has changed", job.end_with(1).stderr)


def test_a_worker_whose_file_differs_in_one_number_gets_the_leads_weight(run, undisturbed_run):
    job = run("lora", 3, has_a_stale_copy=True, **SMALL).succeed()
    assert_same(job, undisturbed_run)
    (part,) = job.folder.glob("run/checkpoints/frozen-*")
    assert list(torch.load(part, weights_only=True)["state"]["model"]) == ["layers.2.down.weight"]


@pytest.mark.parametrize("shards", [True, pytest.param(False, marks=pytest.mark.soak)])
def test_a_resume_with_another_file_is_refused(run, shards):
    stop_at(run, 2, 5, **SMALL)
    change_the_file(run.folder)
    assert "model.layers.2.down.weight" in run("lora", 2, shard=shards, **SMALL).end_with(1).stderr


FRAMEWORKS = """
    import reknit.transformers, fake_cuda, peft, torch, transformers
    from faults import OPTIONS
    model = transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16, **OPTIONS["loading"])
    torch.manual_seed(0)
    base = sum(each.nbytes for each in model.parameters())
    model = peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["q_proj"]))
    rows = [{"input_ids": each, "labels": each} for each in torch.randint(64, (16, 4))]
    if OPTIONS["framework"] == "Trainer":
        args = transformers.TrainingArguments("out", per_device_train_batch_size=1, max_steps=2, save_steps=1)
        trainer = reknit.transformers.heal(transformers.Trainer(model, args, train_dataset=rows), shard="model")
        trainer.train()
        trainer.save_model()
    else:
        import lightning as L, reknit.lightning
        class Module(L.LightningModule):
            def training_step(self, batch):
                return self.model(**batch).loss
            def configure_optimizers(self):
                return torch.optim.AdamW(each for each in self.parameters() if each.requires_grad)
        (module := Module()).model = model
        strategy = reknit.lightning.ReknitStrategy(shard="model", save_frozen=False)
        L.Trainer(strategy=strategy, max_steps=2, logger=False).fit(module, torch.utils.data.DataLoader(rows))
    print("peak", fake_cuda.state.peak / base)
"""


@on_the_stand_in
@pytest.mark.parametrize(
    ("framework", "loading"),
    [("Trainer", {"device_map": "auto"}), pytest.param("Lightning", {}, marks=pytest.mark.soak)],
)
def test_under_a_framework_the_base_is_never_whole_on_the_device(run, framework, loading):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 24, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2048, **sizes))
    model.bfloat16().save_pretrained(run.folder / "model")
    job = run(FRAMEWORKS, 2, "--preload transformers.trainer,peft", framework=framework, loading=loading).succeed()
    peaks = list(map(float, re.findall(r"peak (\S+)", job.stdout)))
    assert len(peaks) == 2 and all(0.5 < each < 0.7 for each in peaks), peaks
    assert not list(job.folder.glob("run/checkpoints/frozen-*"))
    assert framework != "Trainer" or len(load_file(job.folder / "out/adapter_model.safetensors")) == 48
