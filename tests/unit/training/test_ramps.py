"""A batch size that is a function of the step's number."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.resuming import DATA, small_model
from torch.utils.data import DataLoader

import reknit
from reknit import UsageError
from reknit.core.partition import max_partial_sums_in_any_world
from reknit.training.data.outline import Outline, require_same_outlines
from reknit.training.state.progress import Progress


def plain_steps(length, size_of, epochs, drop_last):
    steps = []
    for _ in range(epochs):
        left = list(range(length))
        while left and not (drop_last and len(left) < size_of(len(steps) + 1)):
            size = size_of(len(steps) + 1)
            steps, left = [*steps, left[:size]], left[size:]
    return steps


def take(loop):
    steps = []
    for step in loop:
        steps.append([index for batch in step for index in batch.tolist()])
    return steps


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(9, 20), st.booleans(), st.integers(1, 30))
def test_steps_and_their_number_follow_the_function(sizes, length, drop_last, max_steps):
    def size_of(step):
        return np.int64(sizes[step % len(sizes)])

    options = {"micro_batch_size": 4, "epochs": 2, "max_steps": max_steps, "shuffle": False, "drop_last": drop_last}
    loop = reknit.init().steps(range(length), global_batch_size=size_of if sizes[1:] else sizes[0], **options)
    expected = plain_steps(length, size_of, 2, drop_last)[:max_steps]
    assert (len(loop), take(loop)) == (len(expected), expected)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_ramp_trains_as_in_plain_pytorch_through_resumes(num_workers, tmp_path):
    torch.manual_seed(0)
    expected = small_model()
    for rows in plain_steps(16, lambda step: step + 1, 3, drop_last=True):
        expected["model"].zero_grad()
        expected["model"](DATA[rows]).square().mean().backward()
        expected["optimizer"].step()

    options = {"micro_batch_size": 2, "epochs": 3, "shuffle": False, "drop_last": True, "num_workers": num_workers}
    for stop in (2, 4, None):
        job, actual = reknit.init(checkpoint_dir=tmp_path), small_model()
        job.track(**actual)
        for step in job.steps(DATA, global_batch_size=lambda step: step + 1, max_steps=stop, **options):
            for x in step:
                step.backward(actual["model"](x).square().mean())
            actual["optimizer"].step()
    torch.testing.assert_close(actual["model"].state_dict(), expected["model"].state_dict(), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("dataset", "options"), [(range(8), {"micro_batch_size": 2, "shuffle": False}), (DataLoader(range(8), 2), {})]
)
def test_micro_batches_per_step_may_ramp_too(dataset, options):
    loop = reknit.init().steps(dataset, micro_batches_per_step=lambda step: [1, 2, 3][step - 1], max_steps=3, **options)
    assert take(loop) == [[0, 1], [2, 3, 4, 5], [6, 7, 0, 1, 2, 3]]


@pytest.mark.parametrize("limits", [{"max_steps": 10_000}, {"epochs": 40}, {}])
def test_exact_mode_sets_memory_aside_for_the_largest_batch(limits):
    options = {"global_batch_size": lambda step: min(step, 256), "micro_batch_size": 2}
    loop = reknit.init().steps(range(1000), **options, **limits)
    assert loop._source.max_partial_sums(2) == max_partial_sums_in_any_world(128, 2)


@pytest.mark.parametrize(
    ("dataset", "size_of", "complaint"),
    [
        (range(9), lambda step: step - 1, r"global_batch_size\(1\) must be a whole number of at least 1, got 0"),
        (range(9), lambda step: 2 if step < 3 else 2.5, r"global_batch_size\(3\) must be a whole number"),
        (range(9), lambda step, calls=itertools.count(1): next(calls), "must depend on the step's number alone"),  # noqa: B008
        (reknit.Shards([9], range), lambda step: 2, "Shards needs a number as global_batch_size"),
    ],
)
def test_what_is_refused(dataset, size_of, complaint):
    with pytest.raises(UsageError, match=complaint):
        take(reknit.init().steps(dataset, global_batch_size=size_of, micro_batch_size=2, max_steps=3))


def test_members_whose_functions_differ_are_named():
    plan = reknit.init().steps(range(9), global_batch_size=lambda step: 2, micro_batch_size=2)._source.plan
    outlines = {0: Outline(9, sizes=[2]), 3: Outline(9, sizes=[4])}
    with pytest.raises(UsageError, match=r"step 5 has 2 samples on worker 0 and 4 on worker 3\. Make global_batch"):
        require_same_outlines(outlines, 5, Progress(), plan, print)
