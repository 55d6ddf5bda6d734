import shutil
from pathlib import Path

import pytest
import torch
from support.resuming import DATA
from torch import nn

import reknit

FIXTURE = Path(__file__).parents[2] / "support/formats/checkpoint/2/without-frozen"


def train(folder, steps, *, base=0.25, after_track=lambda model: None, below=lambda model, number: None, **init):
    """A frozen layer that is used twice, and a head. The fixture was written by this: keep its defaults."""
    job = reknit.init(exact=True, checkpoint_dir=folder, **{"save_frozen": False} | init)
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False), nn.Linear(4, 1)).double()
    model[1].weight = model[0].weight.requires_grad_(False)
    model[0].weight.copy_(torch.arange(16).view(4, 4) * base / 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    job.track(model=model, optimizer=optimizer)
    after_track(model)
    job.track(state={})
    for step in job.steps(DATA, global_batch_size=8, micro_batch_size=4, max_steps=steps):
        for x in step:
            step.backward(model(x).square().mean())
        optimizer.step()
        below(model, step.number)
    return model.state_dict()


def saved_keys(folder):
    return list(torch.load(max(folder.glob("*.pt")), weights_only=True)["state"]["model"])


def test_unchanged_parameters_are_left_out_and_a_resume_takes_them_from_the_script(tmp_path, capsys):
    train(tmp_path, 2, checkpoint_every=1)
    assert saved_keys(tmp_path) == ["2.weight", "2.bias"]
    with pytest.warns(UserWarning, match=r"save_frozen=False.*model\.0\.weight.*strict=False"):
        assert list(reknit.load_checkpoint(tmp_path)["model"]) == ["2.weight", "2.bias"]
    with pytest.raises(reknit.UsageError, match=r"model\.0\.weight.* has another value"):
        train(tmp_path, 4, base=0.5)
    torch.testing.assert_close(train(tmp_path, 4), train(None, 4), rtol=0, atol=0)
    assert saved_keys(tmp_path) == ["2.weight", "2.bias"]
    torch.testing.assert_close(train(tmp_path, 5, save_frozen=True), train(None, 5), rtol=0, atol=0)
    assert len(saved_keys(tmp_path)) == 4
    assert "warning" not in capsys.readouterr().err


def test_a_parameter_that_has_changed_since_it_was_first_tracked_is_saved(tmp_path):
    train(tmp_path, 1, after_track=lambda model: model[0].weight.mul_(2))
    assert len(saved_keys(tmp_path)) == 4


def test_a_parameter_that_is_thawed_in_the_loop_is_saved_from_then_on(tmp_path):
    def thaw(model, number):
        model[0].weight.requires_grad_(number >= 2)

    for steps, count in [(2, 2), (3, 4), (5, 4)]:
        resumed = train(tmp_path, steps, below=thaw)
        assert len(saved_keys(tmp_path)) == count
    torch.testing.assert_close(resumed, train(None, 5, below=thaw), rtol=0, atol=0)


def test_the_stored_checksums_still_match(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    assert saved_keys(tmp_path) == ["2.weight", "2.bias"]
    torch.testing.assert_close(train(tmp_path, 5), train(None, 5))


def test_what_an_earlier_loop_trained_is_saved_although_this_one_has_frozen_it(tmp_path):
    def two_stages(folder, steps):
        job = reknit.init(exact=True, checkpoint_dir=folder, save_frozen=False)
        model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False), nn.Linear(4, 1, bias=False))
        optimizer = torch.optim.SGD(model.double().parameters(), lr=0.05)
        for trained, last in [(1, 2), (2, steps)]:
            job.track(model=model, optimizer=optimizer)
            model.requires_grad_(False)[trained].requires_grad_(True)
            for step in job.steps(DATA, global_batch_size=8, micro_batch_size=4, max_steps=last):
                for x in step:
                    step.backward(model(x).square().mean())
                optimizer.step()
        return model.state_dict()

    two_stages(tmp_path, 1)
    (second,) = tmp_path.glob("loop2-*.pt")
    assert list(torch.load(second, weights_only=True)["state"]["model"]) == ["1.weight", "2.weight"]
    torch.testing.assert_close(two_stages(tmp_path, 3), two_stages(None, 3), rtol=0, atol=0)
