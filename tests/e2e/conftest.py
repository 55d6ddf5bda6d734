from contextlib import closing

import pytest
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
