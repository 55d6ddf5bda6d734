import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support.resuming import DATA, small_model
from support.small_job import Script

import reknit
from reknit.cli import main
from reknit.system.locks import lock_folder
from reknit.training.checkpoints import file_format
from reknit.training.checkpoints.folder import CheckpointFolder, CheckpointId


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(["checkpoint", *map(str, arguments)]) == status
        return "".join(capsys.readouterr())

    return run


def write(folder, *ids, **content):
    for id in ids:
        file_format.write(CheckpointFolder(folder), CheckpointId(*id), {"state": id} | content, keep=9)


def test_a_rollback_sets_aside_later_steps_names_and_loops(tmp_path, command):
    ids = [(10, 1), (20, 1), (30, 1), (12, 1, 1, "early"), (25, 1, 1, "best"), (5, 2, 2), (9, 2, 2)]
    write(tmp_path / "checkpoints", *ids)
    assert "step 5 of loop 2" in command("rollback", tmp_path, 8)
    assert "It has: step 10 of loop 1, " in command("rollback", tmp_path, 4, status=2)
    assert "resume from step 20 of loop 1" in command("rollback", tmp_path, 24, "--loop", 1)
    rows = [line.split(None, 6) for line in command("list", tmp_path).splitlines()[2:]]
    assert [" ".join(row[:3] + row[6:]) for row in rows] == [
        "1 10 -",
        "1 12 early",
        "1 20 - a resume starts here",
        "1 25 best rolled back",
        "1 30 - rolled back",
        "2 5 - rolled back",
        "2 9 - rolled back",
    ]
    assert {reknit.load_checkpoint(path) for path in tmp_path.glob("checkpoints/*.pt*")} == set(ids)


def test_a_rollback_names_a_named_checkpoint_that_stays_ahead_of_the_job(tmp_path, capsys):
    write(tmp_path, (10, 1), (20, 1), (12, 1, 1, "best"), (10, 1, 1, "early"))
    assert main(["checkpoint", "rollback", str(tmp_path), "13"]) == 0
    (warning,) = capsys.readouterr().err.splitlines()
    assert "'best' of step 12 stays" in warning


def test_a_rollback_refuses_a_live_job_and_a_folder_without_checkpoints(tmp_path, command):
    write(tmp_path / "checkpoints", (10, 1), (20, 1))
    for held in (tmp_path, tmp_path / "checkpoints"):
        lock = lock_folder(held, "live")
        assert "in use by job live" in command("rollback", tmp_path / "checkpoints", 10, status=2)
        lock.close()
    assert reknit.load_checkpoint(tmp_path) == (20, 1)
    assert "there is no checkpoint in" in command("rollback", tmp_path / "misspelt", 10, status=2)
    assert not (tmp_path / "misspelt").exists()


def test_rolled_back_again_and_again_a_job_loses_no_file(tmp_path, command):
    for _ in range(3):
        Script(tmp_path, checkpoint_every=2).train(4)
        command("rollback", tmp_path, 2)
    assert len(list(tmp_path.glob("step-000000004-*.rolled-back"))) == 3


def test_after_a_rollback_steps_without_a_backward_skip_the_bad_data(tmp_path, command):
    def train(skipped):
        job = reknit.init(checkpoint_dir=tmp_path, checkpoint_every=2, keep_checkpoints=9)
        job.track(**(parts := small_model()))
        for step in job.steps(DATA, global_batch_size=8, micro_batch_size=4, shuffle=False, max_steps=8):
            for x in step:
                if step.number not in skipped:
                    step.backward(parts["model"](x).square().mean())
            if step.number not in skipped:
                parts["optimizer"].step()
        return parts["model"].state_dict()

    train(skipped=())
    command("rollback", tmp_path, 3)
    torch.manual_seed(0)
    model, optimizer = small_model().values()
    for number in (1, 2, 3, 6, 7, 8):
        model.zero_grad()
        model(DATA.split(8)[(number - 1) % 2]).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(train(skipped=(4, 5)), model.state_dict(), rtol=1e-9, atol=1e-9)


def test_an_export_has_every_key_of_tied_and_strided_weights(tmp_path, command):
    weight = torch.randn(3, 4)
    model = {"embedding": weight, "head": weight, "turned": weight.T, "row": weight[1], "_extra_state": "text"}
    write(tmp_path, (1, 1, 1, "best"), state={"model": model, "counts": {"a": 1}}, left_out={"model": {"base": 7}})
    file = tmp_path / "model.safetensors"
    assert "The named ones are: best" in command("export", tmp_path, file, status=1)
    assert "--object: model, counts" in command("export", tmp_path, file, "--name=best", "--object=ema", status=2)
    assert "not a dict of tensors" in command("export", tmp_path, file, "--name=best", "--object=counts", status=2)
    assert not file.exists()
    output = command("export", tmp_path, file, "--name=best")
    assert "never changed: model.base" in output
    assert "lacks _extra_state" in output
    del model["_extra_state"]
    torch.testing.assert_close(load_file(file), model, rtol=0, atol=0)


def test_save_asks_for_the_run_folder_in_place_of_a_url(command):
    assert "DIR is its run folder" in command("save", "s3://bucket/run", status=2)


def test_an_export_has_the_mode_of_any_new_file(tmp_path, command):
    write(tmp_path, (1, 1), state={"model": {"weight": torch.ones(2)}})
    command("export", tmp_path, file := tmp_path / "model.safetensors")
    (other := tmp_path / "other").touch()
    assert file.stat().st_mode == other.stat().st_mode


def test_only_an_export_imports_torch(tmp_path):
    write(tmp_path, (1, 1))
    code = f"""
import contextlib, sys
from reknit.cli import main
for arguments in (["--help"], ["export", "--help"], ["list", "{tmp_path}"], ["rollback", "{tmp_path}", "1"]):
    with contextlib.suppress(SystemExit):
        assert main(["checkpoint", *arguments]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
