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


@pytest.mark.parametrize("order", [1, -1])
def test_the_scripts_files_are_copied_and_the_latest_lead_wins(tmp_path, order):
    old_lead, lead = (Machine(tmp_path, tmp_path / name) for name in ("old lead", "lead"))
    since = write(lead.folder, "train.py")
    write(old_lead.folder, "out/model.bin", "out/early.log")
    write(lead.folder, "out/model.bin", ".cache/base.bin", "__pycache__/train.pyc", "saves/step-000000010-v1.pt")
    os.mkfifo(lead.folder / "pipe")
    (lead.folder / "broken").symlink_to("nowhere")

    async def fetch_from_each():
        copy = OutputCopy(tmp_path / "run")
        for machine in (old_lead, lead)[::order]:
            await copy.fetch(machine, tmp_path, since, machine.folder / "saves")

    asyncio.run(fetch_from_each())
    files = tmp_path / "run/files"
    copied = {str(file.relative_to(files)): file.read_text() for file in files.rglob("*") if file.is_file()}
    assert copied == {"out/model.bin": "lead", "out/early.log": "old lead"}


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
