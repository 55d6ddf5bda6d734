import torch
from hypothesis import given
from hypothesis import strategies as st

from reknit.training.reduce.buckets import ParameterSpec, plan_buckets

CPU = torch.device("cpu")
SPECS = st.builds(
    ParameterSpec,
    st.lists(st.integers(0, 3000), max_size=2).map(torch.Size),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.just(CPU),
    st.booleans(),
)


@given(st.lists(SPECS, max_size=20))
def test_each_parameter_is_in_one_bucket_with_others_of_its_kind_and_the_optimized_come_first(specs):
    layout = plan_buckets(specs)
    assert sorted(index for bucket in layout for index in bucket) == list(range(len(specs)))
    assert all(len({specs[index][1:] for index in bucket}) == 1 for bucket in layout)
    optimized = [specs[bucket[0]].is_optimized for bucket in layout]
    assert optimized == sorted(optimized, reverse=True)


def test_the_last_layers_come_first_in_a_small_bucket():
    ten_mib = ParameterSpec(torch.Size([10 << 18]), torch.float32, CPU, True)
    assert plan_buckets([ten_mib] * 6) == [[5], [4, 3, 2], [1, 0]]


def test_for_a_slow_link_buckets_shrink_toward_both_ends():
    one_mib = ParameterSpec(torch.Size([1 << 18]), torch.float32, CPU, True)
    sizes = list(map(len, plan_buckets([one_mib] * 1000, tapers=True)))
    assert sizes[:4] == sizes[-4:] == [1] * 4 and max(sizes) == 25 and len(sizes) < 90
