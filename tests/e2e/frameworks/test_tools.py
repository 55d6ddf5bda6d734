"""Released tools, and projects that know nothing of reknit, heal under `--heal` to what stock DDP trains."""

import csv
import json
import os
import shutil
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import yaml
from safetensors.torch import load_file
from support.jobs import Run, fault
from support.launching import ROOT, SCRIPTS, STOCK, Launcher

from reknit import cli

PROJECTS = ROOT / "tests/support/projects"
STEPS = 12
OFFLINE = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "DO_NOT_TRACK", "AXOLOTL_DO_NOT_TRACK", "DISABLE_TELEMETRY"), "1"),
    "GRADIO_ANALYTICS_ENABLED": "False",
    "WANDB_MODE": "disabled",
    "USE_HF": "1",
}
HF = {
    "model_name_or_path": "model",
    "output_dir": "out",
    "per_device_train_batch_size": 2,
    "num_train_epochs": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.01,
    "adam_epsilon": 1e-4,
    "logging_steps": 1,
    "save_steps": 4,
    "bf16": False,
    "use_cpu": True,
    "ddp_backend": "gloo",
    "report_to": "none",
}
LIGHTNING = {"accelerator": "cpu", "devices": 2, "max_epochs": 2, "log_every_n_steps": 1, "enable_progress_bar": False}
CSV = "lightning.pytorch.loggers.CSVLogger"
HYDRA = {
    "seed": 3,
    "model": {"_target_": "classifier.Classifier"},
    "data": {"_target_": "classifier.Points"},
    "trainer": LIGHTNING | {"_target_": "lightning.Trainer", "strategy": "ddp"},
    "hydra": {"job": {"chdir": True}, "run": {"dir": "outputs/${now:%H-%M-%S-%f}"}},
}
HYDRA["trainer"]["logger"] = {"_target_": CSV, "save_dir": "${hydra:runtime.output_dir}"}


class Tool(NamedTuple):
    command: str
    in_stock: str
    """What torchrun is to start."""
    config: dict
    venv: str = ""


TOOLS = {
    "trl sft": Tool(
        "--no-python trl sft --config config.yaml",
        "-m trl.scripts.sft --config config.yaml",
        HF | {"dataset_name": "sft", "use_peft": True, "lora_dropout": 0.0},
    ),
    "trl dpo": Tool(
        "--no-python trl dpo --config config.yaml",
        "-m trl.scripts.dpo --config config.yaml",
        HF | {"dataset_name": "dpo"},
    ),
    "llamafactory": Tool(
        "--no-python llamafactory-cli train config.yaml",
        "--no-python llamafactory-cli train config.yaml",
        HF | {"do_train": True, "dataset": "alpaca", "dataset_dir": "alpaca", "template": "empty", "plot_loss": True},
        ".venv-llamafactory",
    ),
    "LightningCLI": Tool(
        *["with_cli.py fit --config config.yaml"] * 2,
        {"seed_everything": 3, "trainer": LIGHTNING | {"logger": {"class_path": CSV, "init_args": {"save_dir": "."}}}},
    ),
    "hydra": Tool(*["with_hydra.py --config-dir ."] * 2, HYDRA),
}
IN_CI = ("trl sft", "LightningCLI")


class Machine:
    """A disk with the tool's files on it."""

    def __init__(self, launcher, tool, files):
        self.folder, self._launcher, self._tool = launcher.folder, launcher, tool
        self._bin = ROOT / tool.venv / "bin" if tool.venv else Path(sys.executable).parent
        shutil.copytree(files, self.folder, dirs_exist_ok=True)

    def python(self, *words, **env):
        env |= OFFLINE | {"PATH": f"{self._bin}{os.pathsep}{os.environ['PATH']}", "HF_HOME": str(self.folder / "hf")}
        return self._launcher.start(self._bin / "python", *words, env=env)

    def stock(self):
        flags = "--standalone --local-addr=127.0.0.1 --nproc-per-node=2"
        words = f"-m torch.distributed.run {flags} {self._tool.in_stock}".split()
        return self.python(*words, PYTHONPATH=str(STOCK)).succeed()

    def heal(self, flags, faults=()):
        path = os.pathsep.join(map(str, [ROOT / "tests/support/from_outside", SCRIPTS]))
        words = f"-m reknit run --run-dir run {flags} {self._tool.command}".split()
        return Run(self.python(*words, PYTHONPATH=path, FAULTS=json.dumps(faults)), faults)


@pytest.fixture
def machines(name, tmp_path_factory):
    with ExitStack() as undo:

        def make(files):
            launcher = undo.enter_context(closing(Launcher(tmp_path_factory.mktemp("machine"))))
            return Machine(launcher, TOOLS[name], files)

        first = make(PROJECTS)
        (first.folder / "config.yaml").write_text(yaml.safe_dump(TOOLS[name].config))
        if "output_dir" in TOOLS[name].config:
            first.python("make_model.py").succeed()
        yield [make(first.folder) for _ in range(3)]


def losses(folder):
    """By step. There must be one log."""
    if (folder / "out").exists():
        rows = json.loads((folder / f"out/checkpoint-{STEPS}/trainer_state.json").read_text())["log_history"]
        return [(row["step"], row["loss"]) for row in rows if "loss" in row]
    (log,) = folder.glob("**/metrics.csv")
    rows = csv.DictReader(log.read_text().splitlines())
    return [(int(row["step"]) + 1, float(row["loss"])) for row in rows if row["loss"]]


def weights(folder):
    if (folder / "out").exists():
        (file,) = folder.glob("out/*.safetensors")
        return load_file(file)
    (file,) = folder.glob(f"**/*step={STEPS}.ckpt")
    return torch.load(file, weights_only=True)["state_dict"]


def close_to(rows):
    return [(step, pytest.approx(loss, rel=2e-3)) for step, loss in rows]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "name", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.frameworks) for name in TOOLS]
)
def test_a_tool_heals_and_resumes_to_stock_ddps_result(name, machines, tmp_path):
    stock, first, second = machines
    stock.stock()
    expected = losses(stock.folder)
    assert len(expected) == STEPS

    conf = f"--heal-conf checkpoint_dir={tmp_path}"
    faults = [
        fault("kill", "in step", 3, lead=True),
        fault("kill", "in step", 6, lead=False),
        fault("await a pause", "in step", 9, lead=True),
    ]
    job = first.heal(f"{conf} --nproc-per-node 2 --min-workers 2", faults)
    job.marks("fired2")
    assert cli.main(["stop", str(first.folder / "run")]) == 0
    assert [cause for cause, _ in job.succeed().failures()] == ["killed", "killed"]
    assert not job.events("resumed") and not job.warnings
    if name == "llamafactory":
        rows = map(json.loads, (first.folder / "out/trainer_log.jsonl").read_text().splitlines())
        assert [(row["current_steps"], row["loss"]) for row in rows] == close_to(expected[:9])
    elif not (first.folder / "out").exists():
        assert losses(first.folder) == close_to(expected[:9])
    assert len(list(first.folder.glob("outputs/*"))) == (name == "hydra")

    shutil.rmtree(first.folder)
    resumed = second.heal(f"{conf} --nproc-per-node 1").succeed()
    assert "resuming from the checkpoint of step 9" in resumed.stderr and not resumed.warnings
    found = losses(second.folder)
    assert len(found) >= 3 and found == close_to(expected[-len(found) :])
    torch.testing.assert_close(weights(second.folder), weights(stock.folder), rtol=0, atol=2e-5)
    assert not first.folder.exists()
    if (stock.folder / "out").exists():
        names = [{each.name for each in machine.folder.glob("out/*") if each.is_file()} for machine in (stock, second)]
        assert names[0] == names[1] and len(found) == STEPS
        kind = "peft.AutoPeftModel" if "adapter_config.json" in names[0] else "transformers.AutoModel"
        second.python("-c", f"import peft, transformers; {kind}ForCausalLM.from_pretrained('out')").succeed()
