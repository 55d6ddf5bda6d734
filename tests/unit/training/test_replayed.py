"""What a training step does to its lists comes out as in one process, however the micro-batches are shared out."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from reknit.training.rounds import outputs
from reknit.training.step.replayed import Tallies


def append(owner, x):
    owner.rows.append({"loss": x, "ids": np.arange(2) + x})


def append_a_constant(owner, x):
    owner.rows.append(16)


def concatenate(owner, x):
    owner.rows = [*owner.rows, x]


def collect_lazily(owner, x):
    if owner.lazy is None:
        owner.lazy = []
    owner.lazy.append(x)


def collect_by_key(owner, x):
    owner.by_key[x % 2].append(x)


def make_a_dict_of_lists(owner, x):
    if not hasattr(owner, "made"):
        owner.made = {"scales": [1, 2], "seen": [], "size": 3}
    owner.made["seen"].append(x * sum(owner.made["scales"]))


def make_a_constant(owner, x):
    if not hasattr(owner, "scales"):
        owner.scales = [1, 2, 4]
    owner.rows.append(x * sum(owner.scales))


def assign_a_constant(owner, x):
    owner.scales = [1, 2, 4]
    owner.rows.append(x * sum(owner.scales))


def add_up(owner, x):
    owner.total += x


STEPS = [append, append_a_constant, concatenate, collect_lazily, collect_by_key, make_a_dict_of_lists]
STEPS += [make_a_constant, assign_a_constant, add_up]


def fresh():
    return SimpleNamespace(rows=[], lazy=None, by_key=defaultdict(list), total=0)


@pytest.mark.parametrize("groups", [[[1, 1, 1], [2]], [[1], [1], [1, 2]]], ids=["steps", "an evaluation's batches"])
def test_a_collection_that_begins_with_equal_items_keeps_them_all(groups):
    owner = fresh()
    tallies = Tallies(owner, torch.device("cpu"))

    def compute(x):
        with tallies.set_aside() as done:
            collect_lazily(owner, x)
        return done

    # An evaluation computes many batches before it replays the first.
    computed = (list(map(compute, group)) for group in groups)
    for done in computed if len(groups) == 2 else list(computed):
        tallies.add(done)
    assert owner.lazy == [1, 1, 1, 2]


@pytest.mark.parametrize("workers", [1, 2, 3, 4])
@pytest.mark.parametrize("training_step", STEPS)
def test_every_member_ends_as_one_process_would(training_step, workers):
    alone, members = fresh(), [fresh() for _ in range(workers)]
    tallies = [Tallies(each, torch.device("cpu"), sums=["total"]) for each in members]
    for batches in ([1, 2, 3], [4, 5, 6]):
        for _ in ("an attempt that a fault ends", "the one that commits"):
            sent = []
            for x in batches:
                with tallies[x % workers].set_aside() as done:
                    training_step(members[x % workers], x)
                sent.append(outputs.pack(done, "a test"))
        for each in tallies:
            each.add(list(map(outputs.unpack, sent)))
        for x in batches:
            training_step(alone, x)
        assert list(map(repr, members)) == [repr(alone)] * workers
