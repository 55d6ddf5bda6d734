import dataclasses

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reknit.core import ConfigError
from reknit.core.scaling import LinearScaling, Ramp, SqrtScaling


def factors(rule, world_sizes):
    ramp = None
    return [(ramp := rule.advance(ramp, size)).factor for size in world_sizes]


def test_without_warmup_the_factor_follows_the_world_at_once():
    assert factors(LinearScaling(2), [2, 8, 1]) == [1, 4, 0.5]
    assert factors(SqrtScaling(4), [4, 16, 1]) == [1, 2, 0.5]


def test_a_job_starts_from_the_base_rate():
    assert factors(LinearScaling(1, warmup_steps=4), [5] * 6) == [2, 3, 4, 5, 5, 5]


def test_a_resize_during_a_warmup_sets_out_from_the_factor_in_force():
    assert factors(LinearScaling(1, warmup_steps=4), [9, 9, 1, 1, 1, 1, 1]) == [3, 5, 4, 3, 2, 1, 1]


def test_a_resize_can_set_out_from_the_base_rate():
    assert factors(LinearScaling(1, 2, warmup_from="base"), [5, 5, 5, 3, 3, 3]) == [3, 5, 5, 2, 3, 3]


@given(st.lists(st.integers(1, 9), max_size=20), st.integers(1, 9), st.integers(0, 5))
def test_any_history_settles_on_the_scaled_rate(history, size, warmup_steps):
    assert factors(LinearScaling(3, warmup_steps), history + [size] * (warmup_steps + 1))[-1] == size / 3


def test_a_stored_ramp_carries_on():
    rule = LinearScaling(np.int64(1), warmup_steps=np.int64(4))
    stored = msgspec.json.encode(rule.advance(None, 5))
    assert rule.advance(msgspec.json.decode(stored, type=Ramp), 5) == Ramp(5, start=1.0, steps=1, factor=3.0)


@pytest.mark.parametrize("rule", [LinearScaling, SqrtScaling])
def test_rules_are_checked_and_frozen(rule):
    for arguments in [(0,), (1.5,), (True,), (1, -1), (1, 0, "start")]:
        with pytest.raises(ConfigError):
            rule(*arguments)
    with pytest.raises(dataclasses.FrozenInstanceError):
        rule(1).warmup_steps = 2
