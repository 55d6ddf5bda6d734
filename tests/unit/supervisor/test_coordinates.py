import dataclasses
import os
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reknit.coordinates import VARIABLES, Coordinates, coordinates
from reknit.errors import UsageError

VALID = Coordinates(protocol=1, job="ab-01", rank=2, world_size=3, device="cuda:2", lead_rank=1, control="/c", worker=7)


def read(**changes):
    variables = VALID.environment() | {VARIABLES[name]: value for name, value in changes.items()}
    with mock.patch.dict(os.environ, {name: value for name, value in variables.items() if value is not None}):
        return coordinates()


def test_none_are_set(monkeypatch):
    monkeypatch.setenv("REKNIT_SECRET", "not a coordinate")
    assert coordinates() is None


def test_all_are_set():
    assert read() == VALID
    assert read(worker=None).worker == VALID.rank
    with pytest.raises(dataclasses.FrozenInstanceError):
        read().rank = 0


@given(st.sets(st.sampled_from(sorted(VARIABLES.keys() - {"worker"})), min_size=1))
def test_a_partial_set_names_exactly_the_missing_ones(missing):
    with pytest.raises(UsageError) as error:
        read(**dict.fromkeys(missing))
    assert set(str(error.value).partition("missing ")[2].split(", ")) == {VARIABLES[name] for name in missing}


@pytest.mark.parametrize(
    ("name", "value"),
    [("protocol", "2"), ("rank", "3"), ("lead_rank", "3"), ("device", "gpu"), ("control", "")]
    + [("job", text) for text in ("", "xyz", "a" * 97, "ab\n")]
    + [("world_size", text) for text in ("", "+3", " 3", "0x3", "3.0", "1_0", "٣", "9" * 5000)],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(UsageError, match=VARIABLES[name]):
        read(**{name: value})
