"""The rules of use: a pattern from a plain loop raises, and says what to write instead."""

import contextlib
import itertools
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

import reknit
from reknit import UsageError

DATA = torch.arange(16.0).reshape(16, 1)


@pytest.fixture
def it():
    job, model = reknit.init(), nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    scheduler, state = torch.optim.lr_scheduler.StepLR(optimizer, 1), {"seen": 0}
    job.track(model=model, optimizer=optimizer, scheduler=scheduler, state=state)

    def steps(**options):
        return job.steps(DATA, **{"global_batch_size": 8, "micro_batch_size": 4, "epochs": 2} | options)

    return SimpleNamespace(**locals())


def train(it, step):
    for x in step:
        step.backward(it.model(x).mean())
    it.optimizer.step()


def backward(it, step, x):
    step.backward(it.model(x).mean())


INSIDE = {
    "optimizer.step": (lambda it, step, x: (backward(it, step, x), it.optimizer.step()), "once after the inner loop"),
    "zero_grad first": (lambda it, step, x: (it.optimizer.zero_grad(), backward(it, step, x)), "Remove zero_grad"),
    "zero_grad last": (lambda it, step, x: (backward(it, step, x), it.model.zero_grad()), "Remove zero_grad"),
    "zero in place": (lambda it, step, x: (backward(it, step, x), it.model.zero_grad(False)), "Remove zero_grad"),
    "clip": (
        lambda it, step, x: (backward(it, step, x), nn.utils.clip_grad_value_(it.model.parameters(), 1)),
        "clip or unscale after",
    ),
    "bare backward": (lambda it, step, x: it.model(x).mean().backward(), r"write step.backward\(loss\)"),
    "two backwards": (lambda it, step, x: (backward(it, step, x), backward(it, step, x)), "add the losses"),
    "untracked scaler": (
        lambda it, step, x: step.backward(it.model(x).mean(), scaler=torch.amp.GradScaler("cpu")),
        r"job.track\(scaler=scaler\)",
    ),
    "tracked dict": (lambda it, step, x: it.state.update(seen=len(x)), r"state\['seen'\] changed inside"),
    "scheduler": (lambda it, step, x: it.scheduler.step(), "scheduler changed inside"),
    "evaluate": (lambda it, step, x: it.job.evaluate(DATA, dict, micro_batch_size=1), "after that loop"),
    "loss too early": (lambda it, step, x: step.loss, "after the inner loop"),
    "loss is no scalar": (lambda it, step, x: step.backward(it.model(x)), "take its mean"),
    "negative weight": (lambda it, step, x: step.backward(it.model(x).mean(), weight=-1), "not negative"),
    "text as a metric": (lambda it, step, x: step.record(name="x"), "name must be a number"),
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("mistake", INSIDE)
def test_inside_the_inner_loop(it, mistake, exact):
    act, advice = INSIDE[mistake]
    it.job = reknit.init(exact=exact)
    it.job.track(model=it.model, optimizer=it.optimizer, scheduler=it.scheduler, state=it.state)
    with pytest.raises(UsageError, match=advice):
        for step in it.job.steps(DATA, global_batch_size=8, micro_batch_size=4, max_steps=1):
            for x in step:
                act(it, step, x)


@pytest.mark.parametrize("then", ["optimizer.step", "next step", "break"])
def test_a_break_out_of_the_inner_loop(it, then):
    with pytest.raises(UsageError, match="break"):
        for step in it.steps():
            for x in step:
                backward(it, step, x)
                break
            if then == "optimizer.step":
                it.optimizer.step()
            if then == "break":
                break
        it.job.run_on_lead(lambda: pytest.fail("the model was exported"))


AFTER = {
    "backward": (lambda it, step: backward(it, step, DATA), "belongs inside the inner loop"),
    "untracked optimizer": (lambda it, step: torch.optim.Adam(it.model.parameters()).step(), "Adam is not tracked"),
    "second job.steps": (lambda it, step: it.steps(), "before the last loop had ended"),
    "late track": (lambda it, step: it.job.track(more={}), "before the loop"),
}


@pytest.mark.parametrize("mistake", AFTER)
def test_after_the_inner_loop(it, mistake):
    act, advice = AFTER[mistake]
    with pytest.raises(UsageError, match=advice):
        for step in it.steps():
            train(it, step)
            act(it, step)


def test_a_step_that_is_skipped(it):
    with pytest.raises(UsageError, match="step 1 was not iterated"):
        list(it.steps())


def test_a_second_pass_over_the_loop(it):
    steps = it.steps()
    with pytest.raises(UsageError, match="epochs=N"):
        for _ in range(2):
            for step in steps:
                train(it, step)


def test_zero_grad_outside_the_inner_loop_is_harmless(it):
    for step in it.steps(max_steps=2, shuffle=False):
        it.optimizer.zero_grad()
        train(it, step)
        assert it.model.weight.grad.item() == DATA[8 * step.number - 8 : 8 * step.number].mean()
        it.optimizer.zero_grad(set_to_none=False)


def test_a_backward_above_the_inner_loop(it):
    with pytest.raises(UsageError, match="above the inner loop"):
        for step in it.steps():
            it.model.weight.abs().sum().backward()
            train(it, step)


def test_a_backward_below_the_inner_loop_may_add_to_the_gradient_but_not_stand_in_for_it(it):
    for step in it.steps(max_steps=2):
        train(it, step)
        it.model.bias.sum().backward()
        assert it.model.bias.grad.item() == 2

    job = reknit.init()
    job.track(model=it.model)
    with pytest.raises(UsageError, match=r"Write step.backward\(loss\) inside"):
        for step in job.steps(DATA, global_batch_size=8, micro_batch_size=4, epochs=1):
            losses = [it.model(x).mean() for x in step]
            losses[-1].backward()


def test_an_error_that_is_caught_half_way_through_a_backward_pass(it):
    with pytest.raises(UsageError, match="was caught"):
        for step in it.steps():
            for x in step:
                loss = it.model(x).mean()
                loss.register_hook(lambda _: 1 / 0)
                with contextlib.suppress(ZeroDivisionError):
                    step.backward(loss)


UPDATES = {
    "accumulating by hand": (lambda optimizer, number: number % 2 or optimizer.step(), 8),
    "accumulating over four": (lambda optimizer, number: number % 4 or optimizer.step(), 8),
    "accumulating later on": (lambda optimizer, number: (number > 4 and number % 2) or optimizer.step(), 20),
    "clearing first": (lambda optimizer, number: (optimizer.zero_grad(), optimizer.step()), 8),
    "never stepping": (lambda optimizer, number: None, 8),
    "skipping now and then": (lambda optimizer, number: number % 3 and optimizer.step(), None),
    "skipping the first steps": (lambda optimizer, number: number > 6 and optimizer.step(), None),
    "skipping a long stretch": (lambda optimizer, number: 3 < number < 30 or optimizer.step(), None),
    "clearing in place of a step": (
        lambda optimizer, number: optimizer.zero_grad() if number % 2 else optimizer.step(),
        None,
    ),
}


@pytest.mark.parametrize("kind", UPDATES)
def test_gradients_that_reach_no_optimizer_are_refused_unless_they_are_skipped_on_purpose(it, kind):
    update, last = UPDATES[kind]
    refusal = pytest.raises(UsageError, match=r"reached no optimizer.*--allow unused-gradients")
    with refusal if last else contextlib.nullcontext():
        for step in it.steps(epochs=20):
            for x in step:
                backward(it, step, x)
            update(it.optimizer, step.number)
    assert step.number == (last or 40)


def test_a_wrapper_that_counts_the_steps_is_refused_before_the_first(it):
    with pytest.raises(UsageError, match=r"islice or zip ends the loop.*max_steps.*--allow untracked"):
        for _ in itertools.islice(it.steps(), 2):
            pytest.fail("a step has begun")
    with pytest.raises(UsageError, match="islice or zip ends the loop"):
        for _ in zip(range(2), it.steps(), strict=False):
            pytest.fail("a step has begun")
    for step, _ in zip(it.steps(), range(4), strict=False):
        train(it, step)
    assert step.number == 4


def test_an_error_in_another_for_statement_is_not_taken_for_such_a_wrapper(it, capsys):
    with pytest.raises(ZeroDivisionError):
        for step in it.steps(collate_fn=lambda samples: 1 / 0):
            for _ in step:
                pass
    assert capsys.readouterr().err == ""


def test_outside_the_loop_anything_goes(it):
    for step in it.steps():
        train(it, step)
    it.model.zero_grad()
    it.model(DATA).mean().backward()
    torch.optim.Adam(it.model.parameters()).step()
    assert it.model.bias.grad.item() == 1


def test_a_tracked_scaler_must_be_passed(it):
    it.job.track(scaler=torch.amp.GradScaler("cpu"))
    with pytest.raises(UsageError, match="scaler=scaler"):
        for step in it.steps():
            train(it, step)


def test_what_cannot_be_tracked(it):
    with pytest.raises(UsageError, match=r"net.1 is a SyncBatchNorm"):
        it.job.track(net=nn.Sequential(nn.ReLU(), nn.SyncBatchNorm(2)))
    wrapper = nn.parallel.DistributedDataParallel.__new__(nn.parallel.DistributedDataParallel)
    nn.Module.__init__(wrapper)
    with pytest.raises(UsageError, match="track the bare module"):
        it.job.track(net=wrapper)
    with pytest.raises(UsageError, match=r"job.track\(state=\{'best'"):
        it.job.track(best=0.5)
    with pytest.raises(UsageError, match="already tracked as 'model'"):
        it.job.track(model=nn.ReLU())


def test_an_optimizer_of_an_untracked_module(it):
    it.job.track(other=torch.optim.SGD(nn.Linear(3, 2).parameters()))
    with pytest.raises(UsageError, match=r"other updates a parameter of shape \(2, 3\) that is in no tracked module"):
        next(iter(it.steps()))


@pytest.mark.parametrize(("value", "named"), [(np.random.get_state(), "numpy.ndarray"), (print, "builtin")])
def test_state_that_would_not_load_is_refused_at_the_start_by_name(it, value, named):
    it.state["deep"] = [1, {"er": value}]
    with pytest.raises(UsageError, match=rf"state\['deep'\]\[1\]\['er'\].* is a {named}"):
        next(iter(it.steps()))


def test_a_sparse_gradient_is_refused_by_name():
    job, model = reknit.init(), nn.Embedding(4, 2, sparse=True)
    job.track(table=model)
    with pytest.raises(UsageError, match=r"table.weight has a sparse gradient"):
        for step in job.steps(range(4), global_batch_size=2, micro_batch_size=2, epochs=1):
            for x in step:
                step.backward(model(x).mean())


class Endless(IterableDataset):
    def __iter__(self):
        yield 0


@pytest.mark.parametrize("dataset", [Endless(), iter([1])])
def test_a_stream_that_is_not_shards_is_pointed_to_shards(dataset):
    with pytest.raises(UsageError, match=r"reknit.Shards\(items, read\)"):
        reknit.init().steps(dataset, global_batch_size=2, micro_batch_size=1)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"global_batch_size": None}, "exactly one of"),
        ({"micro_batches_per_worker": 1}, "exactly one of"),
        ({"micro_batch_size": 0}, "micro_batch_size must be"),
        ({"epochs": 1.5}, "epochs must be"),
        ({"order": [1, 2]}, "function of the epoch"),
        ({"lr_scaling": reknit.LinearScaling(1)}, "micro_batches_per_worker"),
    ],
)
def test_bad_arguments_of_steps(it, options, complaint):
    with pytest.raises(UsageError, match=complaint):
        it.steps(**options)


@pytest.mark.parametrize("options", [{"seed": -1}, {"keep_checkpoints": 0}, {"checkpoint_every": timedelta(0)}])
def test_bad_arguments_of_init(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        reknit.init(**options)


def test_under_torchrun_a_script_does_not_train_copies_in_silence(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="reknit run"):
        reknit.init()


def test_catching_an_error_of_the_data_does_not_let_a_break_complete_the_job(tmp_path):
    def order(epoch):
        return [0, 1] if epoch == 0 else 1 / 0

    job = reknit.init(checkpoint_dir=tmp_path)
    for step in job.steps(range(2), global_batch_size=2, micro_batch_size=2, epochs=2, order=order):
        try:
            list(step)
        except ZeroDivisionError:
            break
    with pytest.raises(reknit.UsageError, match="left early"):
        assert job.is_lead
    assert not list(tmp_path.glob("*.pt"))
