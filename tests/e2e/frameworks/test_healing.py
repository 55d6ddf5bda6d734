"""Trainers and Lightning in real jobs with real faults, against an undisturbed run under plain Python."""

import csv
import re

import pytest
import torch
from support.devices import on_the_stand_in
from support.jobs import fault
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from reknit import cli

KINDS = ["trainer", "seq2seq", "sft", "dpo", "sentences"]
THREE = {"reference_world_size": 3}


def preloading(*modules):
    return f"--preload {','.join(modules)}"


TRAINERS = preloading(
    "reknit.transformers", "hf_trainers", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer", "sentence_transformers"
)
LIGHTNING = preloading("lit", "torch.utils.tensorboard")


def assert_same(result, expected):
    torch.testing.assert_close(result.pop("weights"), expected.pop("weights"), rtol=0, atol=0)
    assert result == expected


def scalars(folders):
    """As TensorBoard shows them, without timings. Each launch runs, and so logs, the evaluation after training."""
    (folder,) = folders
    board = EventAccumulator(str(folder)).Reload()
    tags = [tag for tag in board.Tags()["scalars"] if not tag.endswith(("runtime", "second", "time", "hp_metric"))]
    points = {tag: [(each.step, each.value) for each in board.Scalars(tag)] for tag in tags}
    last = max(step for each in points.values() for step, _ in each)
    return {
        tag: ([point for point in each if point[0] < last], {point for point in each if point[0] == last})
        for tag, each in points.items()
    }


def stop_when_fired(job, number):
    job.marks(f"fired{number}")
    assert cli.main(["stop", str(job.folder / "run")]) == 0
    assert job.wait() == 0, job.stderr


def kills(first):
    return [
        fault("kill", "forward", first + 1, rank=1),
        fault("kill", "evaluation", first + 2, lead=True),
        fault("kill", "export", first + 6, lead=True),
    ]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("kinds", "faults"),
    [
        pytest.param(KINDS, [*kills(0)[1:], kills(100)[1], kills(200)[0], kills(300)[2], kills(400)[1]], id="all"),
        *(pytest.param([kind], kills(0), id=kind, marks=pytest.mark.soak) for kind in KINDS),
    ],
)
def test_trainers_heal_and_resume_at_another_size(run, run_elsewhere, kinds, faults):
    expected = run_elsewhere.alone("with_trainers", kinds=kinds, init=THREE)
    pause = fault("await a pause", "before step", 100 * len(kinds) - 93, lead=True)
    first = run("with_trainers", 3, TRAINERS, [*faults, pause], kinds=kinds)
    stop_when_fired(first, len(faults))
    second = run("with_trainers", 2, TRAINERS, kinds=kinds).succeed()
    assert [cause for cause, _ in second.failures()] == ["killed"] * len(faults)
    assert not first.warnings + second.warnings
    for kind in kinds:
        assert_same(second.result[kind], expected.succeed().result[kind])
        assert scalars(run.folder.glob(f"{kind}/runs/*")) == scalars(expected.folder.glob(f"{kind}/runs/*"))
        saved = ({path.name for path in each.folder.glob(f"{kind}/checkpoint-*")} for each in (run, expected))
        assert next(saved) == next(saved)


def rows(folder):
    (file,) = folder.glob("csv/*/metrics.csv")
    with file.open() as lines:
        return list(csv.DictReader(lines))


def test_lightning_heals_and_resumes_at_another_size(run, run_elsewhere):
    expected = run_elsewhere.alone("with_lightning", init=THREE)
    faults = [
        fault("kill", "forward", 2, rank=1),
        fault("kill", "evaluation", 5, lead=True),
        fault("kill", "unlogged", 7, lead=True),
        fault("kill", "export", 10, lead=True),
        fault("await a pause", "before step", 17, lead=True),
    ]
    first = run("with_lightning", 3, LIGHTNING, faults)
    stop_when_fired(first, 4)
    assert len(list(run.folder.glob("promoted-*"))) == 3
    second = run("with_lightning", 2, LIGHTNING, [fault("kill", "forward", 19, lead=True)]).succeed()
    assert not first.warnings + second.warnings
    assert [cause for cause, _ in second.failures()] == ["killed"] * 5
    assert_same(second.result, expected.succeed().result)
    assert rows(run.folder) == rows(expected.folder)
    assert scalars(run.folder.glob("board/*")) == scalars(expected.folder.glob("board/*"))
    saved = ({path.name for path in each.folder.glob("csv/*/checkpoints/*")} for each in (run, expected))
    assert next(saved) == next(saved)
    assert (run.folder / "prepared").read_text().split() == ["fit", "fit", "fit", "fit", "test"]


def test_the_audit_names_a_callbacks_attribute_that_made_the_weights_differ(run):
    script = """
        import lightning as L
        from lit import Classifier, trainer_in
        from reknit.lightning import ReknitStrategy
        class Shrinks(L.Callback):
            def on_before_optimizer_step(self, trainer, module, optimizer):
                self.factor = 0.5 if trainer.is_global_zero else 1.0
                module.layers[0].weight.grad.mul_(self.factor)
        trainer_in(".", [Shrinks()], strategy=ReknitStrategy()).fit(Classifier())
    """
    job = run(script, 2, LIGHTNING)
    assert job.wait() and re.search(r"So does \S*Shrinks\S*\.factor, which may be the cause", job.stderr)


@pytest.mark.soak
def test_a_lead_that_is_killed_after_training_costs_nothing(run, run_elsewhere):
    expected = run_elsewhere.alone("with_trainers", kinds=["trainer"], init=THREE)
    job = run("with_trainers", 3, TRAINERS, [fault("kill", "after trainer", lead=True)], kinds=["trainer"]).succeed()
    assert_same(job.result["trainer"], expected.succeed().result["trainer"])


@pytest.mark.soak
@pytest.mark.parametrize("script", ["with_trainers", "with_lightning"])
def test_a_job_below_its_minimum_finishes_the_step_and_serves_a_joiner(run, run_elsewhere, script):
    options = {"kinds": ["trainer"], "init": THREE, "arguments": {"dataloader_num_workers": 1, "eval_on_start": True}}
    expected = run_elsewhere.alone(script, **options)
    faults = [fault("kill", "forward" if script == "with_lightning" else "count", step, rank=1) for step in (2, 5, 7)]
    job = run(script, 2, "--min-workers 2", faults, **options).succeed()
    assert_same(*(each.result.get("trainer", each.result) for each in (job, expected.succeed())))


OWN_GPU = """
import importlib
importlib.import_module("reknit.transformers")  # The launcher cannot see this one.
import torch
from faults import OPTIONS
from hf_trainers import build
{visible}
trainer = sys.modules["reknit.transformers"].heal(build("trainer", "out", samples=8, num_train_epochs=1))
trainer.train()
assert not isinstance(trainer.model_wrapped, torch.nn.DataParallel) and trainer.args.train_batch_size == 2
index = next(trainer.model.parameters()).device.index
print("trained on", os.environ["CUDA_VISIBLE_DEVICES"].split(",")[index], "of", torch.cuda.device_count())
"""


@on_the_stand_in
@pytest.mark.parametrize(
    ("line", "seen"), [("import reknit.transformers", 1), pytest.param("", 8, marks=pytest.mark.soak)]
)
def test_each_trainer_has_a_gpu_of_its_own(run, line, seen):
    job = run(OWN_GPU.format(visible=line), 2, preloading("hf_trainers", "transformers.trainer")).succeed()
    assert sorted(re.findall(r"trained on (\d) of (\d)", job.stdout)) == [("0", str(seen)), ("1", str(seen))]


@on_the_stand_in
def test_each_lightning_worker_has_a_gpu_of_its_own(run):
    script = """
        from lit import Classifier, trainer_in
        from reknit.lightning import ReknitStrategy
        class Telling(Classifier):
            def on_train_end(self):
                print("trained on", self.layers[0].weight.device)
        trainer_in(".", strategy=ReknitStrategy(), max_epochs=1).fit(Telling(samples=8))
    """
    assert sorted(re.findall(r"trained on (\S+)", run(script, 2, preloading("lit")).succeed().stdout)) == [
        "cuda:0",
        "cuda:1",
    ]


@pytest.mark.soak
@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("import reknit.transformers, hf_trainers; hf_trainers.build('trainer', 'out').train()", "trains without it"),
        ("import reknit.transformers, hf_trainers; hf_trainers.build('trainer', 'out', fsdp=True)", "with FSDP"),
        (
            "import hf_trainers; trainer = hf_trainers.build('trainer', 'out', use_cpu=True)\n"
            "from reknit.transformers import heal; heal(trainer)",
            "import reknit.transformers before it",
        ),
    ],
)
def test_a_script_that_would_train_wrongly_is_told_why(run, script, words):
    job = run(script, 2, preloading("hf_trainers"))
    assert job.wait() and words in job.stderr


@pytest.mark.soak
def test_one_worker_prepares_the_data_first_even_if_it_is_killed_at_that(run):
    script = """
        import reknit.transformers, hf_trainers
        trainer = hf_trainers.build("trainer", "out", samples=8)
        with trainer.args.main_process_first():
            if not Path("cache").exists():
                Path("busy").mkdir()  # This raises if another worker is here too.
                time.sleep(1)
                Path("busy").rmdir()
                if not Path("killed").exists():
                    mark("killed")
                    os.kill(os.getpid(), signal.SIGKILL)
                mark("cache")
        reknit.transformers.heal(trainer).train()
    """
    assert [cause for cause, _ in run(script, 3, TRAINERS).succeed().failures()] == ["killed"]


@pytest.mark.parametrize(
    ("kind", "shard"),
    [
        ("trainer", "model"),
        pytest.param("trainer", "optimizer", marks=pytest.mark.soak),
        *(pytest.param(kind, "model", marks=pytest.mark.soak) for kind in KINDS[1:]),
    ],
)
def test_a_sharded_trainer_heals_and_saves_whole_checkpoints(run, run_elsewhere, kind, shard):
    expected = run_elsewhere.alone("with_trainers", kinds=[kind], init=THREE)
    flags = TRAINERS if kind != "trainer" else preloading("reknit.transformers", "hf_trainers", "transformers.trainer")
    job = run("with_trainers", 3, flags, kills(0), kinds=[kind], init={"shard": shard}).succeed()
    assert not job.warnings and job.events("sharded") and not job.events("resumed")
    assert_same(job.result[kind], expected.succeed().result[kind])
    for file in expected.folder.glob(f"{kind}/checkpoint-*/optimizer.pt"):
        own = run.folder / file.relative_to(expected.folder)
        torch.testing.assert_close(torch.load(own)["state"], torch.load(file)["state"], rtol=0, atol=0)


@pytest.mark.soak
@pytest.mark.parametrize("shard", ["model", "optimizer"])
def test_sharded_lightning_heals_and_saves_whole_checkpoints(run, run_elsewhere, shard):
    expected = run_elsewhere.alone("with_lightning", init=THREE)
    faults = [
        fault("kill", "forward", 2, rank=1),
        fault("kill", "evaluation", 5, lead=True),
        fault("kill", "export", 10),
    ]
    job = run("with_lightning", 3, LIGHTNING, faults, init={"shard": shard}).succeed()
    assert not job.warnings and job.events("sharded") and not job.events("resumed")
    assert_same(job.result, expected.succeed().result)
    assert rows(run.folder) == rows(expected.folder)
    own, theirs = (torch.load(each.folder / job.result["best"]) for each in (run, expected))
    for part in (lambda saved: saved["state_dict"], lambda saved: saved["optimizer_states"][0]["state"]):
        torch.testing.assert_close(part(own), part(theirs), rtol=0, atol=0)
