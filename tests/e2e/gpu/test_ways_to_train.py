"""Each way to train heals on a GPU. `make test-gpu` runs these first, and gives each a row of its table."""

import importlib.util
import itertools
import os
import shutil

import pytest
from support.devices import on_gpus, on_the_stand_in
from support.jobs import fault

PRELOADS = {
    "trainer": "--preload reknit.transformers,transformers.trainer,peft",
    "lightning": "--preload reknit.lightning,transformers.models.llama.modeling_llama,peft",
}
WAYS = {
    "own loop": ("gpu_trainee", {}, {}),
    "Trainer with LoRA, in bfloat16": ("fine_tune", {"framework": "trainer"}, {}),
    "Trainer with QLoRA": ("fine_tune", {"framework": "trainer", "qlora": True}, {}),
    "Lightning, in bfloat16": ("fine_tune", {"framework": "lightning"}, {}),
    "sharded optimizer": ("sharded", {"steps": 12}, {"shard": "optimizer"}),
    "sharded model, in bfloat16": ("sharded", {"steps": 12, "shard": "model", "bfloat16": True}, {}),
    "torch.compile, in bfloat16": ("gpu_trainee", {"compile": True, "bfloat16": True}, {}),
}
"""The script, its options, and further options for the run with faults."""
AT_LENGTH = {"Trainer with LoRA, in bfloat16", "Trainer with QLoRA", "sharded optimizer", "torch.compile, in bfloat16"}
"""`make test` heals these in test_sft_example.py, test_sharding.py and test_numerics.py, so they wait for the soak."""


@on_gpus
@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=pytest.mark.soak) if way in AT_LENGTH else way for way in WAYS]
)
def test_it_ends_on_the_undisturbed_bits_through_a_kill_a_device_error_and_two_joins(run, undisturbed_run, way):
    script, options, further = WAYS[way]
    if options.get("compile") and not shutil.which(os.environ.get("CC", "gcc")):
        pytest.skip("torch.compile needs a C compiler")
    if options.get("qlora") and not importlib.util.find_spec("bitsandbytes"):
        pytest.skip("bitsandbytes is not installed")
    # On a real GPU, one of these imports might start CUDA, which does not survive a fork.
    flags = PRELOADS.get(options.get("framework"), "") if run.device.name == "stand-in" else ""
    faults = [fault("kill", "wait", 3, lead=True), fault("assert", "wait", 7, rank=1)]
    job = run(script, 3, flags, faults, **options, **further).succeed()
    assert [cause for cause, _ in job.failures()] == ["killed", "raised"]
    assert len(job.events("worker_joined")) == 2 and not job.events("resumed")
    assert job.result | {"waits": None} == undisturbed_run(script, **options).result | {"waits": None}


@on_the_stand_in
@pytest.mark.parametrize("framework", PRELOADS)
def test_an_adapters_step_waits_for_the_device_at_most_three_times(run, framework):
    job = run("fine_tune", 2, PRELOADS[framework], framework=framework, exact=False, **{"without audits": True})
    _, *waits = (later - earlier for earlier, later in itertools.pairwise(job.succeed().result["waits"]))
    assert waits == [3 if step in (2, 4, 8) else 2 for step in range(2, 12)], "those steps also check the weights"
