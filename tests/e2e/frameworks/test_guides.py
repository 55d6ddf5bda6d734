"""The examples and guides for the frameworks run as a user would run them."""

import json
import os
import re
import signal
import sys
from pydoc_data.topics import topics

import pytest
from support.launching import ROOT, STOCK, TORCHRUN, until
from support.manual import copy_scripts

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(900)]


def test_the_converted_accelerate_script_prints_the_same_losses(launch):
    before, after = copy_scripts(launch, "docs/how-to/convert-an-accelerate-script.md")
    theirs = launch.start(*TORCHRUN, "--standalone", "--nproc-per-node=2", before, env={"PYTHONPATH": str(STOCK)})
    expected = re.findall(r"epoch .*", theirs.succeed().stdout)
    assert len(expected) == 3
    for workers in (2, 3):
        assert re.findall(r"epoch .*", launch(f"--nproc-per-node {workers}", after).succeed().stdout) == expected


def test_the_trainer_guide_learns_under_the_launcher_and_alone(launch):
    (script,) = copy_scripts(launch, "docs/how-to/use-the-trainer.md")
    for job in (launch("--nproc-per-node 2", script).succeed(), launch.start(sys.executable, script).succeed()):
        losses = [float(each) for each in re.findall(r"'loss': '?([\d.]+)", job.stdout)]
        assert losses[-1] < losses[0] / 4 and not job.warnings
    assert (launch.folder / "out/model.safetensors").exists()


def kill_the_lead_in_training(job):
    until(lambda: job.events("steps") or job.process.poll() is not None, 600)
    os.kill(next(each["pid"] for each in job.events("worker_started") if each["worker"] == 0), signal.SIGKILL)
    assert "was killed by SIGKILL in step" in job.succeed().stderr and not job.warnings


def test_the_lora_example_learns_through_a_kill_and_saves_little(launch):
    (launch.folder / "lines").write_text("\n".join([line for line in topics["assert"].splitlines() if line][:10] * 4))
    kill_the_lead_in_training(
        launch("--nproc-per-node 2 --run-dir run", ROOT / "examples/sft_lora.py", "lines", "--steps=10")
    )
    history = json.loads((launch.folder / "sft-lora/checkpoint-10/trainer_state.json").read_text())["log_history"]
    first, second = (row["eval_loss"] for row in history if "eval_loss" in row)
    assert second < first and (launch.folder / "sft-lora/adapter_model.safetensors").exists()
    assert max(each.stat().st_size for each in launch.folder.glob("run/checkpoints/*.pt")) < 3e6


def test_the_lightning_example_learns_through_a_kill(launch):
    kill_the_lead_in_training(job := launch("--nproc-per-node 2", ROOT / "examples/lightning_classifier.py"))
    assert float(re.search(r"best accuracy ([\d.]+)", job.stdout)[1]) > 0.8
