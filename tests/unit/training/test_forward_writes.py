"""A forward pass that writes state is right or refused, even in a world of one."""

import pytest
import torch
from support.resuming import DATA, assert_resumes_as_plain_pytorch, in_plain_pytorch, in_reknit, warnings_in, with_sgd
from torch import nn
from torch.nn.utils import parametrizations

from reknit import UsageError


class Writer(nn.Linear):
    def __init__(self, write):
        super().__init__(4, 4, dtype=torch.float64)
        self.write, self.cache, self.memory = write, None, torch.zeros(4)
        self.register_buffer("is_set", torch.tensor(False))
        self.register_buffer("count", torch.zeros(4))

    def forward(self, x):
        with torch.no_grad():
            self.write(self, x)
        return super().forward(x)


def initialise(layer, x):
    if not layer.is_set:
        layer.bias.copy_(x.mean(0)), layer.is_set.fill_(True)


def initialise_through_data(layer, x):
    if not layer.is_set:
        layer.bias.data, layer.is_set = x.mean(0), torch.tensor(True)


@pytest.mark.parametrize("write", [initialise, initialise_through_data])
def test_a_layer_that_sets_itself_up_is_refused_and_the_remedy_works(write, tmp_path, capsys):
    with pytest.raises(UsageError, match=r"in step 1, .* model\.bias, .* one forward pass before the loop"):
        in_reknit(lambda: with_sgd(Writer(write)))

    def warmed():
        (model := Writer(write))(DATA)
        return with_sgd(model)

    assert_resumes_as_plain_pytorch(warmed, lambda *_: None, tmp_path)
    assert warnings_in(capsys) == []


@pytest.mark.parametrize("write", [initialise, initialise_through_data])
def test_it_is_refused_in_whichever_step_it_does_so(write):
    def build():
        (model := Writer(write)).is_set.fill_(True)
        return with_sgd(model)

    with pytest.raises(UsageError, match="in step 6, "):
        in_reknit(build, lambda parts, number: parts["model"].is_set.fill_(number != 5))


@pytest.mark.parametrize(
    "write",
    [
        lambda layer, x: layer.count.add_(x.sum(0)),
        lambda layer, x: layer.weight.data.clamp_(-0.1, 0.1),
        lambda layer, x: layer.weight.mul_(1),
        lambda layer, x: setattr(layer, "memory", x.mean(0)),
        lambda layer, x: layer.cache is None and setattr(layer, "cache", torch.ones(3)),
    ],
)
def test_a_harmless_write_gets_no_warning(write, capsys):
    in_reknit(lambda: with_sgd(Writer(write)))
    assert warnings_in(capsys) == []


def test_statistics_get_none(capsys):
    in_reknit(lambda: with_sgd(nn.Sequential(nn.BatchNorm1d(4), parametrizations.spectral_norm(nn.Linear(4, 4)))))
    assert warnings_in(capsys) == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
def test_observers_that_size_their_buffers_train_as_in_plain_pytorch(tmp_path):
    from torch.ao import quantization

    class AsFloat(nn.Sequential):
        def forward(self, x):
            return super().forward(x.float())

    def build():
        model = AsFloat(quantization.QuantStub(), nn.Linear(4, 4))
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        quantization.prepare_qat(model, inplace=True)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.05)}

    actual = in_reknit(build, folder=tmp_path, stops=[1, 4], micro=8)["model"].state_dict()
    torch.testing.assert_close(actual, in_plain_pytorch(build)["model"].state_dict())


def test_a_buffer_that_keeps_growing_is_refused():
    def enqueue(layer, x):
        layer.count = torch.cat([layer.count, x[0]])

    with pytest.raises(UsageError, match=r"model\.count changed its shape.*full size from the start"):
        in_reknit(lambda: with_sgd(Writer(enqueue)))


def test_so_is_one_that_changes_its_type():
    with pytest.raises(UsageError, match=r"the buffer model\.count went from .*float64 to .*int64"):
        in_reknit(lambda: with_sgd(Writer(lambda layer, x: setattr(layer, "count", layer.count.long()))))


def test_and_a_new_parameter_in_place_of_the_optimizers(tmp_path):
    def replace(layer, x):
        layer.bias = nn.Parameter(x.mean(0))

    with pytest.raises(UsageError, match="put the new one in its place"):
        in_reknit(lambda: with_sgd(Writer(replace)), folder=tmp_path)
