"""NumPy's arrays reach the other members as arrays."""

from types import SimpleNamespace

import numpy as np
from torch import nn

from reknit.frameworks.carried import CarriedAttributes
from reknit.frameworks.tallies import Tallies
from reknit.training.rounds import outputs


def sent(value):
    return outputs.unpack(outputs.pack(value, "a test"))


def assert_is_array(value, expected):
    assert type(value) is np.ndarray and value.tolist() == expected


def test_those_that_a_training_step_appends_reach_every_member():
    here, there, additions = SimpleNamespace(rows=[]), SimpleNamespace(rows=[]), {}
    with Tallies(here).set_aside(additions):
        here.rows += [np.arange(2), {"loss": np.array(0.5)}]
    Tallies(there).add(sent(additions))
    assert here.rows == [] and len(there.rows) == 2
    assert_is_array(there.rows[0], [0, 1])
    assert_is_array(there.rows[1]["loss"], 0.5)


def test_those_of_a_callback_are_carried_once_they_have_changed():
    here, there = (SimpleNamespace(counts=np.zeros(2), history=[], inputs=np.ones(3)) for _ in range(2))
    carried = CarriedAttributes([here])
    here.counts += 1
    here.history.append(np.arange(2))
    captured = carried.capture(nn.Identity())
    CarriedAttributes([there]).restore(sent(captured))
    assert {attribute for _, attribute in captured} == {"counts", "history"}
    assert_is_array(there.counts, [1, 1])
    assert_is_array(there.history[0], [0, 1])
