"""A backward pass whose group has broken is left early, but only where the script cannot tell."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import reknit


class Custom(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient)


def plainly(step, loss_of):
    for x in step:
        step.backward(loss_of(x))


def with_code_after(step, loss_of):
    for x in step:
        step.backward(loss_of(x.requires_grad_()))
        step.record(slope=x.grad.sum())


def in_a_block(step, loss_of):
    for x in step:
        with contextlib.nullcontext():
            step.backward(loss_of(x))


def in_another_loop(step, loss_of):
    for x in step:
        for _ in range(1):
            step.backward(loss_of(x))


def train(inner_loop, first_layer, exact, *, breaks):
    """The group breaks as the first backward pass begins. Returns how many reached the first layer, and a gradient."""
    job, model = reknit.init(exact=exact), nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))
    job.track(model=model)
    reached, faults = [], [None] * breaks
    model[0].weight.register_hook(lambda _: reached.append(True))

    def fail(_):
        if faults:
            job._context.rounds._group.fail(faults.pop())

    def loss_of(x):
        (loss := model[2](first_layer(model[:2], x)).mean()).register_hook(fail)
        return loss

    for step in job.steps(torch.randn(4, 2), global_batch_size=4, micro_batch_size=2, max_steps=1):
        inner_loop(step, loss_of)
    return len(reached), model[0].weight.grad


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("inner_loop", "first_layer", "is_left"),
    [
        (plainly, lambda layer, x: layer(x), True),
        (with_code_after, lambda layer, x: layer(x), False),
        (in_a_block, lambda layer, x: layer(x), False),
        (in_another_loop, lambda layer, x: layer(x), False),
        (plainly, lambda layer, x: Custom.apply(layer(x)), False),
        (plainly, lambda layer, x: checkpoint(layer, x, use_reentrant=False), False),
    ],
)
def test_the_gradient_is_that_of_an_undisturbed_step(inner_loop, first_layer, is_left, exact):
    if is_left and not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
        pytest.skip("this torch does not show whether a saved tensor has a hook, so no backward pass is left early")
    reached, gradient = train(inner_loop, first_layer, exact, breaks=1)
    assert reached == 2 + (not is_left)
    assert gradient.equal(train(inner_loop, first_layer, exact, breaks=0)[1])
