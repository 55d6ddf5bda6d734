"""A load gives an equal object, and the script's other names for its parts stay valid."""

from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.resuming import assert_resumes_as_plain_pytorch, in_reknit, small_model, warnings_in
from torch import nn

from reknit import UsageError
from reknit.training.state import loading
from reknit.training.state.checksums import checksum

DTYPES = st.sampled_from([torch.float32, torch.float64, torch.int64, torch.uint8, torch.bool])
LEAVES = st.builds(lambda size, dtype: (torch.arange(size) / 3).to(dtype), st.integers(0, 3), DTYPES)
VALUES = st.recursive(
    LEAVES | st.integers(0, 9) | st.text("ab", max_size=2) | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from("abc"), inner, max_size=3)
        | st.builds(OrderedDict, key=inner)
    ),
    max_leaves=8,
)
ENTRIES = st.dictionaries(st.sampled_from("abc"), VALUES, min_size=1)


@given(ENTRIES)
def test_any_optimizer_state_comes_back_as_it_was(state):
    source, joiner = (torch.optim.SGD([torch.zeros(2, dtype=torch.bfloat16)]) for _ in range(2))
    source.state[source.param_groups[0]["params"][0]] = state
    loading.load_optimizer(joiner, source.state_dict())
    assert repr(joiner.state_dict()) == repr(source.state_dict())


def test_loading_an_optimizer_formats_no_tensor(monkeypatch):
    """That takes milliseconds for each parameter, in which all members would wait for a joiner."""
    source, joiner = (torch.optim.SGD([torch.zeros(2)]) for _ in range(2))
    source.state[source.param_groups[0]["params"][0]] = {"count": 1}
    monkeypatch.setattr(torch.Tensor, "__repr__", None)
    loading.load_optimizer(joiner, source.state_dict())
    assert list(joiner.state.values()) == [{"count": 1}]


@given(ENTRIES, ENTRIES)
def test_a_refilled_dict_equals_the_saved_one_whatever_it_held(own, saved):
    expected = checksum(saved)
    assert loading.refill(own, saved, loading.find_identities(saved)) is own
    assert checksum(own) == expected


@pytest.mark.parametrize("rate", [0.05, torch.tensor(0.05, dtype=torch.float64)])
def test_a_name_for_a_parameter_group_or_its_rate_stays_valid(rate, tmp_path):
    def build():
        model = small_model()["model"]
        optimizer = torch.optim.SGD(model.parameters(), lr=rate * 1)
        group = optimizer.param_groups[0]
        return {"model": model, "optimizer": optimizer, "_group": group, "_rate": group["lr"]}

    def below(parts, number):
        parts["_rate"].mul_(0.5) if torch.is_tensor(rate) else parts["_group"].update(lr=0.05 / (1 + number))

    assert_resumes_as_plain_pytorch(build, below, tmp_path)


def test_names_for_the_values_of_a_dict_stay_valid_unless_the_script_has_replaced_them(tmp_path):
    def build():
        steps, total = [], torch.zeros(())
        return small_model() | {"state": {"steps": steps, "total": total, "last": total}, "_names": (steps, total)}

    def below(parts, number):
        parts["_names"][0].append(number), parts["_names"][1].add_(number)
        parts["state"]["last"] = torch.tensor(-1.0 * number)

    state = in_reknit(build, below, folder=tmp_path, stops=[3, 8])["state"]
    assert state == {"steps": [1, 2, 3, 4, 5, 6, 7, 8], "total": 36, "last": -8}


class Forgetful:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        pass


def test_a_resume_names_an_object_that_came_out_different(tmp_path, capsys):
    def below(parts, number):
        parts["counter"].count += 1

    in_reknit(lambda: small_model() | {"counter": Forgetful()}, below, folder=tmp_path, stops=[3])
    (warning,) = warnings_in(capsys)
    assert "counter does not have the state that was saved" in warning


class Wrapper(torch.optim.Optimizer):
    """As SAM is usually written."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.SGD(self.param_groups, lr=0.05, momentum=0.9)
        self.param_groups, self.calls = self.base.param_groups, 0

    def step(self):
        self.calls += 1
        self.param_groups[0]["lr"] = 0.05 / self.calls
        self.base.step()


@pytest.mark.parametrize("tracks_inner", [False, True])
def test_an_optimizer_inside_another(tracks_inner, tmp_path, capsys):
    def build():
        model = nn.Linear(4, 4).double()
        optimizer = Wrapper(model.parameters())
        return {"model": model, "optimizer": optimizer} | ({"inner": optimizer.base} if tracks_inner else {})

    if tracks_inner:
        assert_resumes_as_plain_pytorch(build, lambda *_: None, tmp_path)
        assert warnings_in(capsys) == []
    else:
        with pytest.raises(UsageError, match=r"job.track\(inner=optimizer.base\)"):
            in_reknit(build)
