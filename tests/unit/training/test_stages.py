"""Several loops in one job."""

import os
import signal

import pytest
import torch
from support.resuming import DATA, warnings_in
from torch import nn

import reknit
from reknit import UsageError

PLAN = {"global_batch_size": 8, "micro_batch_size": 4, "shuffle": False}


class Crash(Exception):
    pass


def pretrain_and_finetune(train, track=lambda **objects: None):
    """Returns the model, and what the code between the loops saw."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    track(model=model, pretraining=optimizer)
    train(1, model, optimizer, DATA)
    between = model[0].weight.clone()
    model[2] = nn.Linear(4, 1).double()
    nn.init.constant_(model[2].weight, 0.3), nn.init.zeros_(model[2].bias)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    track(optimizer=optimizer)
    train(2, model, optimizer, DATA[:8].cos())
    return model, between


def in_plain_pytorch(lengths):
    def train(loop, model, optimizer, data):
        for number in range(lengths[loop - 1]):
            optimizer.zero_grad()
            model(data.split(8)[number % (len(data) // 8)]).square().mean().backward()
            optimizer.step()

    torch.manual_seed(0)
    return pretrain_and_finetune(train)


def in_reknit(folder, lengths, trained, crash_at=None, on_resume=list):
    job = reknit.init(checkpoint_dir=folder, checkpoint_every=1, keep_checkpoints=1)
    job.on_resume(on_resume)

    def train(loop, model, optimizer, data):
        for step in job.steps(data, max_steps=lengths[loop - 1], **PLAN):
            if (loop, step.number) == crash_at:
                raise Crash
            for x in step:
                step.backward(model(x).square().mean())
            optimizer.step()
            trained.append((loop, step.number))

    return pretrain_and_finetune(train, job.track)


def assert_same(actual, expected):
    torch.testing.assert_close((actual[0].state_dict(), actual[1]), (expected[0].state_dict(), expected[1]))


@pytest.mark.parametrize("crash_at", [(1, 2), (2, 1), (2, 3)])
def test_two_stages_train_as_plain_pytorch_does_through_a_resume(tmp_path, capsys, crash_at):
    trained = []
    with pytest.raises(Crash):
        in_reknit(tmp_path, (3, 4), trained, crash_at)
    assert_same(in_reknit(tmp_path, (3, 4), trained), in_plain_pytorch((3, 4)))
    assert trained == [(1, 1), (1, 2), (1, 3), (2, 1), (2, 2), (2, 3), (2, 4)]
    assert [path.name.partition("-v")[0] for path in sorted(tmp_path.glob("*.pt"))] == [
        "loop2-step-000000004",
        "step-000000003",
    ]
    assert warnings_in(capsys) == []


def test_only_the_last_loop_can_be_extended_and_only_its_load_runs_the_hooks(tmp_path):
    in_reknit(tmp_path, (3, 2), [])
    with pytest.raises(UsageError, match=r"loop 1 has its newest checkpoint at step 3.*rollback DIR 3 --loop 1"):
        in_reknit(tmp_path, (5, 2), [])
    calls = []
    assert_same(in_reknit(tmp_path, (3, 4), [], on_resume=lambda: calls.append(1)), in_plain_pytorch((3, 4)))
    assert len(calls) == 2


def cell(job, seen, steps=None, at_step=lambda number: None):
    for step in steps or job.steps(range(12), global_batch_size=6, micro_batch_size=6, epochs=1):
        seen += [(step.number, x.tolist(), torch.rand(()).item()) for x in step]
        at_step(step.number)
    return seen


def test_a_cell_that_is_run_twice_has_its_own_order_and_seeds_and_the_first_keeps_its_own():
    job = reknit.init()
    first, second = cell(job, []), cell(job, [])
    assert [row[0] for row in first + second] == [1, 2, 1, 2]
    assert all(ours[1] != theirs[1] and ours[2] != theirs[2] for ours, theirs in zip(first, second, strict=True))
    job = reknit.init()
    both = [job.steps(range(12), global_batch_size=6, micro_batch_size=6, epochs=1) for _ in range(2)]
    assert [cell(job, [], steps) for steps in both] == [first, second]


@pytest.mark.parametrize(
    ("interrupt", "kind", "again"),
    [
        (lambda: 1 / 0, ZeroDivisionError, [1, 2, 3, 4]),
        (lambda: os.kill(os.getpid(), signal.SIGINT), reknit.Stopped, [3, 4]),
    ],
)
def test_a_cell_that_was_interrupted_goes_on_from_its_checkpoint_if_it_has_one(tmp_path, interrupt, kind, again):
    job = reknit.init(checkpoint_dir=tmp_path)
    plan = {"global_batch_size": 3, "micro_batch_size": 3, "epochs": 1}
    with pytest.raises(kind):
        cell(job, [], job.steps(range(12), **plan), lambda number: number == 1 and interrupt())
    assert [row[0] for row in cell(job, [], job.steps(range(12), **plan))] == again


def test_a_name_can_be_given_to_another_object_only_between_loops():
    job = reknit.init()
    job.track(state={"stage": 1})
    with pytest.raises(UsageError, match="already tracked"):
        job.track(state={})
    cell(job, [])
    job.track(state={"stage": 2})
    assert len(cell(job, [])) == 2


@pytest.mark.parametrize("rate", [0.1, 0.001])
def test_a_hook_of_an_earlier_loop_that_changes_this_ones_rate_gets_a_warning(tmp_path, capsys, rate):
    for last_steps in (1, 2):
        job, model = reknit.init(checkpoint_dir=tmp_path), nn.Linear(4, 1).double()
        optimizers = [torch.optim.SGD(model.parameters(), 0.1)]
        job.on_resume(lambda optimizers=optimizers: optimizers[-1].param_groups[0].update(lr=0.1))
        for steps in (1, last_steps):
            job.track(model=model, optimizer=optimizers[-1])
            for step in job.steps(DATA, max_steps=steps, **PLAN):
                for x in step:
                    step.backward(model(x).mean())
                optimizers[-1].step()
            optimizers.append(torch.optim.SGD(model.parameters(), rate))
    assert sum("before loop 1 has set optimizer" in each for each in warnings_in(capsys)) == (rate != 0.1)
