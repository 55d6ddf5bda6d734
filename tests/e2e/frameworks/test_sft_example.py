"""`examples/sft_lora.py` on a real model and real text, through faults, against an undisturbed run."""

from pydoc_data.topics import topics

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from support.devices import on_gpus, on_the_stand_in
from support.jobs import fault
from support.launching import ROOT

import reknit
from reknit import cli
from reknit.training.state.checksums import checksum

PRELOAD = "--preload stand_in_extras,reknit.transformers,trl.trainer.sft_trainer,transformers.models.gpt2.modeling_gpt2"
LINES = [" ".join(line.split()[:5]) for line in topics["assert"].splitlines() if line.strip()][:20]
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="session")
def model():
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]
    return snapshot_download("distilbert/distilgpt2", allow_patterns=files)


def outcome(job):
    """The timings in the Trainer's log are all that may differ."""
    rows = job.result["history"]
    history = [{key: each for key, each in row.items() if not key.endswith(("runtime", "second"))} for row in rows]
    return history, checksum(load_file(job.folder / "sft-lora/adapter_model.safetensors"))


def go_through_faults(run, run_elsewhere, model, method, resumed_on, **environment):
    flags = ["--steps=4", "--exact", *["--qlora"] * (method == "qlora")]
    command = [str(ROOT / "examples/sft_lora.py"), "lines", f"--model={model}", *flags]
    for jobs in (run, run_elsewhere):
        (jobs.folder / "lines").write_text("\n".join(LINES))
        jobs.environment |= {"OMP_NUM_THREADS": "1", **environment}
    gpus = run.device.environment["CUDA_VISIBLE_DEVICES"] or "0"
    run_elsewhere.environment["CUDA_VISIBLE_DEVICES"] = gpus.split(",")[0]  # TRL refuses a process that sees several.
    expected = run_elsewhere.alone("sft_example", command=command).succeed()

    is_real = run.device.name == "gpu"
    preload = "" if is_real else PRELOAD  # The import of bitsandbytes starts CUDA, which does not survive a fork.
    failure, message = ("assert", "device-side assert") if is_real else ("ecc", "uncorrectable ECC")
    faults = [
        fault("kill", "forward", 1, lead=True),
        fault(failure, "forward", 2, worker=1),  # From here on, all state has come through a join.
        fault("await a pause", "before step", 3, lead=True),
    ]
    first = run("sft_example", 2, preload, faults, command=command, rejoin_after=[1, 2])
    first.marks("fired2")
    assert cli.main(["stop", str(first.folder / "run")]) == 0
    first.succeed()
    assert [cause for cause, _ in first.failures()] == ["killed", "raised"] and message in first.stderr
    assert [event["worker"] for event in first.events("worker_joined")] == [2, 3]

    second = run("sft_example", resumed_on, preload, command=command).succeed()
    assert "resuming from the checkpoint of step 3" in second.stderr and not first.warnings + second.warnings
    assert (("Params4bit", "cuda") in second.result["kinds"]) == (method == "qlora")
    assert {device for _, device in second.result["kinds"]} == {"cuda"}
    assert outcome(second) == outcome(expected)
    # The saved adapter is the best one, which need not be the last.
    last = [load_file(job.folder / "sft-lora/checkpoint-4/adapter_model.safetensors") for job in (second, expected)]
    torch.testing.assert_close(*last, rtol=0, atol=0)
    assert all(each.any() for each in last[0].values())
    with pytest.warns(UserWarning, match="save_frozen=False"):
        saved = reknit.load_checkpoint(second.folder / "run")["model"]
    # A 4-bit layer casts its bias to the dtype of its input, so that is no longer the file's.
    cast = {key for key, each in saved.items() if key.endswith(".bias") and each.dtype == torch.bfloat16}
    assert all("lora_" in key for key in saved.keys() - cast)


@on_gpus
@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_the_example_ends_on_the_same_bits_through_faults_and_a_resume(run, run_elsewhere, model, method):
    go_through_faults(run, run_elsewhere, model, method, resumed_on=1)


@pytest.mark.soak
@on_the_stand_in
def test_qlora_in_bfloat16_resumes_on_more_workers(run, run_elsewhere, model):
    go_through_faults(run, run_elsewhere, model, "qlora", resumed_on=3, NATIVE_BF16="1")
