"""The driver's copy of the checkpoints and the script's files, against machines whose folders differ."""

import asyncio
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from reknit.ray.copies import CheckpointCopy, Files, OutputCopy, replaces


class Machine:
    """Answers as an actor would, with `own` in place of the driver's folder."""

    def __init__(self, shared, own, *names):
        self._shared, self.folder = shared, own
        own.mkdir()
        for name in names:
            (own / name).write_text(name)

    def __getattr__(self, method):
        async def call(path, *arguments):
            return getattr(Files(), method)(self.folder / path.relative_to(self._shared), *arguments)

        return SimpleNamespace(remote=call)


def names(folder):
    return sorted(file.name for file in Path(folder).iterdir())


def test_a_machine_that_lags_or_lacks_the_best_model_deletes_no_copy(tmp_path):
    here, best = tmp_path / "checkpoints", "best-model-1-0-of-step-10.tar"
    lead = Machine(here, tmp_path / "lead", best, "step-000000020-v1.pt", ".lock", "step-000000030-v1.pt.1.partial")
    lagging, empty = Machine(here, tmp_path / "lagging", "step-000000010-v1.pt"), Machine(here, tmp_path / "empty")
    ahead = Machine(here, tmp_path / "ahead", "step-000000020-v1.pt", "step-000000030-v1.pt")

    async def fetch_from_each():
        copy = CheckpointCopy(tmp_path, None)
        for machine in (lead, lagging, empty):
            await copy.fetch(machine)
        assert names(here) == [best, "step-000000010-v1.pt", "step-000000020-v1.pt"]
        await copy.fetch(ahead)

    asyncio.run(fetch_from_each())
    assert names(here) == [best, "step-000000020-v1.pt", "step-000000030-v1.pt"]
    assert (here / best).read_text() == best


def test_a_machine_with_old_checkpoints_gets_the_new_ones_and_the_rollback(tmp_path):
    here = tmp_path / "checkpoints"
    Machine(here, here, "step-000000020-v1.pt", "step-000000030-v1.pt", "step-000000040-v1.pt.rolled-back")
    old = ["step-000000010-v1.pt", "step-000000030-v1.pt.unverified", "step-000000040-v1.pt"]
    machine = Machine(here, tmp_path / "machine", *old)
    asyncio.run(CheckpointCopy(tmp_path, None).give(machine))
    assert names(machine.folder) == [old[0], "step-000000020-v1.pt", old[1], "step-000000040-v1.pt.rolled-back"]


def write(folder, *files):
    """Returns a time that lies after these files were written, and before any further one is."""
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(folder.name)
        os.utime(folder / file, (0, 0))
    time.sleep(0.02)
    between = time.time()
    time.sleep(0.02)
    return between


def copied_from(tmp_path, since, machines, final=None):
    async def fetch_from_each():
        copy = OutputCopy(tmp_path / "run")
        for machine in machines:
            await copy.fetch(machine, tmp_path, since, is_final=machine is final)

    asyncio.run(fetch_from_each())
    files = tmp_path / "run/files"
    return {str(file.relative_to(files)): file.read_text() for file in files.rglob("*") if file.is_file()}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("has_finished", [False, True])
def test_of_two_files_with_one_name_the_final_leads_is_kept_or_else_the_newer(tmp_path, order, has_finished):
    lead, other = (Machine(tmp_path, tmp_path / name) for name in ("lead", "other"))
    write(lead.folder, "out/model.bin")
    write(other.folder, "out/model.bin", "out/log")
    copied = copied_from(tmp_path, 0, (lead, other)[::order], lead if has_finished else None)
    assert copied == {"out/model.bin": "lead" if has_finished else "other", "out/log": "other"}


def test_a_file_that_cannot_be_copied_does_not_cost_the_others(tmp_path):
    lead = Machine(tmp_path, tmp_path / "lead")
    for name in ("model.bin", "log", "config.json"):
        write(lead.folder, name)
    (tmp_path / "run/files/log").mkdir(parents=True)
    with pytest.raises(IsADirectoryError):
        copied_from(tmp_path, 0, [lead])
    assert names(tmp_path / "run/files") == ["config.json", "log", "model.bin"]


def test_only_what_the_script_has_written_counts_as_output(tmp_path):
    since = write(tmp_path, "train.py")
    output = ["out/model.bin", "out/checkpoints/last.ckpt", "run/model.bin"]
    write(tmp_path, *output, ".cache/base.bin", "__pycache__/train.pyc")
    write(tmp_path, "run/checkpoints/step-000000010-v1.pt", "run/events.a.jsonl", "run/.lock", "run/files/old.bin")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "broken").symlink_to("nowhere")
    assert sorted(map(str, Files().written_since(tmp_path, since, tmp_path / "run"))) == sorted(output)


@pytest.mark.parametrize(
    ("new", "old", "expected"),
    [
        ("step-000000020-v1.pt", "step-000000010-v2.pt", True),
        ("best.step-000000010-v3.pt", "best.step-000000020-v2.pt", True),
        ("best-model-1-0-of-step-100.tar", "best-model-1-0-of-step-90.tar", True),
        ("loop2-step-000000020-v5.pt", "step-000000010-v1.pt", False),
        ("step-000000020-v1.pt", "best.step-000000010-v1.pt", False),
        ("step-000000020-v1.pt", "frozen-5c1d09e27b3f4a86.part", False),
    ],
)
def test_only_a_newer_file_of_the_same_family_replaces_one(new, old, expected):
    assert replaces(new, old) == expected and not replaces(old, new)
