import pytest
from rendezvous.servers import Etcd, Rendezvous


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
