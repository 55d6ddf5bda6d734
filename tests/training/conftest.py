from contextlib import closing

import pytest
import torch
from supervisor.launching import Launcher
from training.jobs import Jobs


@pytest.fixture
def run(launch):
    return Jobs(launch)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """`trainee.py` under plain Python."""
    with closing(Launcher(tmp_path_factory.mktemp("undisturbed"))) as launcher:
        return Jobs(launcher).alone("trainee").succeed()


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)
