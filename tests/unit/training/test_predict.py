"""`job.predict`, and `job.evaluate` with torchmetrics, against one pass over the whole dataset."""

from collections import UserDict, namedtuple
from functools import partial

import numpy as np
import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import classification, regression

import reknit
from reknit import UsageError
from reknit.core.partition import TreeSum, block_partition
from reknit.training.rounds import outputs
from reknit.training.step.metric_states import MetricStates

GENERATOR = torch.Generator().manual_seed(0)
SCORES, LABELS = torch.rand(50, generator=GENERATOR), torch.randint(2, (50,), generator=GENERATOR)
DATASET = TensorDataset(SCORES, LABELS)


@pytest.fixture(params=["before the loop", "in the loop"])
def job(request):
    job = reknit.init()
    if request.param == "before the loop":
        yield job
        return
    for step in job.steps(range(1), global_batch_size=1, micro_batch_size=1, max_steps=1):
        list(step)
        yield job


def test_outputs_come_once_each_in_the_datasets_order_and_keep_their_structure(job):
    Pair = namedtuple("Pair", "score label")

    def fn(batch):
        texts = [f"text {score:.3f}" for score in batch[0]]
        return UserDict(pair=Pair(*batch), texts=texts, array=batch[0].numpy(), size=len(texts), absent=None)

    result = job.predict(DATASET, fn, micro_batch_size=16)
    assert result.pop("texts") == [f"text {score:.3f}" for score in SCORES] and result.pop("absent") is None
    expected = {"pair": (SCORES, LABELS), "array": SCORES, "size": [16, 16, 16, 2]}
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


@pytest.mark.parametrize("size", [4, 5])
def test_strings_from_the_batch_come_in_the_datasets_order(job, size):
    names = [f"file {index}" for index in range(8)]
    dataset = list(zip(SCORES, names, strict=False))
    assert job.predict(dataset, lambda batch: (batch[0], batch[1]), micro_batch_size=size)[1] == names


def test_a_tuple_of_strings_that_the_function_makes_is_structure(job):
    result = job.predict([(0, "a"), (1, "b")], lambda batch: (batch[1][0], batch[1][0].upper()), micro_batch_size=1)
    assert result == (["a", "b"], ["A", "B"])


def test_predict_takes_a_loader(job):
    assert job.predict(DataLoader(DATASET, batch_size=7), lambda batch: batch[1]).equal(LABELS)


@pytest.mark.parametrize(
    ("fn", "complaint"),
    [
        (
            lambda batch: {"tokens": torch.zeros(1, len(batch[0]))},
            r"result\['tokens'\] is a tensor of shape \(n, 16\).* \(n, 2\)",
        ),
        (lambda batch: {len(batch[0]): 0}, "keys 16 for one micro-batch and a dict with the keys 2"),
        (lambda batch: [object()], r"the result\[0\] is a builtins.object"),
        (lambda batch: torch.zeros(1).expand(2**29), "more than 1 GiB"),
    ],
)
def test_outputs_that_cannot_be_joined_are_refused(job, fn, complaint):
    with pytest.raises(UsageError, match=complaint):
        job.predict(DATASET, fn, micro_batch_size=16)


def test_the_limit_is_for_all_outputs_together(job, monkeypatch):
    monkeypatch.setattr(outputs, "MAX_BYTES", 10_000)
    with pytest.raises(UsageError, match=r"results of job.predict take more than"):
        job.predict(DATASET, lambda batch: torch.zeros(1000), micro_batch_size=1)


TENSORS = st.builds(
    lambda dtype, shape, turn: (lambda x: x.mT if turn and x.dim() > 1 else x)(
        torch.arange(int(np.prod(shape))).reshape(shape).to(dtype)
    ),
    st.sampled_from([torch.bool, torch.bfloat16, torch.int64, torch.complex64]),
    st.lists(st.integers(0, 3), max_size=3),
    st.booleans(),
)
VALUES = st.recursive(
    st.none() | st.integers() | st.text() | st.binary(min_size=1) | TENSORS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.integers(), inner, max_size=3)
    ),
    max_leaves=5,
)


@given(VALUES)
def test_a_result_arrives_as_it_was(value):
    assert repr(outputs.unpack(outputs.pack(value, "a test"))) == repr(value)


def collection():
    return torchmetrics.MetricCollection(
        [classification.BinaryPrecision(), classification.BinaryRecall()], prefix="val_"
    )


METRICS = {
    "auc": classification.BinaryAUROC,
    "binned": partial(classification.BinaryAUROC, thresholds=7),
    "f1": classification.BinaryF1Score,
    "matrix": classification.BinaryConfusionMatrix,
    "error": regression.MeanSquaredError,
    "pearson": regression.PearsonCorrCoef,
    "both": collection,
    "sum": lambda: classification.BinaryF1Score() + classification.BinaryAccuracy(),
}


def update(metrics, scores, labels):
    for name, metric in metrics.items():
        metric.update(scores, labels.float() if name == "pearson" else labels)


def test_metrics_have_their_value_over_the_whole_dataset(job):
    metrics, whole = ({name: make() for name, make in METRICS.items()} for _ in range(2))
    update(whole, SCORES, LABELS)
    update(metrics, 1 - SCORES, LABELS)
    for size in (7, 50):
        result = job.evaluate(DATASET, lambda batch: update(metrics, *batch), micro_batch_size=size, metrics=metrics)
        assert type(result["auc"]) is float
        as_tensors = torch.utils._pytree.tree_map(torch.as_tensor, result)
        torch.testing.assert_close(as_tensors, {name: metric.compute() for name, metric in whole.items()})


def test_metrics_do_not_look_for_a_process_group(job):
    looks = []
    metric = classification.BinaryAUROC(distributed_available_fn=lambda: looks.append(True))
    job.evaluate(DATASET, lambda batch: {"each": metric(*batch)}, micro_batch_size=25, metrics={"auc": metric})
    assert not looks
    metric.sync()
    assert looks


def test_a_metric_that_the_function_never_updates_gets_a_warning(job):
    with pytest.warns(UserWarning, match="BinaryAccuracy was called before the ``update``"):
        job.evaluate(DATASET, lambda batch: None, micro_batch_size=16, metrics={"a": classification.BinaryAccuracy()})


def test_a_collection_gives_its_own_names_beside_the_means(job):
    metrics, whole = collection(), collection()

    def fn(batch):
        metrics(*batch)
        return {"score": batch[0].mean()}

    result = job.evaluate(DATASET, fn, micro_batch_size=8, metrics=metrics)
    expected = {"score": SCORES.mean(), **whole(SCORES, LABELS)}
    assert result == pytest.approx({name: float(each) for name, each in expected.items()})


def test_members_may_list_their_metrics_in_different_orders():
    def states_of(thresholds, rows):
        metrics = {f"at {each}": classification.BinaryAccuracy(each) for each in thresholds}
        for metric in metrics.values():
            metric.update(SCORES[rows], LABELS[rows])
        return MetricStates(metrics)

    ours, theirs = states_of([0.1, 0.9], slice(25)), states_of([0.9, 0.1], slice(25, None))
    whole = states_of([0.1, 0.9], slice(None))
    assert ours.compute(ours.merge(ours.take(), theirs.take())) == whole.compute(whole.take())


def test_no_bit_of_a_metric_depends_on_the_number_of_members():
    metrics, results = {name: METRICS[name]() for name in ("error", "pearson", "auc", "both")}, []
    states, batches = MetricStates(metrics), list(DataLoader(DATASET, batch_size=4))
    for members in (1, 2, 5, 20):
        whole = TreeSum(len(batches), states.merge)
        for block in block_partition(range(members), len(batches)).values():
            own = TreeSum(len(batches), states.merge)
            for at in block:
                states.reset()
                update(metrics, *batches[at])
                own.push(range(at, at + 1), states.take())
            for span, state in own.subtrees:
                whole.push(span, outputs.unpack(outputs.pack(state, "a test")))
        results.append(states.compute(whole.subtrees[0][1]))
    assert all(each == results[0] for each in results)


class Unjoinable(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0))

    def update(self):
        self.total += 1

    def compute(self):
        return self.total


@pytest.mark.parametrize(
    ("metrics", "complaint"),
    [
        ({"mine": Unjoinable()}, "its state 'total' is joined"),
        ({"mine": len}, "not a metric of torchmetrics"),
        ([torchmetrics.SumMetric()], "give each metric a name"),
        ({"loss": torchmetrics.SumMetric()}, "'loss' both from its fn and from its metrics"),
    ],
)
def test_bad_metrics_are_refused(job, metrics, complaint):
    with pytest.raises(UsageError, match=complaint):
        job.evaluate(DATASET, lambda batch: {"loss": 1}, micro_batch_size=25, metrics=metrics)
