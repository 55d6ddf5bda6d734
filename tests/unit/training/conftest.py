import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _hide_imports_from_the_garbage_collector():
    """As the fork server does. Each of hundreds of jobs would search them for untracked modules."""
    gc.freeze()
