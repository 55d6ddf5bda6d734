"""A model whose structure changes in the loop resumes as if it had never stopped, or the change is refused at once."""

import pytest
import torch
from support.resuming import assert_resumes_as_plain_pytorch, in_reknit, small_model, warnings_in, with_sgd
from torch import nn
from torch.nn.utils import parametrizations, prune

from reknit import UsageError


def widen(parts):
    first, last = parts["model"][::2]
    first.weight = nn.Parameter(torch.cat([first.weight, first.weight[:2] / 2]))
    first.bias = nn.Parameter(torch.cat([first.bias, first.bias[:2]]))
    last.weight.data = torch.cat([last.weight, last.weight[:, :2]], 1).detach()
    last.weight.grad = None
    start_over(parts)


def start_over(parts):
    parts["optimizer"].state.clear()
    parts["optimizer"].param_groups[0]["params"] = list(parts["model"].parameters())


def add_a_bias(parts):
    parts["model"][2].bias = nn.Parameter(torch.ones(4, dtype=torch.float64))
    parts["optimizer"].add_param_group({"params": [parts["model"][2].bias], "lr": 0.01})


def replace_the_head(parts):
    parts["model"][2] = nn.Linear(4, 7, dtype=torch.float64)
    nn.init.constant_(parts["model"][2].weight, 0.1), nn.init.zeros_(parts["model"][2].bias)
    start_over(parts)


def set_parameter(name, make):
    return lambda parts: (setattr(parts["model"][2], name, make(parts["model"])), start_over(parts))


def prune_first(parts):
    prune.l1_unstructured(parts["model"][0], "weight", 0.25)


def prune_all(parts):
    prune.global_unstructured([(each, "weight") for each in parts["model"][::2]], prune.L1Unstructured, amount=0.3)


CHANGES = {
    "pruning, twice": {2: prune_first, 4: prune_first},
    "pruning, made permanent": {2: prune_all, 5: lambda parts: prune.remove(parts["model"][0], "weight")},
    "wider layers": {3: widen},
    "a new head": {3: replace_the_head},
    "a parameter removed, then added": {2: set_parameter("bias", lambda model: None), 4: add_a_bias},
    "tied, then untied": {
        2: set_parameter("weight", lambda model: model[0].weight),
        5: set_parameter("weight", lambda model: nn.Parameter(model[0].weight.detach().clone())),
    },
    "a new buffer": {2: lambda parts: parts["model"].register_buffer("seen", torch.arange(3))},
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_can_be_repeated_is_resumed(change, tmp_path, capsys):
    def below(parts, number):
        CHANGES[change].get(number, id)(parts)

    assert_resumes_as_plain_pytorch(small_model, below, tmp_path)
    assert warnings_in(capsys) == []


REFUSED = {
    "an adapter": (lambda model: model.append(nn.Linear(4, 4).double()), "model.3 was added"),
    "a dropped layer": (lambda model: model.pop(2), "model.2 was removed"),
    "a parametrization": (lambda model: parametrizations.weight_norm(model[0]), "model.0 went from Linear to Param"),
    "spectral norm": (lambda model: nn.utils.spectral_norm(model[0]), "model.0 had a parameter replaced by a hook"),
}


@pytest.mark.parametrize("change", REFUSED)
def test_what_cannot_is_refused_in_its_step_and_leaves_a_checkpoint_that_resumes(change, tmp_path):
    (make, cause), steps = REFUSED[change], []

    def below(parts, number):
        steps.append(number)
        if number == 3:
            make(parts["model"])

    with pytest.raises(UsageError, match=f"{cause}.*Build the whole model before the loop"):
        in_reknit(small_model, below, folder=tmp_path, stops=[2])
    assert steps == [1, 2, 3]
    in_reknit(small_model, lambda parts, number: steps.append(number), folder=tmp_path)
    assert steps[3:] == [3, 4, 5, 6, 7, 8]


def test_a_job_that_nothing_will_ever_resume_only_gets_a_warning(capsys):
    in_reknit(small_model, lambda parts, number: parts["model"].append(nn.Linear(4, 4).double()))
    (warning,) = warnings_in(capsys)
    assert "could not be healed or resumed: model.3 was added" in warning


@pytest.mark.parametrize(
    ("change", "seen"),
    [
        (lambda model: model.__setitem__(1, nn.ReLU()), "model.1 was added, removed or replaced"),
        (
            lambda model: model[1].register_forward_hook(lambda *_: None),
            r"model.1 was given a hook \(test_structure.py:\d+\)",
        ),
        (lambda model: model[0].weight.register_hook(lambda grad: grad), "model.0 was given a hook"),
    ],
)
def test_code_that_is_put_in_is_refused_in_that_step(change, seen):
    steps = []
    with pytest.raises(UsageError, match=f"{seen}.*--allow untracked"):
        in_reknit(small_model, lambda parts, number: steps.append(number) or (number == 3 and change(parts["model"])))
    assert steps == [1, 2, 3]


def test_the_remedy_works(tmp_path):
    class Adapted(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.adapter, self.enabled = nn.Linear(4, 4).requires_grad_(False), False

        def forward(self, x):
            return super().forward(x) + (self.adapter(x) if self.enabled else 0)

    def below(parts, number):
        if number == 3:
            parts["model"].requires_grad_().enabled = True

    assert_resumes_as_plain_pytorch(lambda: with_sgd(Adapted()), below, tmp_path)
