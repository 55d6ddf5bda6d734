import contextlib
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reknit.errors import UsageError
from reknit.rendezvous import network
from reknit.rendezvous.config import Endpoint, StoreSpec, parse_endpoint


@pytest.mark.parametrize(
    ("backend", "text", "expected"),
    [
        ("c10d", "node-0.job.svc", [("node-0.job.svc", 29400)]),
        ("static", "10.0.0.1", [("10.0.0.1", 29500)]),
        ("c10d", "[fd00::1]:7", [("fd00::1", 7)]),
        ("c10d", "[::1]", [("::1", 29400)]),
        ("etcd", "a, b:1,http://[::1]:2/", [("a", 2379), ("b", 1), ("::1", 2)]),
    ],
)
def test_endpoints(backend, text, expected):
    assert StoreSpec(backend=backend, endpoint=text).endpoints == expected


@given(st.ip_addresses().map(str) | st.from_regex(r"[a-z][a-z0-9-]{0,20}", fullmatch=True), st.integers(0, 65535))
def test_an_endpoint_reads_back_as_it_is_shown(host, port):
    assert parse_endpoint(str(Endpoint(host, port)), 1) == (host, port)


@given(st.text("a1:[],./ -\n\0é", max_size=12), st.sampled_from(["c10d", "etcd"]))
def test_any_text_is_an_endpoint_or_a_usage_error(text, backend):
    with contextlib.suppress(UsageError):
        for host, port in StoreSpec(backend=backend, endpoint=text).endpoints:
            assert host.encode("idna")
            assert 0 < port < 65536


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"backend": "zookeeper"}, "zookeeper is not supported"),
        ({"endpoint": ""}, "needs --rdzv-endpoint"),
        ({"endpoint": "fd00::1:29400"}, "IPv6 address in brackets"),
        ({"endpoint": "a:65536"}, "ports end at 65535"),
        ({"endpoint": "a:0"}, "a port other than 0"),
        ({"endpoint": "a,b"}, "lists and URLs are for etcd"),
        ({"backend": "etcd", "endpoint": "https://a,http://b"}, "both TLS and plain http"),
        ({"backend": "etcd", "conf": {"protocol": "grpc"}}, "http or https"),
        ({"backend": "etcd", "conf": {"cacert": "no-such.pem"}}, "cacert: there is no file"),
        ({"backend": "etcd", "conf": {"ssl_cert_key": __file__}}, "needs ssl_cert"),
        ({"conf": {"store_type": "file"}}, "store_type is not supported: c10d takes is_host, read_timeout"),
        ({"conf": {"keep_alive_interval": "1"}}, "use --heartbeat-timeout"),
        ({"conf": {"is_host": "perhaps"}}, "true or false"),
        ({"conf": {"read_timeout": "nan"}}, "positive number"),
        ({"run_id": ""}, "--rdzv-id"),
        ({"node_rank": -1}, "--node-rank"),
        ({"local_addr": "a b"}, "--local-addr"),
    ],
)
def test_bad_flags_are_named(flags, complaint):
    with pytest.raises(UsageError, match=complaint):
        StoreSpec(**{"backend": "c10d", "endpoint": "a:1", **flags})


def test_who_hosts():
    assert StoreSpec(backend="c10d", endpoint="a").is_host is None
    assert StoreSpec(backend="c10d", endpoint="a", conf={"is_host": "No"}).is_host is False
    assert [StoreSpec(backend="static", endpoint="a", node_rank=rank).is_host for rank in (0, 1)] == [True, False]


def test_the_address_is_that_of_the_route_to_the_store():
    assert network.own_address([Endpoint("localhost", 1)]) == "127.0.0.1"


def test_the_first_to_bind_is_the_host():
    with network.listen(Endpoint("localhost", 0)) as first:
        assert (first.family, first.getsockname()[0]) == (socket.AF_INET, "127.0.0.1")
        with pytest.raises(OSError, match="in use"):
            network.listen(Endpoint(*first.getsockname()))
