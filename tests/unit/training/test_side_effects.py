"""Wherever a step keeps a count, a shared evaluation must see it. Otherwise each worker would have only its part."""

import sys

import numpy as np
import pytest
import torch

from reknit.training.step.side_effects import SideEffects, needs_every_batch

ROWS = []


def make_counter():
    count = 0

    def add():
        nonlocal count
        count += 1
        return count

    return add


class Module(torch.nn.Module):
    SEEN = []  # noqa: RUF012
    total = 0

    def __init__(self):
        super().__init__()
        self.small, self.large = np.zeros(9), np.zeros((1000, 1000))
        with torch.inference_mode():
            self.matrix = torch.zeros(1100, 1000)
        self.by_class, self.counts, self.add = {each: [] for each in range(1000)}, [0] * 20_000, make_counter()


CHANGES = {
    "self.small[3] += 1": True,
    "self.large[500, 3] += 1": False,
    "self.matrix[500, 3] += 1": False,
    "self.by_class[900].append(1)": True,
    "self.counts[19_000] += 1": True,
    "self.SEEN.append(1)": True,
    "Module.total += 1": False,
    "ROWS.append(1)": True,
    "self.add()": True,
}


@pytest.mark.parametrize(("change", "is_taken_back"), CHANGES.items())
def test_a_change_is_found_wherever_it_is(change, is_taken_back):
    module = Module()
    before = SideEffects({"self": module}, (), {id(vars(sys.modules[__name__])["__builtins__"])})
    assert before.find(only_own=True) == []
    with torch.inference_mode():
        exec(change, globals(), {"self": module})
    found = before.find(only_own=True)
    assert len(found) == 1 and before.take_back() == ([] if is_taken_back else found)
    assert before.find(only_own=True) == ([] if is_taken_back else found)


def test_too_much_to_look_at_is_not_taken_for_no_change():
    assert SideEffects({"rows": list(range(90))}, (), set(), max_items=100).is_complete
    assert not SideEffects({"rows": list(range(110))}, (), set(), max_items=100).is_complete
    assert not SideEffects({"rows": np.zeros(1 << 20)}, (), set(), max_items=100).is_complete


class Steps:
    def plain(self, batch):
        self.log("loss", batch, logger=True)
        self.outputs.append(batch)

    def capped(self, batch):
        if len(self.outputs) < 3:
            self.outputs.append(batch)

    def on_the_lead(self, batch):
        if batch == 10 and self.trainer.is_global_zero:
            print(batch)

    def show(self, batch):
        self.logger.experiment.add_image("input", batch)

    def through_a_method(self, batch):
        self.show(batch)


@pytest.mark.parametrize("name", ["plain", "capped", "on_the_lead", "through_a_method"])
def test_a_step_that_works_on_the_lead_or_reads_its_list_needs_every_batch(name):
    steps = Steps()
    assert needs_every_batch(getattr(steps, name), steps) == (name != "plain")
