import os
import re
import resource
import shutil
import signal
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from support.small_job import Script, steps_in

import reknit
from reknit.training.checkpoints import file_format
from reknit.training.checkpoints.folder import CheckpointFolder, CheckpointId
from reknit.training.process import client
from reknit.training.state.compatibility import first_difference, from_format_1

FORMATS = Path(__file__).parents[2] / "support/formats/checkpoint"


def newest(folder):
    return max(folder.glob("*.pt"))


def test_checkpoints_are_written_on_schedule_and_at_the_end_and_pruned(tmp_path):
    Script(tmp_path, checkpoint_every=4).train(14)
    assert steps_in(tmp_path) == [8, 12, 14]


def test_a_schedule_in_time(tmp_path):
    Script(tmp_path / "often", checkpoint_every=timedelta(microseconds=1), keep_checkpoints=9).train(3)
    Script(tmp_path / "seldom", checkpoint_every=timedelta(days=1)).train(3)
    assert (steps_in(tmp_path / "often"), steps_in(tmp_path / "seldom")) == ([1, 2, 3], [3])


def test_training_goes_on_during_a_write_and_does_not_change_what_is_written(tmp_path, monkeypatch):
    write, may_write = file_format.write, threading.Event()
    monkeypatch.setattr(file_format, "write", lambda *arguments: may_write.wait(60) and write(*arguments))
    Script(tmp_path, checkpoint_every=3).train(5, lambda number: number == 5 and may_write.set())
    saved, expected = reknit.load_checkpoint(min(tmp_path.glob("*.pt"))), Script(None).train(3)
    torch.testing.assert_close(saved["model"], expected.model.state_dict(), rtol=0, atol=0)
    assert saved["state"] == expected.state


def test_a_resume_says_so_and_a_finished_job_trains_no_step(tmp_path, capsys):
    Script(tmp_path).train(5)
    assert Script(tmp_path).train(12).trained == list(range(6, 13))
    assert "resuming from the checkpoint of step 5" in capsys.readouterr().err
    files = sorted(tmp_path.iterdir())
    again = Script(tmp_path).train(12)
    assert again.trained == []
    assert again.equals(Script(None).train(12))
    assert sorted(tmp_path.iterdir()) == files


def passed_through(steps):
    try:
        for step in steps:  # noqa: UP028 (as tqdm does it)
            yield step
    finally:
        pass


@pytest.mark.parametrize("wrap", [iter, passed_through, lambda steps: (step for _, step in enumerate(steps))])
def test_a_break_completes_the_job(tmp_path, wrap):
    Script(tmp_path).train(12, lambda number: number == 4 and "break", wrap)
    assert steps_in(tmp_path) == [4]
    assert Script(tmp_path).train(12).trained == []
    assert Script(tmp_path).train(6).trained == [5, 6], "with other limits it is another plan"


@pytest.mark.parametrize("wrap", [iter, passed_through])
def test_an_exception_does_not_complete_the_job(tmp_path, wrap):
    with pytest.raises(ZeroDivisionError):
        Script(tmp_path, checkpoint_every=2).train(12, lambda number: 1 / (number - 5), wrap)
    assert steps_in(tmp_path) == [2, 4]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_finishes_the_step_saves_and_raises_stopped(tmp_path, number):
    before = signal.getsignal(number)
    with pytest.raises(reknit.Stopped) as stopped:
        Script(tmp_path).train(12, lambda step: step == 4 and os.kill(os.getpid(), number))
    assert stopped.value.code == 128 + number
    assert signal.getsignal(number) is before
    assert steps_in(tmp_path) == [5]
    assert Script(tmp_path).train(12).equals(Script(None).train(12))


def flip_a_bit(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [lambda path: os.truncate(path, 900), lambda path: os.truncate(path, 0), lambda path: flip_a_bit(path, 3000)],
)
def test_a_damaged_checkpoint_falls_back_with_a_warning(tmp_path, capsys, damage):
    Script(tmp_path, checkpoint_every=4).train(8)
    damage(damaged := newest(tmp_path))
    with pytest.warns(UserWarning, match="Falling back to step 4"):
        assert len(reknit.load_checkpoint(tmp_path)["state"]["seen"]) == 4 * 6
    with pytest.raises(reknit.CheckpointError, match=damaged.name):
        reknit.load_checkpoint(damaged)
    resumed = Script(tmp_path).train(9)
    assert resumed.trained[0] == 5
    assert f"skipping the checkpoint {damaged}" in capsys.readouterr().err
    assert resumed.equals(Script(None).train(9))


def test_a_flipped_bit_shows_wherever_it_is(tmp_path):
    Script(tmp_path).train(1)
    path = newest(tmp_path)
    size = path.stat().st_size
    for at in [*range(0, size, 97), *range(size - 110, size)]:
        flip_a_bit(path, at)
        with pytest.raises(reknit.CheckpointError):
            reknit.load_checkpoint(path)
        flip_a_bit(path, at)


def test_with_no_readable_checkpoint_the_job_refuses_to_start(tmp_path):
    Script(tmp_path).train(2)
    flip_a_bit(newest(tmp_path), 500)
    script = Script(tmp_path)
    with pytest.raises(reknit.CheckpointError, match="no checkpoint is readable"):
        script.train(4)
    assert script.trained == []
    assert steps_in(tmp_path) == [2]


@pytest.fixture
def limit_file_size():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size or before[0], before[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_write_that_fails_keeps_the_last_good_one_and_is_tried_again(tmp_path, capsys, limit_file_size):
    script, seen = Script(tmp_path, checkpoint_every=2), []

    def after_step(number):
        script.job._loop._parts.writer.wait()
        seen.append(steps_in(tmp_path))
        limit_file_size(2000 if number == 4 else None)

    script.train(7, after_step)
    assert seen == [[], [], [2], [2], [2], [2], [2, 6]]
    assert f"{tmp_path}/step-000000004-v0.pt: File too large" in capsys.readouterr().err


def test_a_final_checkpoint_that_cannot_be_written_fails_the_job(tmp_path, capsys, limit_file_size):
    with pytest.raises(reknit.CheckpointError, match="File too large"):
        Script(tmp_path).train(2, lambda number: limit_file_size(2000))
    limit_file_size(None)
    assert steps_in(tmp_path) == []


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "the seed is 1 here, and 0 in"),
        ({"length": 51}, "the dataset's length is 51 here, and 50 in"),
        ({"split": True}, "the number of parameter groups of optimizer is 2 here, and 1 in"),
    ],
)
def test_a_resume_with_other_settings_is_refused(tmp_path, change, named):
    Script(tmp_path).train(2)
    with pytest.raises(reknit.UsageError, match=named):
        Script(tmp_path, **change).train(4)


def test_a_checkpoint_opens_with_torch_alone_and_has_plain_keys_when_compiled(tmp_path):
    Script(tmp_path, compiled=True).train(2)
    content = torch.load(newest(tmp_path), weights_only=True)
    assert content["format"] == 3
    assert list(content["state"]["model"]) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert Script(tmp_path).train(3).equals(Script(None).train(3))
    assert Script(tmp_path, compiled=True).train(4).equals(Script(None).train(4))


def test_the_keys_that_a_resume_compares_stay_as_they_are_stored(tmp_path):
    Script(tmp_path, stream=True).train(1)
    stored = torch.load(newest(tmp_path), weights_only=True)["fixed"]
    assert {key: value for key, value in stored.items() if not re.search(r"/model\.(2|0\.bias)", key)} == {
        "seed": "0",
        "shard_count": "2",
        "lane_count": "3",
        "data_order": "shuffled",
        "tracked": "model, optimizer, state",
        "shape/model.0.weight": "(4, 1)",
        "dtype/model.0.weight": "torch.float32",
        "param_groups/optimizer": "1",
        "param_group/0/optimizer": "model.0.weight, model.0.bias, model.2.weight, model.2.bias",
    }


def test_the_settings_that_no_fixture_of_format_1_has_are_migrated_too():
    old = {
        "the data order": "given by order=",
        "the checksum of the shards' names, in their order,": "7",
        "the shape of a/b of c.weight": "() of torch.bfloat16",
    }
    new = {"data_order": "custom", "shard_names": "7", "shape/a/b of c.weight": "()"}
    assert from_format_1(old) == new | {"dtype/a/b of c.weight": "torch.bfloat16"}
    message = first_difference(new, new | {"shape/a/b of c.weight": "(1,)"}, "there")
    assert message == "the shape of a/b of c.weight is () here, and (1,) there"


def test_a_checkpoint_of_format_1_still_refuses_other_settings(tmp_path):
    shutil.copytree(FORMATS / "1" / "indexed", tmp_path, dirs_exist_ok=True)
    with pytest.raises(reknit.UsageError, match="the seed is 1 here, and 0 in"):
        Script(tmp_path, seed=1).train(9)


def test_marking_a_rollback_lists_the_folder_once(tmp_path, monkeypatch):
    folder, listings = CheckpointFolder(tmp_path), []
    monkeypatch.setattr(folder.storage, "sizes", lambda *_: listings.append(1) or {})
    folder.mark_rolled_back(CheckpointId(step, 1).file_name for step in range(50))
    assert (len(listings), len(list(tmp_path.glob("*.rolled-back")))) == (1, 50)


def test_a_newer_format_is_refused(tmp_path):
    file_format.write(CheckpointFolder(tmp_path), CheckpointId(1, 1), {"format": file_format.FORMAT + 1}, keep=1)
    with pytest.raises(reknit.CheckpointError, match="upgrade reknit"):
        reknit.load_checkpoint(tmp_path)


def test_an_evicted_lead_cannot_replace_or_delete_a_newer_checkpoint(tmp_path):
    for stamp in (CheckpointId(10, 4), CheckpointId(20, 4)):
        file_format.write(CheckpointFolder(tmp_path), stamp, {"state": "new"}, keep=2)
    file_format.write(CheckpointFolder(tmp_path), CheckpointId(10, 3), {"state": "old"}, keep=1)
    assert [reknit.load_checkpoint(path) for path in sorted(tmp_path.glob("*.pt"))] == ["old", "new", "new"]


@pytest.mark.parametrize("version", range(1, file_format.FORMAT + 1))
@pytest.mark.parametrize(
    ("kind", "next_samples"),
    [
        ("indexed", [0, 37, 32, 15, 44, 45, 12, 24, 19, 18, 15, 49]),
        ("stream", [48, 20, 14, 15, 49, 21, 22, 24, 16, 17, 23, 25]),
    ],
)
def test_every_format_still_resumes_in_its_own_data_order(tmp_path, monkeypatch, version, kind, next_samples):
    shutil.copytree(FORMATS / str(version) / kind, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(client, "own_command", lambda: ["train.py"])
    saved = reknit.load_checkpoint(tmp_path)
    resumed = Script(tmp_path, stream=kind == "stream").train(9)
    assert resumed.trained == [8, 9]
    assert resumed.state["seen"] == saved["state"]["seen"] + next_samples
    torch.testing.assert_close(
        resumed.model.state_dict(), Script(None, stream=kind == "stream").train(9).model.state_dict()
    )


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_url_that_went_through_pathlib_is_refused(tmp_path, monkeypatch, is_absolute):
    monkeypatch.chdir(tmp_path)
    location = Path("s3://bucket/run")
    with pytest.raises(reknit.UsageError, match="as a string that begins with s3://"):
        reknit.init(checkpoint_dir=location.absolute() if is_absolute else location)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("version", ["2", "3"])
@pytest.mark.parametrize("level", [None, "optimizer", "model"])
def test_a_stored_checkpoint_in_three_parts_resumes(tmp_path, monkeypatch, level, version):
    shutil.copytree(FORMATS / version / "sharded", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(client, "own_command", lambda: ["train.py"])
    resumed = Script(tmp_path)
    if level:
        resumed.job.shard(getattr(resumed, level))
    assert resumed.train(9).trained == [8, 9]
    torch.testing.assert_close(resumed.model.state_dict(), Script(None).train(9).model.state_dict())


def test_a_part_is_not_taken_for_a_checkpoint_or_for_another_part(tmp_path):
    shutil.copytree(FORMATS / "2" / "sharded", tmp_path, dirs_exist_ok=True)
    first, second, _ = tmp_path.glob("*.part")
    with pytest.raises(reknit.CheckpointError, match="only a part of a sharded checkpoint"):
        reknit.load_checkpoint(first)
    shutil.copy(first, second)
    with pytest.raises(reknit.CheckpointError, match=f"{second.name}: it belongs to another checkpoint"):
        reknit.load_checkpoint(tmp_path)
    second.unlink()
    with pytest.raises(reknit.CheckpointError, match=f"{second.name}: No such file"):
        reknit.load_checkpoint(tmp_path)
