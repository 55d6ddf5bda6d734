import gc
import io
import pickle
import weakref
from collections import Counter, OrderedDict
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reknit.training.state.serialize import find_unloadable, flatten_state, unflatten_state
from reknit.training.tensors import memory_of

KEYS = st.text(max_size=3) | st.integers(-9, 9)
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.floats(),
    st.text(max_size=3),
    st.integers(),
    st.sampled_from([2**64 - 1, -(2**63), 2**128, 2**5000, b"bytes", 1j, Fraction(1, 3), range(2), torch.float16]),
    st.sampled_from([2**63 - 1, "\udcff", "é\n", torch.Size([2]), {1}, Counter("a"), torch.eye(2).to_sparse()]),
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


STATES = st.recursive(LEAVES, containers, max_leaves=6)


def carried(value):
    data, sent = flatten_state(value)
    arrived, received = unflatten_state(data)
    for source, target in zip(sent, received, strict=True):
        memory_of(target).copy_(memory_of(source))
    return arrived


def spelled(value):
    if isinstance(value, torch.Tensor):
        return repr(value.detach())
    if isinstance(value, dict):
        return type(value), spelled(list(value.items())), spelled(list(getattr(value, "__dict__", {}).items()))
    return (type(value), list(map(spelled, value))) if isinstance(value, list | tuple) else repr(value)


@given(STATES)
def test_state_is_refused_exactly_if_the_restricted_unpickler_refuses_it(value):
    assert (find_unloadable(value, "state") is None) == loads(value)


@given(STATES)
def test_state_arrives_as_it_was_or_is_refused_like_a_checkpoint(value):
    if loads(value):
        assert spelled(carried(value)) == spelled(value)
    else:
        with pytest.raises(pickle.UnpicklingError):
            carried(value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.complex64, torch.float8_e4m3fn])
def test_a_tensor_keeps_its_type_and_the_order_of_its_dimensions_in_memory(dtype):
    whole = torch.randn(2, 3, 4, 5).to(dtype)
    views = [whole, whole.permute(0, 3, 1, 2), whole.mT[:, 1:, ::2], whole[0, 0, 0, :1].expand(3), whole[0, 0, 0, 0]]
    for view, arrived in zip(views, carried(views), strict=True):
        torch.testing.assert_close(arrived, view, rtol=0, atol=0)
        assert arrived.stride() == torch.empty_like(view).stride()


def test_tied_weights_travel_once_and_stay_tied():
    weight = torch.randn(1000, 8)
    state = {"embedding": weight, "head": weight.detach(), "rows": weight[:2]}
    data, sent = flatten_state(state)
    assert (len(sent), len(data) < 1000) == (2, True)
    arrived = carried(state)
    assert arrived["embedding"] is arrived["head"]


def test_no_cycle_keeps_a_copy_of_the_state_in_memory():
    gc.disable()
    try:
        state = [torch.ones(2)]
        references = [weakref.ref(state[0]), weakref.ref(carried(state)[0])]
        state.clear()
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
