"""Whatever happens in a backward pass, a step's gradient is the weighted mean of its micro-batches' own."""

import pytest
import torch
from torch import nn

import reknit

DATA = torch.linspace(-2, 3, 20, dtype=torch.float64).reshape(10, 2)
WEIGHTS = [1.0, 5.0, 2.0]


class Injecting(torch.autograd.Function):
    """Hands a second loss a gradient of 1, as mixtures of experts do for their balancing loss."""

    @staticmethod
    def forward(ctx, value, extra):
        return value.clone()

    @staticmethod
    def backward(ctx, incoming):
        return incoming, incoming.new_ones(())


def inject(model):
    model.register_forward_hook(lambda _, __, out: Injecting.apply(out, model[0].weight.square().sum()))


def clamp_activations(model):
    model[1].register_full_backward_hook(lambda _, incoming, __: (incoming[0].clamp(-0.01, 0.01),))


def clamp_after_accumulation(model):
    def clamp(parameter):
        parameter.grad.clamp_(-0.1, 0.1)

    model[0].weight.register_post_accumulate_grad_hook(clamp)


def unfreeze_in_the_forward_pass(model):
    model[0].requires_grad_(False)
    model.register_forward_pre_hook(lambda *_: model[0].requires_grad_(True) and None)


CHANGES = {
    "injected": inject,
    "clamped": lambda model: model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1)),
    "decayed": lambda model: model[0].weight.register_hook(lambda gradient: gradient + 0.1 * model[0].weight.data),
    "normalised": lambda model: model[2].weight.register_hook(lambda gradient: gradient / gradient.norm()),
    "activations clamped": clamp_activations,
    "clamped after accumulation": clamp_after_accumulation,
    "unfrozen in the forward pass": unfreeze_in_the_forward_pass,
}


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)).double()


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("from_step", [1, 2])
@pytest.mark.parametrize("change", CHANGES)
def test_each_backward_pass_is_that_of_a_rank_of_ddp(change, from_step, exact):
    plain, own = build(), []
    CHANGES[change](plain)
    for x, weight in zip(DATA.split(4), WEIGHTS, strict=True):
        plain.zero_grad()
        plain(x).square().mean().backward()
        own.append([each.grad * weight / sum(WEIGHTS) for each in plain.parameters()])

    job, model = reknit.init(exact=exact, allow={"untracked"}), build()
    job.track(model=model, optimizer=torch.optim.SGD(model.parameters()))
    for step in job.steps(DATA, global_batch_size=10, micro_batch_size=4, epochs=2, shuffle=False):
        if step.number == from_step:
            CHANGES[change](model)
        for x, weight in zip(step, [*WEIGHTS, None], strict=False):
            step.backward(model(x).square().mean(), weight=weight)
    torch.testing.assert_close([each.grad for each in model.parameters()], list(map(sum, zip(*own, strict=True))))


def test_large_weights_do_not_overflow_the_first_sum_of_float16_gradients():
    job, model = reknit.init(), nn.Linear(1, 1).half()
    job.track(model=model)
    for step in job.steps(torch.ones(4, 1).half(), global_batch_size=4, micro_batch_size=2, epochs=1):
        for x in step:
            step.backward(1024 * model(x).mean(), weight=512 * len(x))
    assert model.bias.grad.item() == 1024
