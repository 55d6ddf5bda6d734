import gc
import os
from unittest import mock

import pytest
import torch

from reknit.frameworks import connection


@pytest.fixture(autouse=True)
def _a_fresh_process(monkeypatch, tmp_path):
    monkeypatch.setattr(connection, "_shared", [])
    monkeypatch.setattr(connection, "_latest", [])
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    gc.freeze()  # As the fork server does. Each job would search the frameworks' imports for untracked modules.
    with mock.patch.dict(os.environ):  # transformers 4 passes settings to Accelerate in variables, and leaves them set.
        yield
