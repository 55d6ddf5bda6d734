from contextlib import closing

import pytest
from support.jobs import Jobs
from support.launching import Launcher


@pytest.fixture
def run_elsewhere(device, tmp_path_factory):
    with closing(Launcher(tmp_path_factory.mktemp("undisturbed"), device)) as launcher:
        yield Jobs(launcher)
