from contextlib import closing

import pytest
from support.jobs import Jobs
from support.launching import Launcher


def jobs_in(launcher):
    jobs = Jobs(launcher)
    jobs.environment = {"HF_HUB_OFFLINE": "1"}
    return jobs


@pytest.fixture
def run(launch):
    return jobs_in(launch)


@pytest.fixture
def run_elsewhere(device, tmp_path_factory):
    with closing(Launcher(tmp_path_factory.mktemp("undisturbed"), device)) as launcher:
        yield jobs_in(launcher)
