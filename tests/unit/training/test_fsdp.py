"""Pins what `sharding/fsdp.py` assumes of FSDP2's private names. If a new torch fails here, mend that module."""

import copy
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from reknit.training.sharding import fsdp


class Recorder:
    def __init__(self, undo):
        self.model = nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(3)))
        self.plain, self.events, self.gradients, self.used = copy.deepcopy(self.model), [], {}, []
        self.values = {each: each.detach().clone() for each in self.model.parameters()}
        blocks = []
        for number, module in enumerate(self.model):
            own = list(module.parameters())
            blocks.append(fsdp.Block(module, own, partial(self.begin, number, own), partial(self.take, number)))
            undo.enter_context(module[0].register_forward_hook(lambda layer, *_: self.used.append(layer.weight)))
        for each in self.values:
            each.detach().fill_(torch.nan)
        self.reset = fsdp.apply(self.model, blocks, None, torch.device("cpu"), undo)

    def begin(self, number, parameters):
        self.events.append(f"begin {number}")
        return lambda: self.events.append(f"wait {number}") or {each: self.values[each] for each in parameters}

    def take(self, number, gradients):
        self.events.append(f"take {number}")
        self.gradients |= gradients

    def is_free(self):
        return list(self.model.parameters()) == list(self.values) and not any(
            each.untyped_storage().nbytes() for each in self.used
        )


def test_blocks_are_prefetched_used_and_freed_in_order():
    with ExitStack() as undo:
        script, x = Recorder(undo), torch.ones(2, 3)
        loss = script.model(x).sum()
        assert ", ".join(script.events) == "begin 0, wait 0, begin 1, wait 1, begin 2, wait 2"
        assert script.is_free()
        script.events.clear()
        loss.backward()
        assert ", ".join(script.events) == "begin 2, wait 2, begin 1, take 2, wait 1, begin 0, take 1, wait 0, take 0"
        assert script.is_free() and not torch.distributed.is_initialized()
    script.plain(x).sum().backward()
    for own, plain in zip(script.model.parameters(), script.plain.parameters(), strict=True):
        assert own.grad is None and script.gradients[own].equal(plain.grad)


def test_a_pass_that_is_cut_short_leaves_nothing_behind():
    with ExitStack() as undo:
        script = Recorder(undo)
        script.model[0](torch.ones(2, 3))
        script.reset()
        script.events.clear()
        script.model[1](torch.ones(2, 3))
        assert script.events == ["begin 1", "wait 1", "begin 2"] and script.is_free()


def test_afterwards_the_model_is_as_it_was():
    def outline(model):
        hooks = (
            {key: len(each) for key, each in vars(part).items() if key.endswith("hooks")} for part in model.modules()
        )
        attributes = [sorted(vars(each)) for each in (*model.modules(), *model.parameters())]
        return list(map(type, model.modules())), attributes, list(hooks)

    with ExitStack() as undo:
        script = Recorder(undo)
        script.model(torch.ones(2, 3)).sum().backward()
    assert outline(script.model) == outline(script.plain)
