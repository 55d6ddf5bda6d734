"""What keeps a bad state out of the checkpoints, and the checkpoints out of harm's way."""

import errno
import math
import os

import pytest
import torch
from support.resuming import DATA, in_reknit, small_model, warnings_in, with_sgd

import reknit
from reknit.training import failpoints
from reknit.training.checkpoints import file_format
from reknit.training.checkpoints.folder import CheckpointFolder, CheckpointId


def train(folder, *, spoil, skips=False, scaler=None):
    job, parts = reknit.init(checkpoint_dir=folder, checkpoint_every=1, keep_checkpoints=1), small_model()
    model, optimizer = parts.values()
    job.track(**parts, **({"scaler": scaler} if scaler else {}))
    for step in job.steps(DATA, global_batch_size=8, micro_batch_size=4, max_steps=5):
        for position, x in enumerate(step):
            hidden = model[:2](x)
            loss = spoil(hidden, model) if (step.number, position) == (3, 1) else model[2](hidden).mean()
            step.backward(loss, scaler=scaler)
        if scaler:
            scaler.step(optimizer), scaler.update()
        elif not skips or torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()


SPOILS = {
    "loss of micro-batch 1 on worker 0 was inf": lambda hidden, model: model[2](hidden).square().mean() * math.inf,
    "gradient of micro-batch 1 on worker 0 was nan": lambda hidden, model: (hidden * 0).abs().sqrt().mean(),
}


@pytest.mark.parametrize("seen", SPOILS)
def test_the_step_and_the_micro_batch_are_named_and_the_checkpoint_stays(seen, tmp_path):
    with pytest.raises(reknit.ReknitError, match=f"after step 3, model.* is not finite. In step 3, the {seen}"):
        train(tmp_path, spoil=SPOILS[seen])
    assert [path.name[:14] for path in tmp_path.glob("*.pt")] == ["step-000000002"]


@pytest.mark.parametrize("seen", SPOILS)
def test_a_step_that_the_script_or_a_scaler_skips_is_no_fault(seen, tmp_path):
    train(tmp_path / "a", spoil=SPOILS[seen], skips=True)
    train(tmp_path / "b", spoil=SPOILS[seen], scaler=torch.amp.GradScaler("cpu"))
    assert [path.name[:14] for path in tmp_path.glob("*/*.pt")] == ["step-000000005"] * 2


def test_an_update_that_overflows_in_the_last_step_fails_the_job_too():
    with pytest.raises(reknit.ReknitError, match=r"after step 8, model\.2\.bias is not finite.*the update"):
        in_reknit(small_model, lambda parts, number: number == 8 and parts["model"][2].bias.data.fill_(math.inf))


def test_a_weight_that_is_infinite_from_the_start_or_merely_large_is_meant(tmp_path):
    def build():
        parts = small_model()
        parts["model"].mask = torch.nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
        parts["model"].large = torch.nn.Parameter(torch.ones(9, dtype=torch.half), requires_grad=False)
        return parts

    in_reknit(build, lambda parts, number: parts["model"].large.fill_(60_000), folder=tmp_path)
    assert reknit.load_checkpoint(tmp_path)["model"]["mask"][1] == -math.inf


@pytest.mark.parametrize("spoiled", ["model.0.running_mean", "the state of optimizer for model.1.bias"])
def test_other_state_that_is_spoiled_gets_a_warning_and_the_checkpoint_before_it_stays(spoiled, tmp_path, capsys):
    job = reknit.init(checkpoint_dir=tmp_path, checkpoint_every=1, keep_checkpoints=1)
    model = with_sgd(torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)))["model"]
    job.track(model=model, optimizer=(optimizer := torch.optim.Adam(model.parameters())))
    for step in job.steps(DATA, global_batch_size=8, micro_batch_size=8, max_steps=6):
        for x in step:
            step.backward(model(x * (math.nan if step.number == 3 and "running" in spoiled else 1)).mean())
        if math.isfinite(step.loss):
            optimizer.step()
        if step.number == 3 and "optimizer" in spoiled:
            optimizer.state[model[1].bias]["exp_avg_sq"].fill_(math.inf)
    (warning,) = warnings_in(capsys)
    assert spoiled in warning
    assert sorted(path.name[:14] for path in tmp_path.glob("*.pt")) == ["step-000000002", "step-000000006"]


def test_steps_that_end_a_job_unverified_are_named(capsys):
    job = reknit.init(exact=True, verify_every=10)
    for step in job.steps(DATA, global_batch_size=8, micro_batch_size=4):
        list(step)
        if step.number == 3:
            break
    assert warnings_in(capsys) == ["reknit: warning: the job ends with steps 1 to 3 not verified by verify_every"]


def test_a_folder_that_cannot_take_a_checkpoint_is_refused_at_the_start(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(reknit.UsageError, match=r"cannot write checkpoints to the folder .*quota"):
        reknit.init(checkpoint_dir=tmp_path)
    assert not list(tmp_path.glob(".trial*"))


def test_two_writers_in_one_folder_leave_each_others_files_alone(tmp_path, monkeypatch):
    def write_another(*_):
        monkeypatch.setattr(failpoints, "handlers", [])
        file_format.write(CheckpointFolder(tmp_path), CheckpointId(2, 1), {}, keep=3)

    monkeypatch.setattr(failpoints, "handlers", [write_another])
    file_format.write(CheckpointFolder(tmp_path), CheckpointId(1, 1), {}, keep=3)
    assert len(list(tmp_path.iterdir())) == 2


def test_verify_every_needs_exact_mode_and_a_dataset_with_indices():
    with pytest.raises(reknit.UsageError, match="needs exact=True"):
        reknit.init(verify_every=10)
    with pytest.raises(reknit.UsageError, match="cannot go with a stream"):
        reknit.init(exact=True, verify_every=1).steps(
            reknit.Shards([1], range), global_batch_size=1, micro_batch_size=1
        )
