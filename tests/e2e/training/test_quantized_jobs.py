"""Joins of models and optimizers from bitsandbytes, and of others that load their state in a way of their own."""

import pytest
from support.devices import on_gpus
from support.jobs import PROOF, fault

from reknit import cli

KILL = fault("kill", "forward", 3, lead=True)
AT_THE_MINIMUM = "--min-workers 2"
"""The survivor of a kill then waits in its step, so that is where the replacement joins."""
AT_LENGTH = pytest.mark.soak


def quantized(run, workers, flags="", faults=(), **options):
    """bitsandbytes is slow to import. But on a real GPU its import starts CUDA, which does not survive a fork."""
    preload = "" if run.device.name == "gpu" else "--preload stand_in_extras,low_bit"
    return run("quantized", workers, f"{preload} {flags}", faults, **options)


def of_worker(job, worker, key):
    return [row[key] for row in job.rows() if row["worker"] == worker]


@AT_LENGTH
@pytest.mark.parametrize(
    ("base", "optimizer"),
    [("double", "AdamW8bit"), ("fp4", "Lion8bit"), ("bf16 storage", "PagedAdamW32bit"), ("int8", "PagedAdamW8bit")],
)
def test_a_hidden_join_brings_the_state_and_leaves_the_base_behind(run, undisturbed_run, base, optimizer):
    options = {"base": base, "optimizer": optimizer, "width": 256}
    job = quantized(run, 2, "", [KILL], as_if_large=True, **options).succeed()
    assert job.result == undisturbed_run("quantized", **options).result and not job.warnings
    assert job.failures() == [("killed", 0)] and of_worker(job, 2, "share")[:2] == [0, 2 + PROOF]
    state_bytes = {"Lion8bit": 1, "PagedAdamW32bit": 8}.get(optimizer, 2)
    adapters, one_packed_weight = 2 * 256 * 256 * (4 + state_bytes), 256 * 256 // 2
    assert adapters < of_worker(job, 2, "copied")[-1] < adapters + one_packed_weight


@on_gpus
@pytest.mark.parametrize(
    ("base", "optimizer"),
    [
        ("int8", "PagedAdamW8bit"),
        pytest.param("double", "PagedAdamW32bit", marks=AT_LENGTH),
        pytest.param("nf4", "PagedAdEMAMix8bit", marks=AT_LENGTH),
    ],
)
def test_state_is_paged_again_after_a_join_and_a_resume(run, undisturbed_run, base, optimizer):
    options = {"base": base, "optimizer": optimizer, "width": 320, "evaluates_above": True}
    first = quantized(run, 2, AT_THE_MINIMUM, [KILL, fault("await a pause", "before step", 6, lead=True)], **options)
    first.marks("fired1")
    assert cli.main(["stop", str(first.folder / "run")]) == 0
    assert of_worker(first.succeed(), 2, "step")[0] == 4
    state_bytes = {"PagedAdamW8bit": 2, "PagedAdEMAMix8bit": 3, "PagedAdamW32bit": 8}[optimizer]
    assert of_worker(first, 2, "copied")[0] < 320 * 320 * (2 * (4 + state_bytes) + 0.5), "the base must not travel"
    second = quantized(run, 1, **options).succeed()
    assert second.result == undisturbed_run("quantized", **options).result
    assert "resuming from the checkpoint of step 6" in second.stderr
    assert {(row["paged"], row["blocks"]) for row in second.rows()} == {(4, 4)}


@AT_LENGTH
@on_gpus
def test_a_hidden_join_sends_paged_state_at_once(run, undisturbed_run):
    options = {"base": "double", "optimizer": "PagedAdamW8bit", "width": 320}
    job = quantized(run, 2, "", [KILL], as_if_large=True, **options).succeed()
    assert job.result == undisturbed_run("quantized", **options).result and not job.warnings
    assert of_worker(job, 2, "share")[0] == 0 and set(of_worker(job, 2, "paged")) == {4}


@AT_LENGTH
@on_gpus
@pytest.mark.parametrize("base", ["nf4", "int8"])
def test_a_base_from_other_weights_is_carried_with_its_scales(run, undisturbed_run, base):
    options = {"base": base, "optimizer": "torch"}
    job = quantized(run, 2, AT_THE_MINIMUM, [KILL], other_bases=True, evaluates_above=True, **options).succeed()
    assert job.result == undisturbed_run("quantized", **options).result


@AT_LENGTH
def test_a_base_that_cannot_be_carried_ends_the_job_at_its_start(run):
    job = quantized(run, 2, base="double", optimizer="torch", other_bases=True).end_with(1)
    assert "model.0.base.weight.quant_state.bitsandbytes__nf4 (and 1 more) has another value" in job.stderr
    assert "load the same base weights" in job.stderr and not job.rows()


@AT_LENGTH
def test_an_optimizer_of_torch_is_sharded_over_a_quantized_base(run, undisturbed_run):
    options = {"base": "double", "optimizer": "torch"}
    job = quantized(run, 3, "", [KILL], shard=True, save_frozen=False, **options).succeed()
    assert job.result == undisturbed_run("quantized", **options).result and not job.warnings


@AT_LENGTH
def test_a_member_without_a_micro_batch_follows_the_cast_of_a_bias(run, undisturbed_run):
    options = {"base": "bf16 compute", "optimizer": "torch", "batch": 1}
    job = quantized(run, 2, "", [KILL], **options).succeed()
    assert job.result == undisturbed_run("quantized", **options).result
    assert job.failures() == [("killed", 0)] and not job.warnings


OWN_LOAD = """
import copy, torch, reknit
from faults import OPTIONS, WORKER, Faults

class Copying(torch.optim.AdamW):
    def load_state_dict(self, state):
        if OPTIONS.get("raises"):
            raise KeyError("exp_avg")
        if OPTIONS.get("lacks_memory") and WORKER == 1:
            torch.empty(1 << 60, dtype=torch.uint8)
        super().load_state_dict(copy.deepcopy(state))

job = reknit.init()
faults, model = Faults(job), torch.nn.Linear(4, 4)
optimizer = Copying(model.parameters(), lr=0.01 * (1 + WORKER))
job.track(model=model, optimizer=optimizer)
for step in faults.steps(job.steps(torch.randn(8, 4), global_batch_size=4, micro_batch_size=2, max_steps=6)):
    share = 0
    for x in step:
        faults.at("forward")
        step.backward(model(x).square().mean())
        share += 1
    optimizer.step()
    faults.write_row(step, share=share)
"""


def test_no_join_is_hidden_if_an_optimizer_loads_in_its_own_way(run):
    job = run(OWN_LOAD, 2, "", [KILL], as_if_large=True).succeed()
    assert of_worker(job, 2, "share")[0] > 0 and not job.warnings and job.failures() == [("killed", 0)]


def test_a_job_ends_if_a_worker_cannot_load_the_state_at_the_start(run):
    job = run(OWN_LOAD, 2, raises=True).end_with(1)
    assert "optimizer could not load the job's state" in job.stderr and "KeyError: 'exp_avg'" in job.stderr
    assert not job.rows() and "contextlib" not in job.stderr.splitlines()[-1]


def test_a_worker_that_runs_out_of_memory_in_a_load_is_replaced(run):
    job = run(OWN_LOAD, 2, lacks_memory=True).succeed()
    assert job.failures() == [("raised", 1)] and job.rows()[-1]["world_size"] == 2


WITH_THE_PLUGIN = """
import stand_in_extras, lightning as L, low_bit, torch, reknit.lightning
from faults import Faults
from lightning.pytorch.plugins import BitsandbytesPrecision
from reknit.frameworks import connection
from reknit.training.state.checksums import checksum

class Module(L.LightningModule):
    def training_step(self, batch, batch_idx):
        faults.step = self.global_step + 1
        faults.at("forward")
        return self.head(self.base(batch)).square().mean()

    def on_train_batch_end(self, *_):
        if self.global_step < 6:
            faults.await_replacement()

    def configure_optimizers(self):
        return low_bit.optimizer_for(self.head, "AdamW8bit")

torch.manual_seed(0)
strategy = reknit.lightning.ReknitStrategy(exact=True, reference_world_size=2)
faults, module = Faults(reknit.Job(connection._shared[0].worker)), Module()
module.base, module.head = torch.nn.Linear(64, 64).requires_grad_(False), torch.nn.Linear(64, 64)
plugin = BitsandbytesPrecision("nf4-dq", torch.float32, {"head"})
trainer = L.Trainer(strategy=strategy, plugins=plugin, max_steps=8, logger=False, enable_checkpointing=False)
trainer.fit(module, torch.utils.data.DataLoader(torch.randn(32, 64), 2))
if trainer.is_global_zero:
    torch.save([type(module.base.weight).__name__, checksum(module.head.state_dict())], "result.pt")
"""


@AT_LENGTH
@on_gpus
def test_lightning_heals_with_its_own_plugin_whose_load_drops_the_packed_weights(run, undisturbed_run):
    job = run(WITH_THE_PLUGIN, 2, "", [KILL]).succeed()
    assert job.result == undisturbed_run(WITH_THE_PLUGIN).result and job.result[0] == "Params4bit"
    assert job.failures() == [("killed", 0)] and len(job.events("worker_joined")) == 1


MAKES_ROOM = """
import stand_in_extras, low_bit, torch
from reknit.training.state.serialize import flatten_state, unflatten_state
from reknit.training.state.tracked import TrackedObjects

tracked, model = TrackedObjects(), low_bit.build("nf4", device="cuda")
tracked.add({"model": model})
content, blanks = unflatten_state(flatten_state(tracked.capture())[0])
for has_trained in (False, True):
    memory = {each.data_ptr() for each in tracked.allocate(content, blanks, torch.device("cuda"), free_old=has_trained)}
    print([each.data_ptr() in memory for each in (model[0].base.weight, model[0].adapter.weight)])
"""


@AT_LENGTH
@on_gpus
def test_a_worker_keeps_its_own_base_whole_while_the_job_may_still_start_from_it(run):
    assert run.alone(MAKES_ROOM).succeed().stdout.splitlines() == ["[False, True]", "[True, True]"]
