"""A resume with another recipe is refused, and with `allow={"changes"}` the changes take effect or are refused."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.resuming import DATA, small_model, warnings_in
from support.small_job import Script, steps_in
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset

import reknit
from reknit import CheckpointError, UsageError
from reknit.recipe import command_of, compare_commands, parse_allow
from reknit.training.process import client

ALLOW = {"allow": {"changes"}}
FORMAT_2 = Path(__file__).parents[2] / "support/formats/checkpoint/2/indexed"


@pytest.fixture
def command(monkeypatch):
    def given_as(text):
        monkeypatch.setattr(client, "own_command", lambda: command_of("train.py", text.split()))

    return given_as


def adamw(parameters, rate=0.1, **settings):
    return torch.optim.AdamW(parameters, rate, **settings)


def train(folder, steps, *, optimizer=adamw, schedule=None, below=None, frozen=False, hook=None, **init):
    """Returns the optimizer's settings in each step that was trained, and the model."""
    job, model, seen = reknit.init(checkpoint_dir=folder, **init), small_model()["model"], []
    model[0].requires_grad_(not frozen)
    parts = {"model": model, "optimizer": optimizer(model.parameters())}
    parts |= {"scheduler": schedule(parts["optimizer"])} if schedule else {}
    job.track(**parts | {"scheduler": {}} | parts["scheduler"].parts if schedule is InTurn else parts)
    if hook:
        job.on_resume(lambda: hook(parts["optimizer"].param_groups[0]))
    for step in job.steps(DATA, global_batch_size=4, micro_batch_size=4, max_steps=steps):
        for x in step:
            step.backward(model(x).square().mean())
        group = parts["optimizer"].param_groups[0]
        seen.append({key: each for key, each in group.items() if key != "params"})
        parts["optimizer"].step()
        if schedule:
            parts["scheduler"].step(*[1.0] * isinstance(parts["scheduler"], lr_scheduler.ReduceLROnPlateau))
        if below and below(group, step.number) == "break":
            break
    return seen, model


def rates(*arguments, **options):
    return [each["lr"] for each in train(*arguments, **options)[0]]


def test_another_command_is_refused_with_the_difference_and_both_ways_on(tmp_path, command):
    command("--smoothing 0 --hub_token hf_first")
    train(tmp_path, 2)
    command("--smoothing 0 --hub_token hf_second")
    assert len(rates(tmp_path, 3)) == 1
    command("--smoothing 0.3 --hub_token hf_second")
    with pytest.raises(
        UsageError, match=r"`--smoothing 0.3` in place of `--smoothing 0`.*another folder.*--allow changes"
    ):
        train(tmp_path, 5)
    assert steps_in(tmp_path) == [2, 3]
    assert len(rates(tmp_path, 5, **ALLOW)) == 2
    assert len(rates(tmp_path, 6)) == 1, "the new command is the run's from now on"
    assert not [path for path in tmp_path.glob("*.pt") if b"hf_" in path.read_bytes()]


WORDS = st.lists(st.sampled_from(["--lr", "0.1", "0.2", "a=1", "-x", "two words", "\udcff", "x" * 300, "x" * 301]))


@settings(derandomize=True)
@given(WORDS, WORDS)
def test_commands_differ_exactly_if_their_words_do(first, second):
    own, other = command_of("/a/train.py", first), command_of("b/train.py", second)
    assert bool(compare_commands(own, other).encode()) == (first != second)


def test_what_may_be_allowed_is_one_word_or_several():
    assert parse_allow("changes") == parse_allow([" changes,", "changes"]) == {"changes"}
    for wrong in ("change", True, ["changes", None]):
        with pytest.raises(UsageError, match="Choose from: changes"):
            reknit.init(allow=wrong)


class Computed:
    def __init__(self, sample):
        self._sample = sample

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self._sample(index)


@dataclasses.dataclass
class Example:
    text: str
    label: int


class Image:
    def __init__(self, value):
        self._pixels = lambda: np.full((2, 2), value)

    @property
    def __array_interface__(self):
        self._kept = self._pixels()
        return self._kept.__array_interface__


DATASETS = {
    "every label": lambda changed: Computed(lambda at: (at, (at + changed) % 2)),
    "one label": lambda changed: TensorDataset(torch.arange(64), (torch.arange(64) == 13) * changed),
    "one target": lambda changed: TensorDataset(torch.ones(64) + 0.01 * (torch.arange(64) == 13) * changed),
    "every target": lambda changed: Computed(lambda at: (at, at + 0.01 * changed)),
    "one row of a list": lambda changed: [(at, changed * (at == 13)) for at in range(64)],
    "a text before a slash": lambda changed: Computed(lambda at: {"id": at, "text": f"{changed} and/or"}),
    "an object's field": lambda changed: Computed(lambda at: Example(str(at), changed)),
    "an image": lambda changed: Computed(lambda at: (at, Image(changed))),
    "the folder of shards": lambda changed: reknit.Shards([f"{changed}/0.tar", f"{changed}/1.tar"], list),
}


@pytest.mark.parametrize("kind", DATASETS)
def test_other_data_is_refused(tmp_path, kind):
    def read(steps, changed, **init):
        batch = {"global_batch_size": 2, "micro_batch_size": 2, "collate_fn": len, "max_steps": steps}
        job = reknit.init(checkpoint_dir=tmp_path, **init)
        return [list(step) for step in job.steps(DATASETS[kind](changed), **batch)]

    assert len(read(1, 0)) == len(read(2, 0)) == 1
    with pytest.raises(UsageError, match="the data has changed"):
        read(3, 1)
    assert len(read(3, 1, **ALLOW)) == 1


SCHEDULES = {
    "cosine": lambda steps: lambda each: lr_scheduler.CosineAnnealingLR(each, steps),
    "lambda": lambda steps: lambda each: lr_scheduler.LambdaLR(each, lambda at: 1 - at / steps),
    "milestones": lambda steps: lambda each: lr_scheduler.MultiStepLR(each, [steps // 2]),
    "one cycle": lambda steps: lambda each: lr_scheduler.OneCycleLR(each, steps / 100, total_steps=steps + 1),
    "sequential": lambda steps: (
        lambda each: lr_scheduler.SequentialLR(
            each, [lr_scheduler.LinearLR(each), lr_scheduler.CosineAnnealingLR(each, steps)], [2]
        )
    ),
    "chained": lambda steps: (
        lambda each: lr_scheduler.ChainedScheduler(
            [lr_scheduler.ExponentialLR(each, 1 - 1 / steps), lr_scheduler.StepLR(each, 3)]
        )
    ),
    "another class": lambda steps: (
        lambda each: (lr_scheduler.StepLR if steps > 4 else lr_scheduler.CosineAnnealingLR)(each, 3)
    ),
    "none": lambda steps: None,
}


@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_new_rate_and_schedule_go_on_as_if_they_had_always_been(tmp_path, capsys, kind):
    new = {"optimizer": lambda each: adamw(each, 0.02, weight_decay=0.3), "schedule": SCHEDULES[kind](10)}
    train(tmp_path, 4, schedule=SCHEDULES[kind](4))
    with pytest.raises(UsageError, match="another recipe"):
        train(tmp_path, 8, **new)
    expected = train(None, 10, **new)[0]
    assert train(tmp_path, 8, **new, **ALLOW)[0] + train(tmp_path, 10, **new)[0] == expected[4:]
    assert warnings_in(capsys) == []


def halve(group, number):
    group["lr"] /= 2


class InTurn:
    """A warm-up and then a decay, which the loop steps one after the other."""

    def __init__(self, optimizer):
        self.warm_up = lr_scheduler.LambdaLR(optimizer, lambda at: min(1, (at + 1) / 2))
        self.decay = lr_scheduler.ExponentialLR(optimizer, 0.5)
        self.parts = {"warm_up": self.warm_up, "decay": self.decay}

    def step(self):
        (self.warm_up if self.warm_up.last_epoch < 1 else self.decay).step()


class LikeTimm:
    def __init__(self, optimizer):
        self.optimizer, self.base_values, self.done = optimizer, [optimizer.param_groups[0]["lr"]], 0

    def step(self):
        self.done += 1
        self.optimizer.param_groups[0]["lr"] = self.base_values[0] / (1 + self.done)

    def state_dict(self):
        return {"base_values": self.base_values, "done": self.done}

    def load_state_dict(self, state):
        vars(self).update(state)


class Wrapped(torch.optim.Optimizer):
    """As Accelerate's optimizer is."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    param_groups = property(lambda self: self.optimizer.param_groups)
    state = property(lambda self: self.optimizer.state)
    _opt_called = True


def after_an_earlier_loop(parameters, rate=0.1):
    return adamw([{"params": parameters, "initial_lr": 1.0}], rate)


LOWERINGS = {
    "by hand": {"below": halve},
    "on a plateau": {"schedule": lambda each: lr_scheduler.ReduceLROnPlateau(each, patience=0)},
    "by hand and by a scheduler": {"below": halve, "schedule": lambda each: lr_scheduler.ExponentialLR(each, 0.9)},
    "by two schedulers in turn": {"schedule": InTurn},
    "by a scheduler that is not torch's": {"schedule": LikeTimm},
    "through a wrapper": {"schedule": lambda each: lr_scheduler.LambdaLR(Wrapped(each), lambda at: 1 / (1 + at))},
    "after an earlier loop": {
        "optimizer": after_an_earlier_loop,
        "schedule": lambda each: lr_scheduler.StepLR(each, 2),
    },
}


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize("kind", LOWERINGS)
def test_a_rate_that_the_job_has_lowered_keeps_its_share_of_the_new_one(tmp_path, command, kind, rate):
    command("old")
    train(tmp_path, 3, **(old := LOWERINGS[kind]))
    command("new")
    new = old | {"optimizer": lambda each: old.get("optimizer", adamw)(each, rate)}
    assert rates(tmp_path, 6, **new, **ALLOW) == pytest.approx(rates(None, 6, **new)[3:])


def test_a_new_schedule_is_refused_if_the_loop_has_had_a_hand_in_the_rate(tmp_path):
    train(tmp_path, 3, below=halve, schedule=SCHEDULES["cosine"](4))
    with pytest.raises(UsageError, match=r"scheduler\.T_max has changed in a way that has no plain meaning"):
        train(tmp_path, 5, below=halve, schedule=SCHEDULES["cosine"](8), **ALLOW)


class KeepsItsNoise(Computed):
    def __init__(self):
        self.noise, self.is_loaded = {}, [False] * 64

    def __getitem__(self, index):
        self.is_loaded[index] = True
        return index, self.noise.setdefault(index, np.random.default_rng().random())


class Records(Computed):
    def __init__(self, root):
        super().__init__(int)
        self.records = [{"image": f"/{root}/{at}.png"} for at in range(64)]


SAME_DATASETS = {
    "rounded otherwise": lambda launch: TensorDataset(torch.linspace(1, 2, 64).mul(1 + 2e-7 * launch)),
    "with noise that it keeps": lambda launch: KeepsItsNoise(),
    "in another folder": Records,
}


@pytest.mark.parametrize("kind", SAME_DATASETS)
def test_the_same_data_resumes(tmp_path, kind):
    for launch in (0, 1):
        job, data = reknit.init(checkpoint_dir=tmp_path), SAME_DATASETS[kind](launch)
        batch = {"global_batch_size": 16, "micro_batch_size": 16, "collate_fn": len}
        trained = [list(step) for steps in (2, 1 + launch) for step in job.steps(data, max_steps=steps, **batch)]
    assert len(trained) == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"optimizer": lambda each: torch.optim.SGD(each, 0.1)}, "optimizer is SGD, and was AdamW"),
        ({"optimizer": lambda each: adamw(each, amsgrad=True)}, r"\['amsgrad'\] has changed .*job.on_resume"),
        ({"optimizer": lambda each: adamw(each, 0.5), "steps": 2}, "cannot take effect, since loop 1 was complete"),
    ],
)
def test_what_cannot_take_effect_is_refused_even_if_changes_are_allowed(tmp_path, change, words):
    train(tmp_path, 2)
    with pytest.raises(UsageError, match=words):
        train(tmp_path, **{"steps": 4} | change, **ALLOW)


def test_an_on_resume_function_allows_other_settings_and_has_the_last_word(tmp_path):
    train(tmp_path, 2)
    new = {"optimizer": lambda each: adamw(each, 0.5, weight_decay=0.3), "hook": lambda group: group.update(lr=0.7)}
    assert [(each["lr"], each["weight_decay"]) for each in train(tmp_path, 3, **new)[0]] == [(0.7, 0.3)]


@pytest.mark.parametrize("optimizer", [adamw, lambda each: adamw([one for one in each if one.requires_grad])])
def test_unfrozen_layers_train(tmp_path, optimizer):
    _, before = train(tmp_path, 2, frozen=True, optimizer=optimizer)
    with pytest.raises(UsageError, match=r"model\.0\.bias \(and 1 more\) is no longer frozen"):
        train(tmp_path, 4, optimizer=optimizer)
    _, after = train(tmp_path, 4, optimizer=optimizer, **ALLOW)
    assert not after[0].weight.equal(before[0].weight)
    state = reknit.load_checkpoint(tmp_path)["optimizer"]["state"]
    assert {at: int(each["step"]) for at, each in state.items()} == {0: 2, 1: 2, 2: 4, 3: 4}


def test_a_raised_limit_takes_effect_and_the_same_one_trains_no_further(tmp_path, command):
    def until(limit, **init):
        command(f"limit={limit}")
        return len(rates(tmp_path, None, below=lambda _, number: number >= limit and "break", **init))

    assert [until(3), until(3, **ALLOW), until(5, **ALLOW), until(5)] == [3, 0, 2, 0]


def test_a_checkpoint_without_a_recipe_resumes_as_it_did(tmp_path, capsys, command):
    command("any=thing")
    shutil.copytree(FORMAT_2, tmp_path, dirs_exist_ok=True)
    script = Script(tmp_path)
    script.optimizer.param_groups[0]["lr"] = 0.5
    torch.testing.assert_close(script.train(9).model.state_dict(), Script(None).train(9).model.state_dict())
    assert ["['lr'] is 0.5, and was 0.001" in line for line in warnings_in(capsys)] == [True]


def test_another_experiment_does_not_start_beside_a_named_checkpoint(tmp_path, command):
    command("seed=0")
    script = Script(tmp_path)
    script.train(1, lambda _: script.job.checkpoint("best"))
    next(tmp_path.glob("step-*")).unlink()
    command("seed=1")
    with pytest.raises(reknit.ReknitError, match=r"best\.step-000000001-v0\.pt is of a run with another recipe"):
        Script(tmp_path).train(1)
    assert [path.name for path in tmp_path.glob("*.pt*")] == ["best.step-000000001-v0.pt"]


@pytest.mark.parametrize("left", [0, 1])
def test_a_missing_file_of_an_earlier_loop_is_named_as_missing(tmp_path, left):
    Script(tmp_path, checkpoint_every=2).train(3).train(2)
    for path in sorted(tmp_path.glob("step-*"))[left:]:
        path.unlink()
    with pytest.raises(CheckpointError, match="the final checkpoint of loop 1 is missing"):
        Script(tmp_path).train(3)


def test_a_later_loop_is_not_taken_for_an_earlier_one_that_the_script_skips(tmp_path):
    Script(tmp_path).train(4).train(2)
    with pytest.raises(UsageError, match="Every launch must begin every loop"):
        Script(tmp_path).train(3)
