"""The examples, the demo and the complete scripts in the manual run as a user would run them."""

import json
import math
import os
import re
import signal
import sys
from pydoc_data.topics import topics

import pytest
import torch
from safetensors.torch import load_file
from support.devices import on_every_device_at_length, on_gpus_at_length
from support.jobs import Jobs, fault
from support.launching import ROOT, until
from support.manual import copy_scripts

import reknit
from reknit import cli
from reknit.cli import main
from reknit.demo import show
from reknit.demo.run import Run
from reknit.training.state.checksums import checksum

FLAGS = "--nproc-per-node 2 --start-method forkserver"
THREE_WORKERS = "--nproc-per-node 3 --start-method forkserver"


def numbers(pattern, job):
    return [float(number) for number in re.findall(pattern, job.stdout)]


def last_word(job):
    return job.stdout.split()[-1]


@pytest.mark.soak
def test_the_language_model_learns_and_follows_new_flags_in_a_resume(launch):
    (launch.folder / "text").write_text(topics["specialnames"][:20_000])
    arguments = "text", "--epochs", "3", "--context", "32", "--width", "32"
    job = launch(f"{FLAGS} --run-dir run", ROOT / "examples/language_model.py", *arguments).succeed()
    losses = [float(loss) for loss in re.findall(r"validation loss (\S+)", job.stdout)]
    assert losses[2] < losses[0] < 5
    assert "bytes.weight" in torch.load(launch.folder / "language_model.pt", weights_only=True)
    done = job.events("released")[0]["step"]
    job = launch(
        f"{FLAGS} --run-dir run --allow changes",
        ROOT / "examples/language_model.py",
        *arguments,
        "--epochs=4",
        "--lr=1e-3",
    )
    rows = [row for event in job.succeed().events("steps") for row in event["steps"]][done:]
    cosine = [(1 + math.cos(math.pi * at / (done * 4 // 3))) / 2 for at in range(done, done * 4 // 3)]
    assert [row[6] for row in rows] == pytest.approx([1e-3 * each for each in cosine]) and not job.warnings


@on_gpus_at_length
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
    assert [cause for cause, _ in job.failures()] == ["killed", "frozen", "raised"]
    assert "device-side assert" in job.stderr and len(job.events("worker_joined")) == 3
    undisturbed = torch.load(job.folder / "undisturbed.pt", map_location="cpu", weights_only=True)
    torch.testing.assert_close(job.result, undisturbed, rtol=0, atol=0)


@pytest.mark.soak
def test_the_image_classifier_learns(launch):
    job = launch(FLAGS, ROOT / "examples/image_classifier.py", "--images", "800").succeed()
    assert float(re.findall(r"held out (\S+)", job.stdout)[-1]) > 0.7


def test_the_script_in_the_readme_trains(launch):
    job = launch(FLAGS, *copy_scripts(launch, "README.md")).succeed()
    losses = [float(line.split()[-1]) for line in job.stdout.splitlines()]
    assert losses[-1] < losses[0] / 2


def test_the_tutorial_ends_on_the_same_weights_after_the_lead_is_killed(launch):
    (script,) = copy_scripts(launch, "docs/tutorial.md")
    alone = launch.start(sys.executable, script).succeed()
    job = launch(THREE_WORKERS, script, "--pause", "0.02")
    until(lambda: job.events("steps") or job.process.poll() is not None)
    (lead,) = [worker for worker in job.events("roster")[-1]["workers"] if worker["is_lead"]]
    os.kill(lead["pid"], signal.SIGKILL)
    job.succeed()
    (failure,) = job.events("worker_lost")
    assert failure["worker"] == lead["id"] and failure["step"] < 200
    assert last_word(job) == last_word(alone) and re.fullmatch("[0-9a-f]{16}", last_word(job))


@pytest.mark.soak
def test_the_converted_script_computes_what_the_ddp_script_does(launch):
    weights = []
    for script in copy_scripts(launch, "docs/how-to/convert-a-ddp-script.md"):
        script.write_text(script.read_text().replace("shuffle=True", "shuffle=False"))
        assert len(numbers(r"loss (\S+)", launch(FLAGS, script).succeed())) == 3
        weights.append(torch.load(launch.folder / "model.pt", weights_only=True))
        (launch.folder / "model.pt").unlink()
    before, after = weights
    torch.testing.assert_close(after, before)


@pytest.mark.soak
def test_the_logging_guide_writes_one_row_for_each_step(launch):
    launch(FLAGS, copy_scripts(launch, "docs/how-to/log-metrics.md")[0]).succeed()
    (log,) = launch.folder.glob("*.jsonl")
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(1, 41))
    assert rows[0]["accuracy"] < 0.9 < rows[-1]["accuracy"]


@pytest.mark.soak
def test_the_evaluation_guide_stops_two_epochs_after_its_best(launch):
    job = launch(f"{FLAGS} --run-dir run", copy_scripts(launch, "docs/how-to/evaluate.md")[0]).succeed()
    losses, best = numbers(r"loss (\S+),", job), reknit.load_checkpoint(launch.folder / "run")["best"]
    assert len(losses) == best["epoch"] + 3 < 50
    assert best["loss"] == pytest.approx(min(losses), abs=1e-4)


@pytest.mark.soak
def test_the_rollback_guide_keeps_the_best_model_and_skips_steps(launch):
    (script,) = copy_scripts(launch, "docs/how-to/keep-roll-back-and-export.md")
    run, file = launch.folder / "runs/a", launch.folder / "model.safetensors"
    launch(f"{FLAGS} --run-dir runs/a", script).succeed()
    before = reknit.load_checkpoint(run, "best")
    assert cli.main(["checkpoint", "rollback", str(run), "22"]) == 0
    job = launch(f"{FLAGS} --run-dir runs/a --allow changes", script, 23, 24).succeed()
    assert "resuming from the checkpoint of step 20" in job.stderr
    best = reknit.load_checkpoint(run, "best")
    assert before["best"] != best["best"] == reknit.load_checkpoint(run)["best"]
    assert cli.main(["checkpoint", "export", str(run), str(file), "--name", "best"]) == 0
    torch.testing.assert_close(load_file(file), dict(best["model"]), rtol=0, atol=0)


@pytest.mark.soak
def test_the_checkpoint_guide_resumes_on_more_workers_and_loads_the_result(launch):
    train, load = copy_scripts(launch, "docs/how-to/checkpoint-and-resume.md")
    launch(f"{FLAGS} --run-dir runs/a", train, 50).succeed()
    resumed = launch(f"{THREE_WORKERS} --run-dir runs/a --allow changes", train, 80).succeed()
    assert numbers(r"step (\d+)", resumed) == [60, 70, 80]
    _, newest = sorted(launch.folder.glob("runs/a/checkpoints/*.pt"))
    bias = torch.load(newest, weights_only=True)["state"]["model"]["bias"]
    assert json.loads(launch.start(sys.executable, load).succeed().stdout) == bias.tolist()


@pytest.mark.soak
def test_the_streaming_guide_reads_every_sample_in_each_epoch(launch):
    make_shards, train = copy_scripts(launch, "docs/how-to/stream-data.md")
    launch.start(sys.executable, make_shards).succeed()
    assert numbers(r"(\d+) samples", launch(FLAGS, train).succeed()) == [1080, 2160, 3240]


@pytest.mark.soak
def test_the_exact_mode_guide_prints_one_hash_for_any_number_of_workers(launch):
    (script,) = copy_scripts(launch, "docs/how-to/get-identical-results.md")
    alone, three = launch.start(sys.executable, script).succeed(), launch(THREE_WORKERS, script).succeed()
    assert last_word(three) == last_word(alone) and re.fullmatch("[0-9a-f]{64}", last_word(three))


@pytest.mark.soak
def test_the_growing_batch_guide_scales_the_batch_and_the_rate(launch):
    job = launch(THREE_WORKERS, copy_scripts(launch, "docs/how-to/grow-the-batch.md")[0]).succeed()
    assert numbers(r"(\d+) samples", job) == [192] * 16
    rates = [row[6] for event in job.events("steps") for row in event["steps"]]
    assert rates[:5] == pytest.approx([0.15, 0.2, 0.25, 0.3, 0.3])


@pytest.mark.soak
def test_the_growing_batch_guide_ramps_the_batch(launch):
    job = launch(THREE_WORKERS, copy_scripts(launch, "docs/how-to/grow-the-batch.md")[1]).succeed()
    assert numbers(r"(\d+) samples", job) == [*range(32, 256, 32), *[256] * 8, 128]
    assert set(numbers(r" of (\d+):", job)) == {16}


@pytest.mark.soak
def test_the_data_loader_guide_balances_classes_and_keeps_to_its_budget(launch):
    weighted, budget = copy_scripts(launch, "docs/how-to/use-a-data-loader.md")
    assert numbers(r"(\d+)% of", launch(FLAGS, weighted).succeed()) == pytest.approx([50, 50], abs=15)
    job = launch(FLAGS, budget).succeed()
    assert sum(numbers(r"(\d+) sentences", job)) == 2000
    assert max(numbers(r"(\d+) tokens", job)) <= 4 * 512
    assert numbers(r"loss (\S+)", job)[-1] < 0.5


@pytest.mark.soak
def test_the_rebatching_guide_has_the_losses_of_plain_steps(launch):
    (script,) = copy_scripts(launch, "docs/how-to/rebatch.md")
    rebatched = numbers(r"loss (\S+)", launch(THREE_WORKERS, script).succeed())
    script.write_text(script.read_text().replace(", lengths=lengths", ""))
    plain = numbers(r"loss (\S+)", launch.start(sys.executable, script).succeed())
    assert len(plain) == 8 and rebatched == pytest.approx(plain, abs=2e-4)


PACED = """
import runpy, reknit, torch
from reknit.training import failpoints
init, (folder, pause_s, *sys.argv) = reknit.init, sys.argv[1:]
def exactly(**options):
    reknit.init = init
    return reknit.init(**options | {"exact": True, "checkpoint_dir": folder})
reknit.init = exactly
failpoints.handlers.append(lambda point, _: point == "commit" and time.sleep(float(pause_s)))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.soak
@pytest.mark.parametrize(
    ("source", "index", "pause_s"),
    [
        ("examples/dcgan.py", None, 0.05),
        ("docs/how-to/take-several-passes.md", 0, 0.1),
        ("docs/how-to/take-several-passes.md", 1, 0.15),
        ("docs/how-to/train-in-stages.md", 0, 0.15),
        ("docs/how-to/log-metrics.md", 1, 0.15),
        ("docs/how-to/evaluate.md", 1, 0.25),
        ("docs/how-to/use-a-data-loader.md", 0, 0.15),
        ("docs/how-to/use-a-data-loader.md", 1, 0.1),
        ("docs/how-to/grow-the-batch.md", 1, 0.6),
        ("docs/how-to/keep-roll-back-and-export.md", 0, 0.15),
    ],
)
def test_a_recipe_ends_on_the_same_bits_under_random_kills(launch, source, index, pause_s):
    script = [ROOT / source, "--steps=100"] if index is None else [copy_scripts(launch, source)[index]]
    alone = launch.start(sys.executable, launch.script(PACED), "alone", 0, *script).succeed()
    job = launch(f"{THREE_WORKERS} --chaos kill --chaos-every 1s", PACED, "killed", pause_s, *script).succeed()
    assert len(job.events("worker_lost")) >= 2 and not alone.warnings + job.warnings
    expected, actual = (checksum(reknit.load_checkpoint(launch.folder / name)) for name in ("alone", "killed"))
    assert actual == expected
    printed = {line.partition("] ")[2] for line in job.stdout.splitlines()}
    assert bool(printed) == bool(alone.stdout) and printed <= set(alone.stdout.splitlines())


@pytest.mark.parametrize("page", ["python-api.md", "elastic-rules.md"])
def test_the_scripts_in_the_reference_print_what_their_last_comment_says(launch, page):
    (script,) = copy_scripts(launch, f"docs/reference/{page}")
    expected = script.read_text().rpartition("# ")[2]
    assert launch.start(sys.executable, script).succeed().stdout.endswith(expected)


@on_every_device_at_length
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
