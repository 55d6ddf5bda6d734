import gc
from contextlib import closing

import pytest
import torch
from support.jobs import Jobs
from support.launching import Launcher


@pytest.fixture
def run(launch):
    return Jobs(launch)


@pytest.fixture(scope="session")
def undisturbed_runs():
    return {}


@pytest.fixture
def undisturbed_run(device, undisturbed_runs, tmp_path_factory):
    """Runs a script under plain Python on the test's device, once for all tests."""

    def find(script, **options):
        if (key := (script, device.name, repr(options))) not in undisturbed_runs:
            with closing(Launcher(tmp_path_factory.mktemp("undisturbed"), device)) as launcher:
                undisturbed_runs[key] = Jobs(launcher).alone(script, **options).succeed()
        return undisturbed_runs[key]

    return find


@pytest.fixture
def undisturbed(undisturbed_run):
    return undisturbed_run("trainee")


@pytest.fixture(scope="session", autouse=True)
def _hide_imports_from_the_garbage_collector():
    """As a worker does. Each job in this process would search them for untracked modules, several times."""
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports as much again as torch itself.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)
