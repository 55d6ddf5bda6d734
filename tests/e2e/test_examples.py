"""The examples, the demo and the README's code run as a user would run them."""

import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from support.devices import on_every_device, on_gpus
from support.jobs import Jobs, fault
from support.launching import REKNIT_RUN

from reknit.cli import main
from reknit.demo import show
from reknit.demo.run import Run

ROOT = Path(__file__).parents[2]
FLAGS = "--nproc-per-node 2 --start-method forkserver"


def test_the_language_model_learns(launch):
    (launch.folder / "text").write_text(topics["specialnames"][:20_000])
    arguments = "text", "--epochs", "3", "--context", "32", "--width", "32"
    job = launch(FLAGS, ROOT / "examples/language_model.py", *arguments).succeed()
    losses = [float(loss) for loss in re.findall(r"validation loss (\S+)", job.stdout)]
    assert losses[2] < losses[0] < 5
    assert "bytes.weight" in torch.load(launch.folder / "language_model.pt", weights_only=True)


@on_gpus
def test_the_language_model_ends_on_the_same_bits_through_faults_on_gpus(launch):
    (launch.folder / "text").write_text(topics["specialnames"][:20_000])
    command = [str(ROOT / "examples/language_model.py"), "text", "--epochs=2", "--context=32", "--width=32", "--exact"]
    launch.start(sys.executable, *command, "--output", "undisturbed.pt").succeed()
    faults = [
        fault("kill", "wait", 4, rank=1),
        fault("freeze", "reduce", 12, rank=2),
        fault("assert", "wait", 22, lead=True),
    ]
    flags = f"--heartbeat-timeout {launch.device.slowness}"
    job = Jobs(launch)("example", 3, flags, faults, command=[*command, "--output", "result.pt"]).succeed()
    assert [cause for cause, _ in job.losses()] == ["killed", "frozen", "raised"]
    assert "device-side assert" in job.stderr and len(job.events("worker_joined")) == 3
    undisturbed = torch.load(job.folder / "undisturbed.pt", map_location="cpu", weights_only=True)
    torch.testing.assert_close(job.result, undisturbed, rtol=0, atol=0)


def test_the_image_classifier_learns(launch):
    job = launch(FLAGS, ROOT / "examples/image_classifier.py", "--images", "800").succeed()
    assert float(re.findall(r"held out (\S+)", job.stdout)[-1]) > 0.7


@pytest.mark.parametrize("page", ["README.md", "docs/converting.md"])
def test_the_loop_in_the_manual_trains(launch, page):
    (script,) = re.findall(r"```python\n(# train.py\n.*?)```", (ROOT / page).read_text(), re.DOTALL)
    (launch.folder / "train.py").write_text(script)
    job = launch.start(*REKNIT_RUN, *FLAGS.split(), "train.py").succeed()
    losses = [float(line.split()[-1]) for line in job.stdout.splitlines()]
    assert losses[-1] < losses[0] / 2


@on_every_device
def test_the_demo_ends_with_one_hash(launch):
    (launch.folder / "text").write_text("Zwölf Boxkämpfer jagen Viktor quer über den großen Deich. " * 20)
    steps = 150 * launch.device.slowness
    demo = launch.start(sys.executable, "-m", "reknit", "demo", "--data", "text", "--steps", steps, "--run-dir", "demo")
    first, second = re.findall(r"\b[0-9a-f]{64}\b", demo.succeed().stdout)
    assert first == second
    on_gpu = launch.device.name != "cpu"
    assert ("NCCL" in demo.stdout) == on_gpu
    causes = re.findall(r"is lost in step \d+ \((\w+)\)", demo.stdout)
    assert causes == ["killed", "frozen", *["raised"] * on_gpu, "killed"], demo.stdout
    assert "reknit scale 4" in demo.stdout
    assert "Viktor" in demo.stdout
    assert (launch.folder / "demo/report.html").exists()


def test_the_demo_fails_if_the_hashes_differ(tmp_path, monkeypatch):
    class Unequal(Run):
        is_running, is_recovering, step, members = False, False, 0, []

        def __init__(self, folder, *_):
            self.folder, self._commands = folder, []

        def new_events(self):
            return []

        def result(self):
            return {"hash": self.folder.name, "sample": ""}

        def close(self):
            pass

    monkeypatch.setattr(show, "Run", Unequal)
    assert main(["demo", "--run-dir", str(tmp_path / "demo")]) == 1


@pytest.mark.parametrize(
    ("content", "complaint"), [(None, "cannot read"), (b"\xff\xfe", "not UTF-8"), (b"a", "at least")]
)
def test_the_demo_explains_bad_data(tmp_path, capsys, content, complaint):
    if content:
        (tmp_path / "text").write_bytes(content)
    assert main(["demo", "--data", str(tmp_path / "text"), "--run-dir", str(tmp_path / "demo")]) == 2
    assert complaint in capsys.readouterr().err
