"""What a callback keeps reaches a joiner with its value and its type, and no attribute is too odd to be looked at."""

import enum
import functools
import logging
import random
import sys
import types
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.resuming import assert_resumes_as_plain_pytorch, in_reknit, small_model, warnings_in, with_sgd
from torch import nn

import reknit
from reknit import UsageError
from reknit.training.state import codec
from reknit.training.state.callback_attributes import CallbackAttributes
from reknit.training.state.objects import is_helper
from reknit.training.state.serialize import find_unloadable, flatten_state, unflatten_state


class Phase(enum.Enum):
    WARM = 1
    HOT = 2


class Best(NamedTuple):
    step: int
    loss: float


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def sent(value):
    assert find_unloadable(value, "it") is None
    structure, tensors = flatten_state(value)
    return unflatten_state(structure, [each.clone() for each in tensors])[0]


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.sampled_from(Phase)
SCALARS |= st.integers(0, 9).map(np.int16) | st.floats(width=32).map(np.float32)
KEYS = (
    st.integers() | st.sampled_from(["a", codec.ARRAY, "builtins.dict"]) | st.tuples(st.integers(), st.just(Phase.HOT))
)
ARRAYS = st.lists(st.integers(0, 9)).flatmap(lambda items: st.sampled_from([np.array(items), torch.tensor(items)]))


def containers(items):
    lists, dicts = st.lists(items, max_size=3), st.dictionaries(KEYS, items, max_size=3)
    return st.one_of(
        *(lists.map(kind) for kind in (list, tuple, deque, functools.partial(deque, maxlen=2))),
        *(dicts.map(kind) for kind in (dict, OrderedDict, functools.partial(defaultdict, list))),
        st.builds(Best, items, items),
        st.text("ab").map(Counter),
        st.sets(st.integers(0, 7)),
    )


@settings(derandomize=True, deadline=None)
@given(st.recursive(SCALARS | ARRAYS, containers, max_leaves=8))
def test_the_codec_gives_back_the_value_and_its_types(value):
    assert repr(codec.decode(sent(codec.encode(value)))) == repr(value)


GENERATORS = {
    "torch": (lambda: torch.Generator().manual_seed(3), lambda each: float(torch.rand((), generator=each))),
    "random": (lambda: random.Random(3), random.Random.random),
    "RandomState": (lambda: np.random.RandomState(3), np.random.RandomState.random),
    "default_rng": (lambda: np.random.default_rng(3), np.random.Generator.random),
    "Philox": (lambda: np.random.Generator(np.random.Philox(3)), np.random.Generator.random),
}


def carry(build, on_train_begin=lambda callback: None, later=lambda callback: None, build_there=None, load=id):
    """Returns a member's callback, and that of a joiner, which has only begun to train, and the joiner's warnings."""
    here, there, warnings = build(), (build_there or build)(), []
    sender, receiver = (
        CallbackAttributes([each], nn.Identity(), torch.device("cpu"), lambda text, **_: warnings.append(text))
        for each in (here, there)
    )
    on_train_begin(here)
    on_train_begin(there)
    later(here)
    with receiver.restoring(sent(sender.capture())):
        load(there)
    return here, there, warnings


def setting(**attributes):
    return lambda callback: vars(callback).update(attributes)


@pytest.mark.parametrize(("built", "meanwhile"), [(False, True), (None, 0.5), ([], [1]), ("a", {"b": 2})])
def test_a_value_that_has_returned_to_its_first_one_reaches_a_joiner(built, meanwhile):
    assert carry(lambda: Plain(value=built), setting(value=meanwhile), setting(value=built))[1].value == built


@pytest.mark.parametrize("value", [deque([1, 2], maxlen=2), {"a": defaultdict(list, b=[1])}, Phase.HOT], ids=repr)
def test_a_value_that_was_made_in_training_keeps_its_type(value):
    assert repr(carry(Plain, later=setting(value=value))[1].value) == repr(value)


def test_a_resume_keeps_its_own_settings_and_its_own_objects():
    writer = logging.getLogger("of the lead")
    build = functools.partial(Plain, writer=None)
    _, there, warnings = carry(
        lambda: build(patience=3), setting(writer=writer), setting(writer=None), lambda: build(patience=5)
    )
    assert (there.patience, there.writer, warnings) == (5, writer, [])


def test_a_container_is_refilled_for_the_sake_of_its_other_names_and_its_factory():
    def build():
        history = defaultdict(lambda: [0], train=[])
        return Plain(history=history, losses=history["train"])

    _, there, _ = carry(build, later=lambda callback: callback.losses.append(0.5))
    assert there.losses is there.history["train"] and there.losses == [0.5] and there.history["new"] == [0]


def test_what_a_load_state_dict_sets_is_not_taken_back():
    assert carry(lambda: Plain(run="own"), load=setting(run="the job's"))[1].run == "the job's"


def test_a_tracked_object_in_the_dataset_keeps_its_loaded_state(tmp_path):
    class Weights(Plain):
        def state_dict(self):
            return {"values": list(self.values)}

        def load_state_dict(self, state):
            self.values = state["values"]

    class Data(list):
        pass

    for last in (3, 5):
        data = Data(range(100))
        data.weights = Weights(values=[1] * 100)
        job = reknit.init(checkpoint_dir=tmp_path)
        job.track(weights=data.weights)
        for step in job.steps(data, global_batch_size=2, micro_batch_size=2, max_steps=last):
            list(step)
            data.weights.values[step.number] = 0
    assert data.weights.values[:7] == [1, 0, 0, 0, 0, 0, 1]


class Record(dict):
    pass


@pytest.mark.parametrize("make", [Record, lambda: defaultdict(lambda: 7)], ids=["class", "factory"])
def test_a_dict_that_is_made_anew_when_training_begins_keeps_what_cannot_travel(make):
    here, there, _ = carry(
        lambda: Plain(seen=make()), lambda each: setting(seen=make())(each), lambda each: each.seen.update(a=1)
    )
    assert (type(there.seen), there.seen) == (type(here.seen), {"a": 1})
    assert getattr(there.seen, "default_factory", lambda: 7)() == 7


def test_what_a_helper_has_not_changed_stays_the_scripts():
    def build(value):
        return Plain(probe=Plain(images=torch.full((3,), value), teacher=nn.Linear(1, 1, bias=False)))

    here, there, _ = carry(lambda: build(1), build_there=lambda: build(2))
    assert there.probe.images.tolist() == [2, 2, 2] and there.probe.teacher.weight != here.probe.teacher.weight


def test_a_helpers_flag_stays_behind_with_the_file_that_it_has_opened():
    def write(callback):
        vars(callback.log).update(file=sys.stdout, is_open=True, lines=1)

    _, there, _ = carry(lambda: Plain(log=Plain(file=None, is_open=False)), later=write)
    assert vars(there.log) == {"file": None, "is_open": False, "lines": 1}


def test_helpers_are_found_in_long_and_nested_containers():
    def train(callback):
        callback.many[-1].count = callback.nested["a"][0].count = 3

    _, there, _ = carry(lambda: Plain(many=[Plain() for _ in range(99)], nested={"a": [Plain()]}), later=train)
    assert there.many[-1].count == there.nested["a"][0].count == 3


def test_a_library_that_runs_from_a_checkout_has_no_helpers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.state", types.SimpleNamespace(__file__=__file__))
    assert not is_helper(type("TrainerState", (), {"__module__": "transformers.state"})())


def test_a_dict_of_format_2_is_not_taken_for_an_encoded_value():
    callback = Plain(losses={})
    with CallbackAttributes([callback], nn.Identity(), torch.device("cpu"), print).restoring(
        {("Plain#1", "losses"): {"generator": [0.5]}}
    ):
        pass
    assert callback.losses == {"generator": [0.5]}


def test_a_factory_that_cannot_travel_is_named_when_it_is_needed():
    _, there, _ = carry(Plain, later=setting(counts=defaultdict(lambda: 1, a=2)))
    assert there.counts["a"] == 2
    with pytest.raises(reknit.UsageError, match="without its factory"):
        there.counts["b"]


@pytest.mark.parametrize("kind", GENERATORS)
def test_helper_objects_and_generators_are_followed(kind):
    make, draw = GENERATORS[kind]

    def build():
        return Plain(helpers=[Plain(average=Plain(count=0, module=nn.Linear(2, 2)), generator=make())])

    def train(callback):
        callback.helpers[0].average.count += 3
        callback.helpers[0].average.module.weight.data += 1
        callback.made = make()
        draw(callback.made), draw(callback.helpers[0].generator)

    here, there, warnings = carry(build, later=train)
    ours, theirs = here.helpers[0], there.helpers[0]
    assert theirs.average.count == 3 and theirs.average.module.weight.equal(ours.average.module.weight)
    assert (draw(theirs.generator), draw(there.made)) == (draw(ours.generator), draw(here.made)) and not warnings


def test_a_helper_that_the_joiner_lacks_is_named():
    (warning,) = carry(Plain, later=setting(average=Plain(count=3)))[2]
    assert warning.startswith("Plain#1.average was made during training")


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_models_helper_and_its_generator_are_resumed(kind, tmp_path, capsys):
    make, draw = GENERATORS[kind]

    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.schedule.scale

    def build():
        model = Scaled(4, 4)
        model.schedule = Plain(scale=1.0, generator=make())
        return with_sgd(model)

    def change(parts, number):
        schedule = parts["model"].schedule
        schedule.scale *= 0.5 + draw(schedule.generator)
        schedule.log = logging.getLogger("which belongs to this process")

    assert_resumes_as_plain_pytorch(build, change, tmp_path)
    assert warnings_in(capsys) == []


class Hostile:
    def __getattr__(self, name):
        raise KeyError(name)

    def __eq__(self, other):
        raise KeyError("eq")

    __repr__ = __len__ = __bool__ = __hash__ = None


class Endless(list):
    def __len__(self):
        raise NotImplementedError


class Slots:
    __slots__ = ("value",)


def containing_itself():
    items = []
    items.append(items)
    return items


ODD = {
    "a bound partial": lambda owner: types.MethodType(functools.partial(lambda self, flag: flag, flag=True), owner),
    "a dead proxy": lambda owner: weakref.proxy(Plain()),
    "a list of dead proxies": lambda owner: [weakref.proxy(Plain())],
    "a hostile object": lambda owner: Hostile(),
    "a list without a length": lambda owner: Endless([1]),
    "slots": lambda owner: Slots(),
    "a list in itself": lambda owner: containing_itself(),
    "a huge number": lambda owner: 10**5000,
    "an array of objects": lambda owner: np.array([Plain(), None]),
    "a sparse tensor": lambda owner: torch.eye(2).to_sparse(),
    "a meta tensor": lambda owner: torch.empty(2, device="meta"),
    "a helper that refers back": lambda owner: Plain(owner=owner, kind=Plain, module=np),
}


@pytest.mark.parametrize("is_made_in_the_loop", [False, True])
@pytest.mark.parametrize("kind", ODD)
def test_an_odd_attribute_stops_no_job_unless_it_is_code_that_the_loop_adds(kind, is_made_in_the_loop, tmp_path):
    def add(parts, number=0):
        vars(parts["model"]).update({"odd": ODD[kind](parts["model"]), 7: "a name that is no string"})
        return parts

    if is_made_in_the_loop and callable(ODD[kind](small_model()["model"])):
        with pytest.raises(UsageError, match=r"model\.odd has been set to a .*--allow untracked"):
            in_reknit(small_model, add)
        return
    expected = in_reknit(small_model)["model"].state_dict()
    build, below = (small_model, add) if is_made_in_the_loop else (lambda: add(small_model()), lambda *_: None)
    torch.testing.assert_close(in_reknit(build, below, folder=tmp_path, stops=[2])["model"].state_dict(), expected)
    carry(lambda: Plain(odd=ODD[kind](Plain())), later=lambda callback: setting(other=ODD[kind](callback))(callback))
