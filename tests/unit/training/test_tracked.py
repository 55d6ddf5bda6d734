"""State that a plain `state_dict` and `load_state_dict` would not bring back as it was."""

import numpy as np
import pytest
import torch
from torch import nn

import reknit
from reknit.training.checkpoints.staging import StagingMemory
from reknit.training.rounds.audit import dict_checksums
from reknit.training.state.tracked import TrackedObjects

CPU = torch.device("cpu")
DATA = torch.ones(8, 1)


def tracking(**objects):
    tracked = TrackedObjects()
    tracked.add(objects)
    return tracked


def send_to(source, receiver, device=CPU):
    source.require_loadable()
    receiver.restore(StagingMemory().copy(source.capture()), device)


def test_numpy_scalars_keep_their_types_but_as_keys_and_in_sets_and_the_checksum_is_the_same():
    def state(number):
        values = [np.float32(0.1), 0.1, {number(8), number(0)}, (np.int64(3), "a", np.True_), np.str_("b")]
        return {"values": values, number(1): {(number(2), 3): np.float16(0.1)}}

    arrived = {}
    source, receiver = tracking(state=state(np.int64)), tracking(state=arrived)
    send_to(source, receiver)
    assert arrived["values"].pop(2) == {0, 8}
    expected = state(int)
    del expected["values"][2]
    assert repr(arrived) == repr(expected)
    send_to(source, receiver)
    assert dict_checksums(source) == dict_checksums(receiver)


def test_a_running_mean_in_float32_is_the_same_wherever_the_job_is_resumed(tmp_path):
    def train(folder, steps):
        job, state = reknit.init(checkpoint_dir=folder), {"mean": np.float32(1)}
        job.track(state=state)
        for step in job.steps(DATA, global_batch_size=8, micro_batch_size=8, max_steps=steps):
            list(step)
            state["mean"] = 0.9 * state["mean"] + 0.1 / step.number
        return float(state["mean"])

    assert [train(tmp_path, steps) for steps in range(1, 6)] == [train(None, steps) for steps in range(1, 6)]


@pytest.mark.parametrize(("key", "named"), [(nn.Parameter(), "torch.nn.parameter.Parameter"), (range(1), "range")])
def test_a_key_that_cannot_travel_is_refused_by_name_after_the_step_that_first_makes_it(key, named):
    job, state = reknit.init(), {"means": {}}
    job.track(state=state)
    with pytest.raises(reknit.UsageError, match=rf"state\['means'\] has a key that is a .*{named}"):
        for step in job.steps(DATA, global_batch_size=8, micro_batch_size=8, max_steps=5):
            list(step)
            state["means"][key] = 0
    assert step.number == 1


def test_a_schedule_may_begin_to_return_numpy_scalars(tmp_path):
    job, model = reknit.init(checkpoint_dir=tmp_path), nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: np.cos(done) if done else 1)
    job.track(model=model, optimizer=optimizer, scheduler=scheduler)
    for step in job.steps(DATA, global_batch_size=8, micro_batch_size=8, epochs=1):
        for x in step:
            step.backward(model(x).mean())
        optimizer.step()
        scheduler.step()
    assert reknit.load_checkpoint(tmp_path)["optimizer"]["param_groups"][0]["lr"] == np.cos(1)


def test_a_tensor_in_a_dict_returns_to_the_device_if_it_was_there():
    arrived = {}
    captured = tracking(state={"there": torch.ones(1, device="meta"), "here": [torch.ones(1)]}).capture()
    captured["state"]["state"]["there"] = torch.ones(1)
    tracking(state=arrived).restore(captured, torch.device("meta"))
    assert arrived["there"].is_meta and arrived["here"][0].is_cpu


def test_optimizer_state_keeps_a_type_wider_than_its_parameters():
    def make():
        model = nn.Linear(1, 1).bfloat16()
        optimizer = torch.optim.SGD(model.parameters())
        return (
            tracking(model=model, optimizer=optimizer),
            optimizer.state[model.bias],
            lambda: optimizer.state[model.bias],
        )

    (source, state, _), (receiver, _, arrived) = make(), make()
    state["master"] = torch.tensor([1.0001])
    send_to(source, receiver)
    torch.testing.assert_close(arrived(), state, rtol=0, atol=0)


class Merging(nn.Linear):
    """Folds an offset into its bias while it evaluates, as LoRA layers do."""

    def train(self, mode=True):
        self.bias.data += self.training - mode
        return super().train(mode)


def test_modes_change_through_each_modules_own_train_method():
    model = nn.Sequential(Merging(1, 1), nn.Dropout().eval())
    model[0].bias.data.zero_()
    job = reknit.init()
    job.track(model=model)
    assert job.evaluate(DATA, lambda _: {"bias": model[0].bias}, micro_batch_size=8) == {"bias": 1}
    assert (model[0].bias.item(), [part.training for part in model.modules()]) == (0, [True, True, False])

    joiner = nn.Sequential(Merging(1, 1), nn.Dropout())
    send_to(tracking(model=model.eval()), tracking(model=joiner))
    assert (joiner[0].bias.item(), joiner.train()[0].bias.item()) == (1, 0)


def test_a_module_that_two_parents_share_keeps_its_own_mode():
    def pair():
        body = nn.Sequential(nn.Dropout(), Merging(1, 1))
        return {"student": nn.Sequential(body), "teacher": nn.Sequential(body)}

    def modes(modules):
        return [part.training for module in modules.values() for part in module.modules()]

    job, ours, theirs = reknit.init(), pair(), pair()
    ours["teacher"].eval()
    ours["student"].train()
    before = modes(ours)
    job.track(**ours)
    job.evaluate(DATA, lambda _: {}, micro_batch_size=8)
    send_to(tracking(**ours), tracking(**theirs))
    assert modes(ours) == modes(theirs) == before == [True] * 4 + [False] + [True] * 3


def test_a_sparse_buffer_is_saved(tmp_path):
    job, model = reknit.init(checkpoint_dir=tmp_path), nn.Linear(1, 1)
    model.register_buffer("graph", torch.eye(2).to_sparse())
    job.track(model=model)
    for step in job.steps(DATA, global_batch_size=8, micro_batch_size=4, epochs=1):
        for x in step:
            step.backward(model(x).mean())
    torch.testing.assert_close(reknit.load_checkpoint(tmp_path)["model"]["graph"], model.graph)
