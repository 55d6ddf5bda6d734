"""A folder that refuses what a mounted bucket refuses."""

import errno
import fcntl
import os
from pathlib import Path

import pytest
from support.small_job import Script

import reknit
from reknit.training import failpoints
from reknit.training.checkpoints import directory, file_format, lease, metered_file
from reknit.training.checkpoints.folder import ROLLED_BACK, CheckpointFolder, CheckpointId


def refuse(*_):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


class WrittenOnce(metered_file.MeteredFile):
    def __init__(self, path, mode, *arguments, **options):
        if mode != "r" and (mode != "w" or path.exists()):
            refuse()
        super().__init__(path, mode, *arguments, **options)

    def seek(self, *arguments):
        return refuse() if self.writable() else super().seek(*arguments)

    def sync(self):
        self.write = refuse


@pytest.fixture
def mount(tmp_path, monkeypatch):
    open_path = Path.open
    monkeypatch.setattr(
        Path, "open", lambda path, mode="r", *a, **k: refuse() if "a" in mode else open_path(path, mode, *a, **k)
    )
    for owner, name in [(os, "rename"), (os, "replace"), (fcntl, "flock")]:
        monkeypatch.setattr(owner, name, refuse)
    monkeypatch.setattr(directory, "MeteredFile", WrittenOnce)
    monkeypatch.setattr(metered_file, "_SYNC_BYTES", 100)
    return tmp_path


def test_a_job_saves_resumes_and_is_rolled_back(mount):
    script = Script(mount, checkpoint_every=2, keep_checkpoints=2)
    script.train(6, lambda number: script.job._loop._parts.writer.wait())
    assert [file.id.step for file in CheckpointFolder(mount).published()] == [6, 4]
    CheckpointFolder(mount).set_aside(1, 5, ROLLED_BACK)
    resumed = Script(mount).train(9)
    assert resumed.trained[0] == 5
    assert resumed.equals(Script(None).train(9))


def test_a_file_that_was_cut_short_never_counts_and_never_replaces_a_whole_one(mount, monkeypatch):
    folder = CheckpointFolder(mount)
    file_format.write(folder, CheckpointId(1, 1), {"state": "whole"}, keep=1)
    monkeypatch.setattr(failpoints, "handlers", [refuse])
    with pytest.raises(reknit.CheckpointError):
        file_format.write(folder, CheckpointId(1, 1), {"state": "cut short"}, keep=1)
    assert len(list(mount.glob("*.pt"))) == 2
    assert [file.id for file in folder.published()] == [CheckpointId(1, 1)]
    assert reknit.load_checkpoint(mount) == "whole"
    monkeypatch.setattr(failpoints, "handlers", [])
    file_format.write(folder, CheckpointId(2, 1), {"state": "next"}, keep=1)
    assert [path.name for path in mount.iterdir()] == ["step-000000002-v1.pt"]


def test_a_second_job_is_kept_out_without_locks(mount, monkeypatch):
    monkeypatch.setattr(lease, "_BEAT_S", 0.02)
    monkeypatch.setattr(lease, "_EXPIRY_BEATS", 3000)
    holder = CheckpointFolder(mount)
    holder.claim("first")
    with pytest.raises(reknit.UsageError, match="in use by job first"):
        reknit.init(checkpoint_dir=mount)
    holder.release()
    assert Script(mount).train(1).trained == [1]


@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_other_urls(tmp_path, scheme):
    Script(url := f"{scheme}://{tmp_path}").train(2)
    resumed = Script(url).train(3)
    assert (resumed.trained, reknit.load_checkpoint(url)["state"]) == ([3], resumed.state)
    assert len(list(tmp_path.glob("*.pt"))) == (2 if scheme == "file" else 0)
