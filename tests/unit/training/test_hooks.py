"""Whatever reknit installs for the loop is undone, however the script leaves it."""

import itertools
import signal

import pytest
import torch
from support.small_job import Script, steps_in
from torch import nn

import reknit


def learn(step, model, optimizer):
    for x in step:
        step.backward(model(x[:, None].float()).square().mean())
    optimizer.step()


def assert_plain_pytorch_works(model, handler):
    model(torch.ones(2, 1)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.0).step()
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.parametrize("where", ["above", "below"])
@pytest.mark.parametrize("how", ["break", "raise"])
def test_no_hook_outlives_a_loop_over_a_named_iterator(tmp_path, how, where):
    script, handler = Script(tmp_path), signal.getsignal(signal.SIGTERM)
    steps = iter(script.job.steps(script.data, global_batch_size=6, micro_batch_size=2, max_steps=5))
    try:
        for step in steps:
            if where == "below":
                learn(step, script.model, script.optimizer)
            if how == "break":
                break
            raise KeyError
    except KeyError:
        pass
    assert_plain_pytorch_works(script.model, handler)
    steps.close()


def test_a_named_iterator_can_be_taken_up_again(tmp_path):
    def in_pieces(steps):
        steps = iter(steps)
        yield from itertools.islice(steps, 2)
        yield next(iter(steps))
        yield from steps

    assert Script(tmp_path / "a").train(6, wrap=in_pieces).equals(Script(tmp_path / "b").train(6))
    assert steps_in(tmp_path / "a") == [6]


def test_the_hooks_come_back_with_the_loop(tmp_path):
    script = Script(tmp_path)
    steps = iter(script.job.steps(script.data, global_batch_size=6, micro_batch_size=2, max_steps=5))
    for step in itertools.islice(steps, 1):
        learn(step, script.model, script.optimizer)
    with pytest.raises(reknit.UsageError, match="before the step's gradient was complete"):
        for _ in steps:
            script.optimizer.step()
    steps.close()


@pytest.mark.parametrize("has_scheduler", [False, True])
def test_an_error_in_the_optimizer_leaves_the_rate_unscaled(has_scheduler):
    class Failing(torch.optim.SGD):
        def step(self):
            used.append(self.param_groups[0]["lr"])
            if len(used) == 2:
                raise torch.OutOfMemoryError
            super().step()

    job, model, used, seen = reknit.init(), nn.Linear(1, 1), [], []
    job.track(model=model, optimizer=(optimizer := Failing(model.parameters(), 0.125)))
    if has_scheduler:
        job.track(scheduler=(scheduler := torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0)))
    before = vars(optimizer).get("step")
    scaling = reknit.LinearScaling(4)
    for step in job.steps(range(8), micro_batches_per_worker=1, micro_batch_size=2, max_steps=4, lr_scaling=scaling):
        try:
            learn(step, model, optimizer)
        except torch.OutOfMemoryError:
            seen.append(optimizer.param_groups[0]["lr"])
        if has_scheduler:
            scheduler.step()
    assert (used, seen) == ([0.125 / 4] * 4, [0.125])
    assert vars(optimizer).get("step") is before
