from contextlib import closing

import pytest
from supervisor.launching import Launcher


@pytest.fixture
def launch(tmp_path):
    with closing(Launcher(tmp_path)) as launcher:
        yield launcher
