from collections import Counter

import numpy as np
import pytest
import torch

from reknit.training.state.fingerprints import as_checksum, find_changed, fingerprint
from reknit.training.state.tracked import TrackedObjects

VALUES = [1, 1.0, True, "1", None, [1], np.float32(2), torch.ones(2), torch.zeros(2), 2**70, "\udc80", {"a": 1}, {3}]


def taken(entries):
    tracked = TrackedObjects()
    tracked.add({"state": entries})
    return fingerprint(tracked)


@pytest.mark.parametrize("others", [0, 200])
def test_each_change_of_a_value_is_found_and_named(others):
    rest = {number: float("nan") for number in range(others)}
    prints = [taken(rest | {("a", 1): value}) for value in VALUES]
    for at, before in enumerate(prints):
        assert taken(rest | {("a", 1): VALUES[at]}) == before
        assert [find_changed(before, after) for after in prints] == [
            None if after is before else "state[('a', 1)]" for after in prints
        ]


@pytest.mark.parametrize("kind", [dict, Counter, set])
def test_a_change_deep_in_a_large_container_is_found(kind):
    before, after = (taken({"seen": kind(dict.fromkeys([*range(500), last], 1))}) for last in (500, 501))
    assert find_changed(before, after) == "state['seen']"


@pytest.mark.parametrize("size", [3, 300])
def test_another_order_is_no_change(size):
    forwards, backwards = (taken(dict.fromkeys(keys, 1)) for keys in (range(size), reversed(range(size))))
    assert find_changed(forwards, backwards) is None
    assert size > 3 or as_checksum(forwards) == as_checksum(backwards)


@pytest.mark.parametrize("size", [3, 64, 300])
def test_a_new_key_is_named(size):
    before, after = (taken(dict.fromkeys(range(count), 1)) for count in (size, size + 1))
    assert find_changed(before, after) == f"state[{size}]"


def test_a_large_set_that_is_rebuilt_has_not_changed():
    before, after = (
        taken({"seen": set(items)}) for items in (range(0, 2**20, 2**10), range(2**20 - 2**10, -1, -(2**10)))
    )
    assert before == after
