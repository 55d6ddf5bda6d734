"""One contract for the three stores, and then what each does when its server is in trouble."""

import contextlib
import errno
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support.machines import PLAIN
from support.servers import DEADLINE_S, Etcd, Rendezvous, free_port, make_certificates, wait_until

from reknit.errors import UsageError
from reknit.rendezvous import network
from reknit.rendezvous.config import Endpoint, StoreSpec, parse_endpoint
from reknit.rendezvous.job_store import MAX_STORED_BYTES
from reknit.rendezvous.stores import tcp
from reknit.rendezvous.stores.base import MemoryStore, StoreError
from reknit.rendezvous.stores.etcd import EtcdStore
from reknit.rendezvous.stores.tcp import TcpStore


def etcd_store(endpoint, timeout_s=DEADLINE_S, **conf):
    return EtcdStore(StoreSpec(backend="etcd", endpoint=endpoint, conf=conf), timeout_s)


def eventually(call):
    def attempt():
        with contextlib.suppress(StoreError):
            return [call()]

    return wait_until(attempt, "the store answers")[0]


@pytest.fixture(scope="module", params=["memory", "tcp", "etcd"])
def clients(request):
    """Two clients of one store."""
    if request.param == "memory":
        pair = [MemoryStore()] * 2
    elif request.param == "tcp":
        endpoint = parse_endpoint(request.getfixturevalue("tcp_server").endpoint, 0)
        pair = [TcpStore(endpoint, DEADLINE_S, is_host=False) for _ in range(2)]
    else:
        pair = [etcd_store(endpoint) for endpoint in request.getfixturevalue("etcd").endpoints[:2]]
    yield pair
    for client in pair:
        client.close()


@pytest.fixture
def key():
    return f"/test/{uuid.uuid4()}"


class TestContract:
    def test_a_write_is_seen_by_the_next_read_anywhere(self, clients, key):
        one, other = clients
        assert other.get(key) is None
        for number in range(20):
            one.put(key, b"%d" % number)
            assert other.get(key) == b"%d" % number

    def test_any_bytes_up_to_the_limit_survive(self, clients, key):
        one, other = clients
        value = os.urandom(MAX_STORED_BYTES)
        one.put(f"{key}/é ü", value)
        assert other.get(f"{key}/é ü") == value
        assert other.scan(key) == {f"{key}/é ü": value}

    def test_swap_needs_the_expected_value(self, clients, key):
        one, other = clients
        assert not one.swap(key, b"a", b"b")
        assert one.get(key) is None
        assert one.swap(key, None, b"\xff\0a")
        assert not other.swap(key, None, b"b")
        assert not other.swap(key, b"\xff\0", b"b")
        assert other.swap(key, b"\xff\0a", b"b")
        assert one.get(key) == b"b"

    def test_a_deleted_key_is_absent(self, clients, key):
        one, other = clients
        one.delete(key)
        one.put(key, b"a")
        other.delete(key)
        assert (one.get(key), one.scan(key)) == (None, {})
        assert one.swap(key, None, b"b")

    def test_scan_keeps_to_its_prefix(self, clients, key):
        one, other = clients
        for suffix in ("/a", "/b/c", "0", ".", ""):
            one.put(key + suffix, b"v" + suffix.encode())
        assert other.scan(f"{key}/") == {f"{key}/a": b"v/a", f"{key}/b/c": b"v/b/c"}

    def test_racing_swaps_have_one_winner_each(self, clients, key):
        if isinstance(clients[0], MemoryStore):
            clients = clients[:1]  # It belongs to one thread.
        won = []

        def climb(client, name):
            while (count := int((seen := client.get(key)).split()[0])) < 40:
                if client.swap(key, seen, b"%d %d" % (count + 1, name)):
                    won.append(count + 1)

        clients[0].put(key, b"0")
        threads = [threading.Thread(target=climb, args=(client, name)) for name, client in enumerate(clients)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sorted(won) == list(range(1, 41))


@pytest.mark.parametrize("clients", ["tcp"], indirect=True)
def test_a_scan_survives_deletions_under_it(clients, key):
    one, other = clients
    one.put(f"{key}/kept", b"v")

    with ThreadPoolExecutor() as pool:
        scans = pool.submit(lambda: {one.scan(key)[f"{key}/kept"] for _ in range(200)})
        while not scans.done():
            other.put(f"{key}/passing", b"v")
            other.delete(f"{key}/passing")
    assert scans.result() == {b"v"}


def has_unread_bytes(port):
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return any(row[1].endswith(f":{port:04X}") and int(row[4].partition(":")[2], 16) for row in rows)


def test_a_client_of_a_frozen_server_times_out_and_is_replaced(monkeypatch, key):
    with (
        Rendezvous() as server,
        contextlib.closing(TcpStore(parse_endpoint(server.endpoint, 0), 0.2, is_host=False)) as store,
    ):
        eventually(lambda: store.put(key, b"before"))
        client = psutil.Process(store._child._process.pid)
        server.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(server.process.pid).status() == psutil.STATUS_STOPPED, "it is frozen")
        with pytest.raises(StoreError, match=r"no answer in 0\.2 s"):
            store.swap(key, b"before", b"late")
        wait_until(lambda: has_unread_bytes(parse_endpoint(server.endpoint, 0).port), "the swap is sent")
        with monkeypatch.context() as patch, pytest.raises(StoreError):
            patch.setattr(tcp, "_HANG_TIMEOUT_S", 0)
            store.get(key)
        assert not client.is_running()

        server.process.send_signal(signal.SIGCONT)
        assert eventually(lambda: store.get(key)) == b"late"

        server.process.terminate()
        assert server.process.wait() == 0
        with pytest.raises(StoreError):
            store.get(key)


def test_a_hosted_store_ignores_signals_and_dies_with_its_supervisor():
    script = (
        "import sys; from reknit.rendezvous.stores.tcp import TcpStore, Endpoint\n"
        f"store = TcpStore(Endpoint('127.0.0.1', {free_port()}), {DEADLINE_S}, is_host=None)\n"
        "store.put('k', b'v')\n"
        "for _ in sys.stdin: print(store.hosting, store.get('k'), 'torch' in sys.modules, flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1, text=True, bufsize=1) as supervisor:
        for _ in range(2):
            supervisor.stdin.write("\n")
            assert supervisor.stdout.readline() == "True b'v' False\n"
            (child,) = psutil.Process(supervisor.pid).children()
            child.terminate()
        supervisor.kill()

    def has_ended():
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(has_ended, "the child has exited")


def test_rendezvous_names_a_port_that_is_taken(tcp_server):
    result = subprocess.run([sys.executable, "-m", "reknit", "rendezvous", tcp_server.endpoint], capture_output=True)
    assert result.returncode == 2
    assert result.stderr.decode() == f"reknit: cannot listen at {tcp_server.endpoint}: Address already in use\n"


def test_etcd_moves_on_from_a_member_that_is_down(etcd, key):
    down = Endpoint("127.0.0.1", free_port())
    with contextlib.closing(etcd_store(f"{down},{etcd.endpoint}")) as store:
        with pytest.raises(StoreError, match=f"{down}: .*refused"):
            store.get(key)
        assert store.get(key) is None


def test_etcd_over_tls_admits_only_a_signed_client(tmp_path, key):
    files = make_certificates(tmp_path)
    ca, stranger = str(files / "ca.pem"), str(files / "stranger.pem")
    client = {"ssl_cert": str(files / "client.pem"), "ssl_cert_key": str(files / "client.key")}
    with Etcd(tmp_path, hosts=["127.0.0.1"], certificates=files) as cluster:
        with contextlib.closing(etcd_store(cluster.endpoint, ca_cert=ca, **client)) as store:
            assert store.swap(key, None, b"v")
            assert store.get(key) == b"v"
        with pytest.raises(UsageError, match=r"CERTIFICATE_VERIFY_FAILED.*Give --rdzv-conf ca_cert"):
            etcd_store(cluster.endpoint, ca_cert=stranger, **client).get(key)
        for conf in ({"ca_cert": ca}, {"cacert": ca, "cert": stranger, "key": str(files / "stranger.key")}):
            with pytest.raises(StoreError):
                etcd_store(cluster.endpoint, **conf).get(key)
    with pytest.raises(UsageError, match="ssl_cert and ssl_cert_key"):
        etcd_store(cluster.endpoint, ssl_cert=stranger, ssl_cert_key=client["ssl_cert_key"])
    with pytest.raises(UsageError, match="holds no PEM certificate"):
        etcd_store(cluster.endpoint, ca_cert=client["ssl_cert_key"])


def test_etcd_drops_the_keys_of_a_job_once_no_node_writes(etcd, key):
    gone, staying, reader = (etcd_store(etcd.endpoint, ttl=ttl, etcd_prefix=key) for ttl in ("3", "7200", "3"))
    gone.put(f"{key}/view", b"v")
    assert gone.swap(f"{key}/head", None, b"v")
    began = time.monotonic()
    while time.monotonic() - began < 4:
        staying.put(f"{key}/other", b"v")
        time.sleep(0.05)
    assert len(reader.scan(key)) == 3
    wait_until(lambda: not reader.scan(key), "the keys are gone")
    staying.put(f"{key}/again", b"v")


def test_etcd_takes_a_name_and_a_password_and_a_refusal_ends_the_node(tmp_path, monkeypatch, job):
    with Etcd(tmp_path, hosts=["127.0.0.1"]) as cluster:
        admin, keys = etcd_store(cluster.endpoint), {"key": b"/reknit/", "range_end": b"/reknit0"}
        for name in ("root", "trainer"):
            admin._call("auth/user/add", {"name": name, "password": "open, sesame"})
            admin._call("auth/role/add", {"name": name})
            admin._call("auth/user/grant", {"user": name, "role": name})
        admin._call("auth/role/grant", {"name": "trainer", "perm": {"permType": "READWRITE", **keys}})
        admin._call("auth/enable", {})

        monkeypatch.setenv("REKNIT_ETCD_PASSWORD", "open, sesame")
        store = etcd_store(cluster.endpoint, user="trainer")
        assert store.swap("/reknit/a", None, b"v")
        store._headers["Authorization"] = "expired.1"
        assert store.get("/reknit/a") == b"v"
        with pytest.raises(StoreError, match="permission denied"):  # A job that is under way gets to save.
            store.get("/other")
        with pytest.raises(UsageError, match=r"permission denied.*etcd_prefix"):
            etcd_store(cluster.endpoint, user="trainer").get("/other")

        job.use(f"--nnodes 2 --rdzv-backend etcd --rdzv-endpoint 127.0.0.1:{free_port()},{cluster.endpoint}")
        nameless = job.start("a", PLAIN)
        wrong = job.start("b", PLAIN, "--rdzv-conf user=trainer", REKNIT_ETCD_PASSWORD="wrong")
        for node, said in ((nameless, "Give --rdzv-conf user=NAME"), (wrong, "authentication failed")):
            node.exits(2)
            assert said in node.output


def test_a_host_behind_another_address_listens_on_every_interface(monkeypatch):
    asked = []

    def create_server(address, **_):
        asked.append(address[0])
        if len(asked) < 3:
            raise OSError(errno.EADDRNOTAVAIL, "")

    monkeypatch.setattr(socket, "create_server", create_server)
    with pytest.raises(OSError):
        network.listen(Endpoint("127.0.0.9", 1))
    network.listen(Endpoint("127.0.0.9", 1), is_ours=True)
    assert asked == ["127.0.0.9", "127.0.0.9", "0.0.0.0"]
