import torch

from reknit.training.checkpoints.staging import StagingMemory


def state(fill, rows=2):
    tied = torch.full((2, 3), fill)
    return {
        "tied": [tied, tied.view(2, 3)],
        "alike": torch.full((2, 3), fill + 1),
        "transposed": torch.full((3, 2), fill + 2).T,
        "growing": torch.full((rows,), fill),
        "sparse": torch.eye(2).mul(fill).to_sparse(),
    }


def test_a_copy_is_made_in_the_memory_of_the_last_and_shares_none_with_the_original():
    stage = StagingMemory()
    first = stage.copy(state(1.0))
    original = state(5.0, rows=4)
    second = stage.copy(original)
    for tensor in (original["tied"][0], original["alike"], original["transposed"], original["sparse"]):
        tensor.zero_()

    torch.testing.assert_close(second, state(5.0, rows=4), check_stride=True)
    assert second["tied"][0] is second["tied"][1]
    assert second["transposed"].data_ptr() == first["transposed"].data_ptr()
