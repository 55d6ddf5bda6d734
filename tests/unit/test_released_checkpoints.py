"""Checkpoints that a release wrote, with state that no `state_dict` has, resume as if nothing had happened."""

import json
import pickle
import shutil
import sys
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from support.released.common import SAVED_STEP

SUPPORT = Path(__file__).parents[1] / "support"


def assert_same(actual, expected, path):
    """The types must be the same, and the numbers close: another processor may have computed the fixture."""
    assert type(actual) is type(expected), path
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list | deque):
        assert len(actual) == len(expected), path
        assert getattr(actual, "maxlen", None) == getattr(expected, "maxlen", None), path
        for index in range(len(expected)):
            assert_same(actual[index], expected[index], f"{path}[{index}]")
    elif isinstance(expected, torch.Tensor | np.ndarray | np.floating | float):
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, msg=lambda message: f"{path}: {message}")
    else:
        assert actual == expected, path


@pytest.mark.parametrize(
    ("script", "fixture"),
    [("own_loop.py", "attributes"), ("with_trainer.py", "trainer"), ("with_lightning.py", "lightning")],
)
def test_a_released_checkpoint_resumes_to_the_state_of_an_undisturbed_run(launch, tmp_path, script, fixture):
    folders = [tmp_path / "resumed", tmp_path / "undisturbed"]
    for folder in folders:
        folder.mkdir()
    shutil.copytree(SUPPORT / "formats/checkpoint/2" / fixture, tmp_path / "resumed/checkpoints")

    job = launch.start(sys.executable, SUPPORT / "released" / script, *folders).succeed()

    resumed, undisturbed = (pickle.loads((folder / "result.pkl").read_bytes()) for folder in folders)
    assert "reknit: warning" not in job.stderr
    assert undisturbed["trained"] == list(range(1, 13))
    assert resumed["trained"] == undisturbed["trained"][SAVED_STEP:]
    assert_same(resumed["state"], undisturbed["state"], "state")


def test_a_job_that_a_release_began_keeps_its_order(launch, tmp_path):
    """`undisturbed.json` is what that release gave without a crash."""
    names = ["trainer-stream", "lightning-stream", "lightning-shuffled"]
    for name in names:
        shutil.copytree(SUPPORT / "formats/checkpoint/2" / name, tmp_path / name / "checkpoints")

    job = launch.start(sys.executable, SUPPORT / "released/with_accumulation.py", *names).succeed()

    assert "reknit: warning" not in job.stderr
    for name in names:
        resumed = pickle.loads((tmp_path / name / "result.pkl").read_bytes())["state"]
        expected = json.loads((tmp_path / name / "checkpoints/undisturbed.json").read_text())
        assert_same(resumed, expected | {"rows": expected["rows"][4 * SAVED_STEP :]}, name)
