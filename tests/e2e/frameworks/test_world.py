"""What a framework's program sees of the job, in replacements and resumes too."""

import re

import pytest
import torch
from support.jobs import fault

TRAINER = "--preload reknit.transformers,transformers.trainer"
PROGRAM = """
    print("first line", os.environ["RANK"], os.environ["WORLD_SIZE"])
    import reknit.transformers, torch, transformers
    from faults import OPTIONS
    from like_ddp import Hurt
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = torch.nn.ModuleList(torch.nn.Linear(1, 1) for _ in range(2))
            self.heads[1].requires_grad_(False)
        def forward(self, x):
            for number, head in enumerate(self.heads):  # As `set_adapter` does.
                head.requires_grad_(number == int(x[0, 0]) % 2)
            return {"loss": sum(head(x / 9).square().mean() for head in self.heads)}
    class Faults(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            hurt(state.global_step + 1)
    hurt = Hurt().before_step
    torch.manual_seed(0)
    args = transformers.TrainingArguments(
        OPTIONS.get("out", f"out/{time.time_ns()}"), max_steps=8, save_steps=2, report_to=[], use_cpu=True
    )
    print("before heal", args.should_save, args.world_size)
    {line}
    model, rows = Model(), [{"x": torch.tensor([float(at)])} for at in range(48)]
    optimizers = torch.optim.SGD(model.parameters(), 0.01), None
    trainer = transformers.Trainer(model, args, train_dataset=rows, callbacks=[Faults()], optimizers=optimizers)
    reknit.transformers.heal(trainer, exact=True, **OPTIONS.get("init", {})).train()
    if args.should_save:
        torch.save(model.state_dict(), "result.pt")
"""


def program(line=""):
    return PROGRAM.replace("{line}", line)


def test_a_replacement_is_not_main_and_goes_on_in_the_same_folder(run, run_elsewhere):
    alone = program().replace('print("first line"', "# ")
    expected = run_elsewhere.alone(alone, init={"reference_world_size": 2})
    job = run(program(), 2, TRAINER, [fault("kill", "before step", 4, lead=True)]).succeed()
    assert sorted(re.findall(r"first line (.*)", job.stdout)) == ["0 2", "1 2", "1 2"]
    assert sorted(re.findall(r"before heal (.*)", job.stdout)) == ["False 2", "False 2", "True 2"]
    assert len({each.parent for each in run.folder.glob("out/*/checkpoint-*")}) == 1
    assert {each["total_steps"] for each in job.events("steps")} == {8} and not job.warnings
    torch.testing.assert_close(job.result, expected.succeed().result, rtol=0, atol=0)


def test_a_size_that_was_read_too_early_is_refused_once_and_earlier_folders_are_kept(run):
    (run.folder / "out/checkpoint-2").mkdir(parents=True)
    options = {"init": {"reference_world_size": 3}, "out": "out"}
    assert "it was told 1" in run(program(), 1, TRAINER, **options).end_with(1).stderr
    job = run(program(), 1, TRAINER, **options).succeed()
    assert "first line 0 3" in job.stdout and "before heal True 3" in job.stdout
    assert ["starts from step 1" in each for each in job.warnings] == [True]
    assert (run.folder / "out/earlier-run-1/checkpoint-2").exists()


@pytest.mark.soak
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("torch.distributed.is_initialized() and torch.distributed.get_world_size()", "asks torch.distributed"),
        ("from accelerate.utils import broadcast_object_list as send; send([1])", "calls broadcast_object_list"),
    ],
)
def test_a_question_that_would_get_a_wrong_answer_is_refused(run, line, words):
    assert re.search(f"{words}.*--allow local-collectives", run(program(line), 2, TRAINER).end_with(1).stderr)


@pytest.mark.soak
def test_a_log_folder_that_is_named_by_the_clock_stays_one(run):
    script = """
        import lightning as L, reknit.lightning
        from like_ddp import Hurt
        from lit import Classifier, trainer_in
        class Faults(L.Callback):
            def on_train_batch_start(self, trainer, *_):
                hurt(trainer.global_step + 1)
        hurt = Hurt().before_step
        trainer_in(f"out/{time.time_ns()}", [Faults()], strategy="reknit", accumulate_grad_batches=1).fit(Classifier())
    """
    everyone = [fault("kill", "before step", 15, rank=rank, together=True) for rank in range(2)]
    run(script, 2, "--preload lit", [fault("kill", "before step", 4, lead=True), *everyone]).succeed()
    (log,) = run.folder.glob("out/**/metrics.csv")
    assert {each.parents[1] for each in run.folder.glob("out/**/*.ckpt")} == {log.parent}


@pytest.mark.soak
def test_validation_data_that_is_split_by_hand_is_refused(run):
    script = """
        import reknit.lightning, torch
        from lit import Classifier, dataset, trainer_in
        class Split(Classifier):
            def val_dataloader(self):
                return torch.utils.data.DataLoader(list(dataset(10, 1))[self.global_rank :: 2], 4)
        trainer_in(".", strategy="reknit").fit(Split())
    """
    assert "different validation data" in run(script, 2, "--preload lit").end_with(1).stderr
