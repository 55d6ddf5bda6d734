from contextlib import closing

import pytest
from support.machines import Job, Reference
from support.servers import Etcd, Rendezvous


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    """Shared, so no test may harm it."""
    with Etcd(tmp_path_factory.mktemp("etcd")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def tcp_server():
    """Shared, so no test may harm it."""
    with Rendezvous() as server:
        yield server


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    with closing(Reference(tmp_path_factory.mktemp("reference"))) as run:
        yield run


@pytest.fixture
def job(tmp_path):
    with closing(Job(tmp_path)) as job:
        yield job
