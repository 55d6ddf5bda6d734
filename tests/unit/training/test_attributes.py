"""State outside every `state_dict`: plain attributes travel, and forgotten objects get a warning."""

import contextlib
import copy
import dataclasses
from collections import deque

import numpy as np
import pytest
import torch
from support.resuming import assert_resumes_as_plain_pytorch, in_reknit, small_model, warnings_in, with_sgd
from torch import nn
from torch.optim import lr_scheduler

from reknit import UsageError


@dataclasses.dataclass
class Config:
    gain: float = 1.0


class Tempered(nn.Linear):
    def __init__(self, config):
        super().__init__(4, 4)
        self.config, self.scale, self.shifts, self.mask, self.act = config, 1.0, [0.0], torch.ones(4), torch.tanh
        self.register_buffer("offset", torch.zeros(4), persistent=False)
        self.table, self.gains, self.recent, self.bonus = [0.0] * 500, np.ones(2000), deque([0.0], 2), 0.5

    def forward(self, x):
        self.kept = y = super().forward(x)
        y = y * self.scale * self.config.gain * self.mask + sum(self.shifts) + self.offset
        y = y * self.gains.prod() + sum(self.table) + sum(self.recent) + getattr(self, "bonus", 0)
        return self.act(y) * getattr(self, "late", 1)


def build():
    config = Config()
    model = nn.Sequential(Tempered(config), Tempered(config))
    return with_sgd(model) | {"_config": config, "_shifts": model[0].shifts}


CHANGES = {
    "a number": lambda parts: setattr(parts["model"][0], "scale", parts["model"][0].scale * 0.8),
    "NumPy's": lambda parts: setattr(parts["model"][0], "scale", np.cos(parts["model"][0].scale)),
    "there and back": lambda parts: setattr(parts["model"][0], "scale", 3.0 - parts["model"][0].scale),
    "a new one": lambda parts: setattr(parts["model"][1], "late", 2),
    "a shared configuration": lambda parts: setattr(parts["_config"], "gain", parts["_config"].gain + 0.1),
    "a list, by another name": lambda parts: parts["_shifts"].append(0.1),
    "one item of a long list": lambda parts: parts["model"][0].table.__setitem__(333, 0.3),
    "one element of an array": lambda parts: parts["model"][0].gains[777:778].__imul__(0.9),
    "a deque": lambda parts: parts["model"][0].recent.append(parts["model"][0].recent[-1] + 0.1),
    "a deleted one": lambda parts: vars(parts["model"][0]).pop("bonus", None),
    "a method that was put back": lambda parts: vars(layer := parts["model"][0]).update(forward=layer.forward, scale=2),
    "a tensor in place": lambda parts: parts["model"][0].mask[:2].mul_(0.5),
    "a tensor through .data": lambda parts: parts["model"][0].mask.data.mul_(0.5),
    "a buffer that is not persistent": lambda parts: parts["model"][1].offset.add_(0.1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_attribute_that_the_loop_changes_is_resumed(change, tmp_path, capsys):
    assert_resumes_as_plain_pytorch(build, lambda parts, number: number % 3 and CHANGES[change](parts), tmp_path)
    assert warnings_in(capsys) == []


def test_one_that_only_the_top_of_the_script_sets_may_be_set_otherwise_for_a_resume(tmp_path):
    scales = iter([2.0, 3.0])

    def build_with_a_flag():
        parts = build()
        parts["model"][0].scale = next(scales)
        return parts

    assert in_reknit(build_with_a_flag, folder=tmp_path, stops=[3])["model"][0].scale == 3.0


def test_one_that_is_set_to_a_function_is_refused():
    with pytest.raises(UsageError, match=r"model\.0\.act has been set to a"):
        in_reknit(build, lambda parts, number: setattr(parts["model"][0], "act", torch.relu))


def test_one_that_cannot_be_stored_keeps_no_other_from_travelling(tmp_path):
    def below(parts, number):
        parts["model"][0].figure = object()
        parts["model"][0].scale *= 0.9

    assert_resumes_as_plain_pytorch(build, below, tmp_path)


def test_a_flag_stays_behind_with_the_hook_that_it_stands_for(tmp_path, capsys):
    class SetsItselfUp(nn.Sequential):
        is_set_up = False

        def forward(self, x):
            if not self.is_set_up:
                self[0].register_forward_hook(lambda module, inputs, output: 2 * output)
                self.is_set_up = True
            return super().forward(x)

    assert_resumes_as_plain_pytorch(lambda: with_sgd(SetsItselfUp(nn.Linear(4, 4))), lambda *_: None, tmp_path)
    assert warnings_in(capsys) == []


def test_a_wrapper_that_leaves_its_own_state_out_is_refused():
    class Lookahead:
        def __init__(self, inner):
            self.inner, self.step, self.zero_grad = inner, inner.step, inner.zero_grad
            self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict
            self.state = {each: {"slow": each.detach().clone()} for each in inner.param_groups[0]["params"]}

    def build():
        parts = small_model()
        return parts | {"optimizer": Lookahead(parts["optimizer"])}

    with pytest.raises(UsageError, match=r"optimizer.state_dict\(\) leaves out optimizer.state"):
        in_reknit(build)


def average(parts, number):
    for own, other in zip(parts["_copy"].parameters(), parts["model"].parameters(), strict=True):
        own.data.lerp_(other.data, 0.1)


class Holder:
    def __init__(self, module):
        self.state_dict, self.load_state_dict = module.state_dict, module.load_state_dict


@pytest.mark.parametrize(
    ("below", "tracking", "is_refused"),
    [
        (average, lambda copy: {}, 1),
        (average, lambda copy: {"ema": copy}, 0),
        (average, lambda copy: {"ema": Holder(copy)}, 0),
        (lambda *_: None, lambda copy: {}, 0),  # A teacher.
    ],
)
def test_a_copy_of_the_model(below, tracking, is_refused):
    def build():
        parts = small_model()
        twin = copy.deepcopy(parts["model"])
        return parts | {"_copy": twin, "_view": nn.Sequential(parts["model"])} | tracking(twin)

    refusal = pytest.raises(UsageError, match=r"follows the weights, as an EMA does.*--allow untracked")
    with refusal if is_refused else contextlib.nullcontext():
        in_reknit(build, below)


@pytest.mark.parametrize("name", ["scheduler", "_forgotten"])
@pytest.mark.parametrize(
    "make",
    [
        lr_scheduler.ReduceLROnPlateau,
        lambda each: lr_scheduler.SequentialLR(each, [lr_scheduler.LinearLR(each), lr_scheduler.StepLR(each, 1)], [2]),
    ],
)
def test_a_scheduler_of_any_kind_is_tracked_with_its_optimizer(make, name, tmp_path, capsys):
    def build():
        parts = small_model()
        return parts | {name: make(parts["optimizer"])}

    def below(parts, number):
        parts[name].step(*[1.0] * isinstance(parts[name], lr_scheduler.ReduceLROnPlateau))

    actual, expected = assert_resumes_as_plain_pytorch(build, below, tmp_path)
    assert actual[name].last_epoch == expected[name].last_epoch and warnings_in(capsys) == []
