"""Checkpoints with a name, and those of several loops."""

import resource

import pytest
from support.small_job import Script

import reknit
from reknit.training.checkpoints import backlog, file_format
from reknit.training.checkpoints.folder import CheckpointFolder, CheckpointId, require_name


def files_in(folder):
    return sorted(path.name for path in folder.glob("*.pt*"))


def train(folder, steps, requests, after_step=lambda number: None, **init):
    script = Script(folder, **init)

    def ask(number):
        after_step(number)
        for name in requests.get(number, ()):
            script.job.checkpoint(name)

    return script.train(steps, ask)


def step_of(folder, name=None):
    return len(reknit.load_checkpoint(folder, name)["state"]["seen"]) // 6


def test_a_named_checkpoint_replaces_only_its_namesake_and_a_resume_ignores_it(tmp_path):
    train(tmp_path, 5, {1: ["first", "best"], 2: [None], 4: ["best"]}, keep_checkpoints=1)
    assert files_in(tmp_path) == ["best.step-000000004-v0.pt", "first.step-000000001-v0.pt", "step-000000005-v1.pt"]
    assert (step_of(tmp_path), step_of(tmp_path, "best")) == (5, 4)
    with pytest.raises(reknit.CheckpointError, match=r"no checkpoint named 'bets'.*: best, first"):
        reknit.load_checkpoint(tmp_path, "bets")

    (tmp_path / "step-000000005-v1.pt").unlink()
    assert train(tmp_path, 3, {2: ["best"]}).trained == [1, 2, 3]
    assert step_of(tmp_path, "best") == 2
    assert [name for name in files_in(tmp_path) if name.endswith(".other-run")] == [
        "best.step-000000004-v0.pt.other-run",
        "first.step-000000001-v0.pt.other-run",
    ], "a fresh start deletes nothing"


def test_an_evicted_lead_cannot_replace_a_newer_namesake(tmp_path):
    for step, version in [(10, 4), (12, 3)]:
        file_format.write(CheckpointFolder(tmp_path), CheckpointId(step, version, name="best"), {"state": step}, keep=1)
    assert files_in(tmp_path) == ["best.step-000000010-v4.pt"]


@pytest.mark.parametrize("name", ["", "a/b", "a.b", "..", "two words", "best\n", 3])
def test_a_name_is_a_plain_word(name):
    with pytest.raises(reknit.UsageError, match="one word"):
        require_name(name)


def test_a_named_checkpoint_that_fails_is_written_later_with_the_state_of_its_step(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(backlog, "_FINAL_PAUSES_S", (0.0,))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(number):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, before[1]) if number in (3, 4) else before)

    try:
        train(tmp_path, 5, {1: ["best"], 3: ["best"]}, fill_the_disk)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "asked for in step 3 is not saved yet" in capsys.readouterr().err
    assert Script(None).train(3).state == reknit.load_checkpoint(tmp_path, "best")["state"]


def test_each_loop_has_its_own_files_and_keeps_its_last(tmp_path):
    script = Script(tmp_path, keep_checkpoints=1, checkpoint_every=1).train(2).train(3)
    assert [name.partition("-v")[0] for name in files_in(tmp_path)] == ["loop2-step-000000003", "step-000000002"]
    again = Script(tmp_path).train(2).train(3)
    assert again.trained == [] and again.equals(script)


def test_a_final_checkpoint_is_copied_whole_or_not_at_all(tmp_path):
    Script(tmp_path / "a").train(2)
    source, target = CheckpointFolder(tmp_path / "a"), CheckpointFolder(tmp_path / "b")
    (name,) = (file.file_name for file in source.published())
    with pytest.raises(ZeroDivisionError), target.write_file(name) as writer:
        writer.write(bytes(1 // 0))
    assert files_in(tmp_path / "b") == []
    with source.read_file(name) as reader, target.write_file(name) as writer:
        writer.write(reader.read())
    assert (files_in(tmp_path / "b"), step_of(tmp_path / "b")) == ([name], 2)
