import io
import pickle
from collections import OrderedDict
from fractions import Fraction

import torch
from hypothesis import given
from hypothesis import strategies as st

from reknit.training.nested import find_unloadable

KEYS = st.text(max_size=3) | st.integers(-9, 9)
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.floats(),
    st.text(max_size=3),
    st.integers(),
    st.sampled_from([2**64 - 1, -(2**63), 2**128, 2**5000, b"bytes", 1j, Fraction(1, 3), range(2), torch.float16]),
    st.builds(torch.ones, st.integers(0, 2)),
    st.builds(torch.nn.Parameter),
)


def with_attribute(items, attribute):
    mapping = OrderedDict(items)
    mapping._metadata = attribute
    return mapping


def containers(parts):
    lists, mappings = st.lists(parts, max_size=3), st.dictionaries(KEYS, parts, max_size=3)
    return lists | lists.map(tuple) | mappings | st.builds(with_attribute, mappings, parts)


def loads(value):
    saved = io.BytesIO()
    torch.save(value, saved)
    try:
        torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True


@given(st.recursive(LEAVES, containers, max_leaves=6))
def test_state_is_refused_exactly_if_the_restricted_unpickler_refuses_it(value):
    assert (find_unloadable(value, "state") is None) == loads(value)
