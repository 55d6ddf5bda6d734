import pytest
import torch
from torch import nn

from reknit.training.state.module_index import ModuleIndex

CHANGES = {
    "a parameter is replaced": lambda model: setattr(model[0], "weight", nn.Parameter(model[0].weight.detach())),
    "a parameter is added": lambda model: setattr(model[1], "gain", nn.Parameter(torch.ones(()))),
    "a parameter is removed": lambda model: setattr(model[0], "bias", None),
    "a buffer is replaced": lambda model: setattr(model[1], "running_mean", torch.zeros(3)),
    "a buffer is added": lambda model: model.register_buffer("count", torch.zeros(())),
    "a module is replaced": lambda model: model.__setitem__(2, nn.Tanh()),
    "a module is added": lambda model: model[2].add_module("inner", nn.Tanh()),
}
SCRIPTING = [torch.jit.script] if hasattr(torch.jit, "script") else []  # torch 2.16 has no TorchScript.


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.ReLU())


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_of_structure_outdates_it(model, change):
    index = ModuleIndex({"model": model})
    change(model)
    assert not index.is_current()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [lambda model: model, *SCRIPTING, lambda m: torch.compile(m, backend="eager")])
def test_training_leaves_it_current_and_wrappers_change_no_name(model, wrap):
    plain, wrapped = ModuleIndex({"model": model}), wrap(model)
    index = ModuleIndex({"model": wrapped})
    model(torch.randn(4, 2)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert index.is_current()
    assert list(index.parameters.values()) == [f"model.{name}" for name, _ in model.named_parameters()]
    assert list(index.buffers.values()) == list(plain.buffers.values()) != []


def test_a_shared_parameter_has_its_first_name_and_a_passing_buffer_has_none(model):
    head = nn.Linear(2, 3, bias=False)
    head.weight = model[0].weight
    head.register_buffer("cache", torch.zeros(1), persistent=False)
    index = ModuleIndex({"model": model, "head": head})
    assert index.parameters[head.weight] == "model.0.weight"
    assert not any(name.startswith("head") for name in index.buffers.values())
