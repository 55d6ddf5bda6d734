"""What needs no fault to be right or refused: copies of the weights, a dataset's generators, and schedulers."""

import functools
import gc
import random
import runpy
import tracemalloc
import weakref
import zlib
from array import array

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.composed import Habit, script
from support.resuming import DATA, small_model
from torch.utils.data import DataLoader

import reknit
from reknit import UsageError
from reknit.training.data.sampler_order import SamplerOrder
from reknit.training.step.trial import Trial

WEIGHTS = "model.state_dict().items()"
COPIES = {
    "an EMA in place": Habit(
        top="kept = copy.deepcopy(model.state_dict())", below=f"for key, each in {WEIGHTS}: kept[key].lerp_(each, 0.01)"
    ),
    "an EMA that the first step makes": Habit(
        below=f"""
            if step.number == 1: kept = [each.clone() for _, each in {WEIGHTS}]
            else: [own.lerp_(each, 0.1) for own, (_, each) in zip(kept, {WEIGHTS})]
        """
    ),
    "an EMA in every third step": Habit(
        top="kept = torch.optim.swa_utils.AveragedModel(model)",
        below="if step.number % 3 == 0: kept.update_parameters(model)",
    ),
    "an average that changes once": Habit(
        top="kept = torch.optim.swa_utils.AveragedModel(model)",
        below="if step.number == 6: kept.update_parameters(model)",
    ),
    "an EMA that begins as a copy": Habit(
        top="kept = copy.deepcopy(model.state_dict())",
        below=f"for key, each in {WEIGHTS}: kept[key].lerp_(each, 1.0 if step.number < 6 else 0.1)",
    ),
    "a sum from zero": Habit(
        top=f"kept = {{key: torch.zeros_like(each) for key, each in {WEIGHTS}}}",
        below=f"for key, each in {WEIGHTS}: kept[key] = kept[key] + each",
    ),
    "an EMA in a closure": Habit(
        top="""
            def make(shadow): return lambda: shadow.lerp_(model[0].weight.detach(), 0.1)
            kept = make(model[0].weight.detach().clone())
        """,
        below="kept()",
    ),
    "the best weights": Habit(
        top="lowest = math.inf",
        below="if step.loss < lowest: lowest, kept = step.loss, copy.deepcopy(model.state_dict())",
        after="model.load_state_dict(kept)",
    ),
}


@pytest.mark.parametrize("in_a_function", [False, True])
@pytest.mark.parametrize("kind", COPIES)
def test_an_untracked_copy_of_the_weights_is_refused_with_its_line(kind, in_a_function, tmp_path):
    options = {"in_a_function": in_a_function, "has_faults": False, "result": tmp_path / "result.pt"}
    (path := tmp_path / "train.py").write_text(text := script([COPIES[kind]], **options))
    line = next(at for at, each in enumerate(text.split("\n"), 1) if "kept = " in each)
    with pytest.raises(UsageError, match=rf"`kept` \(train\.py:{line}\) .*job\.track\(kept=kept\).*--allow untracked"):
        runpy.run_path(str(path))
    path.write_text(script([COPIES[kind]], **options, allow={"untracked"}))
    runpy.run_path(str(path))


def test_reading_a_functions_variables_keeps_none_of_them_alive():
    job, parts = reknit.init(), small_model()
    job.track(**parts)
    for step in job.steps(DATA, global_batch_size=8, micro_batch_size=8, max_steps=2):
        if step.number == 2:
            seen = weakref.ref(large)  # noqa: F821
            del large  # noqa: F821
            gc.collect()
            assert seen() is None
        list(step)
        large = torch.zeros(9)  # noqa: F841


GENERATORS = {
    "torch": (torch.Generator, lambda own: torch.rand((), generator=own).item()),
    "random": (random.Random, lambda own: own.random()),
    "NumPy": (np.random.default_rng, lambda own: own.random()),
    "NumPy's older kind": (np.random.RandomState, lambda own: own.rand()),
}


class Noise:
    def __init__(self, own, draw):
        self.transform = functools.partial(draw, own)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transform()


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_generator_of_the_dataset_or_the_collator_gives_the_same_numbers_anywhere(kind, tmp_path):
    make, draw = GENERATORS[kind]

    def read(steps, folder=None, num_workers=0):
        job, other = reknit.init(checkpoint_dir=folder), make()
        loading = {"collate_fn": lambda samples: [*samples, draw(other)], "num_workers": num_workers}
        loop = job.steps(Noise(make(), draw), global_batch_size=4, micro_batch_size=2, max_steps=steps, **loading)
        return [number for step in loop for batch in step for number in batch]

    expected = read(4)
    assert len(set(expected)) == len(expected) == 24
    assert read(1, tmp_path) + read(4, tmp_path, num_workers=2) == expected


def test_every_part_of_a_long_concatenation_has_its_generator_seeded():
    def read():
        data = torch.utils.data.ConcatDataset([Noise(random.Random(), random.Random.random) for _ in range(100)])
        steps = reknit.init().steps(data, global_batch_size=40, micro_batch_size=40, max_steps=1)
        return [batch.tolist() for step in steps for batch in step]

    assert read() == read()


def test_reading_leaves_a_generator_that_the_script_uses_too_as_it_was():
    own = random.Random(1)
    for step in reknit.init().steps(
        Noise(own, random.Random.random), global_batch_size=4, micro_batch_size=2, epochs=1
    ):
        list(step)
    assert own.random() == random.Random(1).random()


def test_one_label_that_the_loop_changes_within_an_epoch_is_resumed(tmp_path):
    class Labels(Noise):
        def __init__(self):
            self.labels = [0] * 1000

        def __getitem__(self, index):
            return self.labels[index]

    for last in (1, 2):
        job, data = reknit.init(checkpoint_dir=tmp_path), Labels()
        for step in job.steps(data, global_batch_size=2, micro_batch_size=2, max_steps=last, shuffle=False):
            (batch,) = step
            data.labels[3] = 7
    assert batch.tolist() == [0, 7]


def test_a_scheduler_whose_state_a_checkpoint_lacks_is_refused_once_it_steps(tmp_path):
    def train(last, has_scheduler):
        job, parts = reknit.init(checkpoint_dir=tmp_path), small_model()
        scheduler = has_scheduler and torch.optim.lr_scheduler.StepLR(parts["optimizer"], 2)
        job.track(**parts)
        for step in job.steps(DATA, global_batch_size=8, micro_batch_size=8, max_steps=last):
            list(step)
            parts["optimizer"].step()
            if step.number > 3:
                scheduler.step()

    train(2, False)
    with pytest.raises(UsageError, match="no state for optimizer's scheduler"):
        train(4, True)


def test_an_unshuffled_loader_takes_no_memory_for_its_indices():
    job = reknit.init()
    tracemalloc.start()
    steps = job.steps(DataLoader(range(10**7), batch_size=3), micro_batches_per_step=2, max_steps=2)
    batches = [batch.tolist() for step in steps for batch in step]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batches[-1] == [9, 10, 11] and peak < 10 << 20


@settings(derandomize=True, deadline=None)
@given(st.integers(5, 70), st.sampled_from([None, 1, 2, 5]), st.booleans())
def test_an_unshuffled_loader_has_the_batches_and_the_fingerprint_of_its_list(length, size, drop_last):
    loader = DataLoader(range(length), batch_size=size, drop_last=drop_last and bool(size))
    expected = list(loader.batch_sampler) if size else [[each] for each in range(length)]
    batches = SamplerOrder(loader, 0, torch.device("cpu")).as_it_stands()
    assert [batches.task(0, at, 0).indices for at in range(len(batches))] == expected
    assert [batches.beginning_at(each[0]) for each in expected] == list(range(len(expected)))
    assert batches.fingerprint == zlib.crc32(array("q", [index for each in expected for index in each]))


@settings(derandomize=True)
@given(st.lists(st.floats(-1e6, 1e6).filter(lambda each: abs(each) > 1e-6), min_size=3, max_size=9))
def test_trials_are_alike_within_rounding_and_not_beyond(numbers):
    def scaled(loss=1.0, gradient=1.0):
        return Trial(0, [numbers[0] * loss, 1.0], [each * gradient for each in numbers[1:]])

    assert scaled().is_like(scaled(), 0) and scaled().is_like(scaled(1 + 1e-6, 1 - 1e-6), 1e-5)
    assert not any(scaled().is_like(each, 1e-5) for each in (scaled(1.001), scaled(1, 1.001), scaled(float("nan"))))
    assert scaled(float("nan")).is_like(scaled(float("inf")), 0)
