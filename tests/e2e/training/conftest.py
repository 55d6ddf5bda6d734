import gc

import pytest
import torch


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
