from contextlib import closing

import pytest
from hypothesis import settings
from supervisor.launching import Launcher

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture
def launch(tmp_path):
    with closing(Launcher(tmp_path)) as launcher:
        yield launcher
