import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reknit.training.state.checksums import checksum

SIZE = 5003
PLACES = st.integers(0, SIZE - 1)


def weights():
    return torch.randn(SIZE, generator=torch.Generator().manual_seed(0))


@given(PLACES, PLACES)
def test_a_drift_shows_even_if_another_makes_up_for_it(up, down):
    drifted = weights()
    drifted.view(torch.int32)[up] += 1
    drifted.view(torch.int32)[down] -= 1
    assert (checksum(drifted) == checksum(weights())) == (up == down)


@given(PLACES, st.integers(0, 31))
def test_any_flipped_bit_shows(place, bit):
    flipped = weights()
    flipped.view(torch.uint8)[4 * place + bit // 8] ^= 1 << bit % 8
    assert checksum(flipped) != checksum(weights())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_where_the_elements_lie_in_memory_makes_no_difference(dtype):
    spread = weights().to(dtype).repeat(8)
    for view in (spread[1:], spread[::2], spread.view(8, SIZE).T):
        assert checksum(view) == checksum(view.clone(memory_format=torch.contiguous_format))


def test_a_sparse_tensor_is_read_without_making_it_dense():
    def huge(value):
        return torch.sparse_coo_tensor([[3], [5]], [value], (1 << 20, 1 << 20), check_invariants=True)

    assert checksum(huge(1.0)) == checksum(huge(1.0)) != checksum(huge(2.0))


@pytest.mark.parametrize("size", [3, SIZE])
def test_a_tensor_can_be_resized_afterwards(size):
    checksum(tensor := torch.ones(size))
    assert len(tensor.resize_(4 * SIZE)) == 4 * SIZE
