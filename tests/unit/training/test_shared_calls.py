"""`run_on_lead`, `checkpoint`, `end_loop` and `on_resume` in a world of one."""

import errno
import itertools
import math
import random
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from support.resuming import DATA, small_model, warnings_in
from support.small_job import Script, steps_in
from torch.optim import lr_scheduler

import reknit
from reknit import UsageError
from reknit.training.rounds import outputs
from reknit.training.step import calls

FORMAT_1 = Path(__file__).parents[2] / "support/formats/checkpoint/1/indexed"


def test_the_result_of_run_on_lead_is_returned_and_training_does_not_notice():
    script, results = Script(None), []

    def fn():
        script.model.eval()
        return {"draw": random.random(), "noise": torch.rand(2)}

    script.train(3, lambda number: results.append(script.job.run_on_lead(fn)))
    assert [list(each) for each in results] == [["draw", "noise"]] * 3
    assert script.equals(Script(None).train(3))
    assert script.job.run_on_lead(lambda: Path("after")) == Path("after")


class Refused(Exception):
    def __init__(self, status, *, connection):
        super().__init__(f"status {status}")
        self.status, self.connection = status, connection


@pytest.mark.parametrize(
    "error",
    [
        FileNotFoundError(errno.ENOENT, "No such file", "model.pt"),
        KeyError("absent"),
        Refused(503, connection=object()),
        subprocess.CalledProcessError(3, ["upload", "it"]),
        ValueError(Path("of a type that cannot travel")),
    ],
)
def test_another_member_gets_an_error_that_is_caught_and_reads_alike(error):
    rebuilt = calls._rebuild("a test", **outputs.unpack(outputs.pack(calls._describe(error), "a test")))
    assert (type(rebuilt), str(rebuilt)) == (type(error), str(error))
    assert all(getattr(rebuilt, name, None) == getattr(error, name, None) for name in ("errno", "status"))


def test_only_an_error_class_that_is_there_already_is_rebuilt():
    kinds = [("antigravity", "geohash"), ("subprocess", "Popen"), ("builtins", "LookupError")]
    assert type(calls._rebuild("a test", kinds, ("true",), {}, "")) is LookupError


@pytest.mark.parametrize(
    ("fn", "kind", "complaint"),
    [
        (lambda script: 1 / 0, ZeroDivisionError, "division"),
        (lambda script: script.state.update(url="x"), UsageError, r"changed the tracked state\['url'\]"),
        (lambda script: script.job.checkpoint(), UsageError, "inside job.run_on_lead"),
        (lambda script: script.job.predict([1], abs, micro_batch_size=1), UsageError, "inside job.run_on_lead"),
        (lambda script: script, UsageError, "cannot be sent"),
    ],
)
def test_an_error_in_run_on_lead_can_be_caught(fn, kind, complaint):
    script = Script(None)

    def below(number):
        with pytest.raises(kind, match=complaint):
            script.job.run_on_lead(lambda: fn(script))
        script.state.pop("url", None)

    assert script.train(2, below).trained == [1, 2]


@pytest.mark.parametrize("call", [lambda job: job.checkpoint(), lambda job: job.end_loop()])
def test_calls_about_the_steps_end_belong_below_the_inner_loop(call):
    job = reknit.init()
    with pytest.raises(UsageError, match="outside the loop"):
        call(job)
    with pytest.raises(UsageError, match="above the inner loop"):
        for _ in job.steps(DATA, global_batch_size=4, micro_batch_size=4):
            call(job)


def test_run_on_lead_is_refused_before_the_loop():
    with pytest.raises(UsageError, match="before the loop"):
        reknit.init().run_on_lead(list)


def test_a_checkpoint_has_the_state_at_the_end_of_its_step_and_is_there_before_the_next(tmp_path):
    script, seen = Script(tmp_path), []

    def below(number):
        seen.append(steps_in(tmp_path))
        if number in (2, 4):
            script.job.checkpoint("best")
            script.job.checkpoint()
            script.state["best"] = number

    script.train(5, below)
    assert seen == [[], [], [2], [2], [2, 4]]
    best = reknit.load_checkpoint(tmp_path, name="best")
    assert best["state"]["best"] == 4 and len(list(tmp_path.glob("best*"))) == 1
    torch.testing.assert_close(best["model"], Script(None).train(4).model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("by_break", [False, True])
def test_a_checkpoint_in_the_step_that_ends_the_loop_says_that_it_has_ended(tmp_path, by_break):
    script = Script(tmp_path)

    def below(number):
        if number == 3:
            script.job.checkpoint("last"), script.job.checkpoint()
            return "break" if by_break else script.job.end_loop()
        return None

    assert script.train(9, below).trained == [1, 2, 3]
    assert steps_in(tmp_path) == [3] and reknit.load_checkpoint(tmp_path, "last")["state"] == script.state
    assert Script(tmp_path).train(9).trained == []


def test_end_loop_works_through_any_wrapper(tmp_path, capsys):
    job = reknit.init(checkpoint_dir=tmp_path)
    wrapped = zip(itertools.count(), job.steps(DATA, global_batch_size=4, micro_batch_size=4))
    for index, step in wrapped:
        list(step)
        if index == 2:
            job.end_loop()
    assert steps_in(tmp_path) == [3] and warnings_in(capsys) == []


def test_without_a_folder_checkpoint_warns(capsys):
    script = Script(None)
    script.train(2, lambda number: script.job.checkpoint("best"))
    assert ["saves nothing" in line for line in warnings_in(capsys)] == [True]


def train(folder, steps, rate=0.1, hook=None, schedule=lr_scheduler.CosineAnnealingLR, before=lambda job: None):
    job, parts, rates = reknit.init(checkpoint_dir=folder), small_model(), []
    parts["optimizer"] = optimizer = torch.optim.AdamW(parts["model"].parameters(), rate)
    parts["scheduler"] = scheduler = schedule(optimizer, steps)
    job.track(**parts)
    if hook:
        job.on_resume(lambda: hook(optimizer, scheduler))
    before(job)
    for step in job.steps(DATA, global_batch_size=4, micro_batch_size=4, max_steps=steps):
        for x in step:
            step.backward(parts["model"](x).square().mean())
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


def cosine(rate, steps):
    def hook(optimizer, scheduler):
        scheduler.T_max, scheduler.base_lrs = steps, [rate]
        optimizer.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * scheduler.last_epoch / steps)) / 2

    return hook


def test_on_resume_sets_a_new_schedule_and_runs_only_after_a_load(tmp_path, capsys):
    assert train(tmp_path, 4, hook=lambda *_: 1 / 0) == train(None, 4)
    assert train(tmp_path, 8, 0.02, cosine(0.02, 8)) == pytest.approx(train(None, 8, 0.02)[4:])
    assert train(tmp_path, 12, 0.02, cosine(0.02, 12)) == pytest.approx(train(None, 12, 0.02)[8:])
    assert warnings_in(capsys) == []


def test_a_checkpoint_of_format_1_is_compared_too(tmp_path, capsys):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    script = Script(tmp_path)
    script.optimizer.param_groups[0]["weight_decay"] = 0.5
    script.train(8)
    assert ["['weight_decay'] is 0.5, and was 0.01" in line for line in warnings_in(capsys)] == [True]


def test_a_hook_that_is_not_idempotent_is_refused(tmp_path):
    def halve(optimizer, scheduler):
        optimizer.param_groups[0]["weight_decay"] /= 2

    train(tmp_path, 2)
    with pytest.raises(UsageError, match="changes optimizer again when it is called a second time"):
        train(tmp_path, 4, hook=halve)
    assert steps_in(tmp_path) == [2]


def test_an_evaluation_before_the_loop_scores_the_same_in_a_resumed_job(tmp_path, capsys):
    scores = []
    for steps in (2, 4):
        job, parts = reknit.init(checkpoint_dir=tmp_path), small_model()
        job.track(**parts)
        scores.append(job.evaluate(DATA, lambda x, model=parts["model"]: {"mean": model(x).mean()}, micro_batch_size=8))
        for step in job.steps(DATA, global_batch_size=8, micro_batch_size=8, max_steps=steps):
            for x in step:
                step.backward(parts["model"](x).mean())
            parts["optimizer"].step()
    assert scores[0] == scores[1] and warnings_in(capsys) == []
