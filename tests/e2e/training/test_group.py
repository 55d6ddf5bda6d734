"""What `gloo` relies on in torch, and the names that `nccl` uses.

Here the members are threads, since only their sockets matter.
"""

import contextlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from reknit.core.effects import GroupBroken
from reknit.core.messages import Action, Directive, StoreEntries
from reknit.training.comm import gloo
from reknit.training.comm.group import Group

CPU = torch.device("cpu")
STATUS = SimpleNamespace(update=lambda **_: None, waiting=contextlib.nullcontext)


def links(size, address="127.0.0.1"):
    directive, changed = Directive(generation=1, action=Action.TRAIN, group=tuple(range(size))), threading.Condition()
    welcome = SimpleNamespace(address=address, heartbeat_timeout_s=10, step_timeout_s=100)
    entries = StoreEntries(1, {})

    def send(sent):
        with changed:
            entries.values.update(sent.values)
            changed.notify_all()

    shared = {"directive": directive, "changed": changed, "welcome": welcome, "entries": entries, "send": send}
    return [SimpleNamespace(worker=worker, **shared) for worker in range(size)]


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture
def form(pool):
    made = []

    def form(size, **options):
        groups = [Group(client, client.directive, CPU, STATUS) for client in links(size, **options)]
        made.extend(groups)
        list(pool.map(Group.connect, groups))
        return groups

    yield form
    for group in made:
        group.close()


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"][: 1 + has_ipv6()])
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_an_abort_fails_a_blocked_collective_and_cuts_no_other_socket(form, pool, address, rank):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as own:
        group, bystanders = form(3, address=address)[rank], form(2, address=address)
        group.all_reduce(torch.ones(4))
        ((_, work),) = group._works
        group.abort()
        with pytest.raises(RuntimeError, match="closed"):
            work.wait()

        with server.accept()[0] as accepted:
            accepted.sendall(b"x")
            assert own.getblocking() and own.recv(1) == b"x"
        assert list(pool.map(lambda each: each.commit(each.rank == 1), bystanders)) == [True, True]


def test_a_collective_outlasts_the_timeout_for_connecting(form, pool, monkeypatch):
    monkeypatch.setattr(gloo, "_CONNECT_TIMEOUT_S", 0.8)
    early, late = form(2)
    waiting = pool.submit(early.commit, False)
    time.sleep(1.5)
    assert late.commit(True) and waiting.result()


def test_an_abort_in_the_middle_of_a_message_frees_the_waiter(form, pool):
    """Gloo strands the collective in most of these rounds."""
    for _ in range(5):
        groups = form(2)
        tensors = [torch.ones(5_000_000) for _ in groups]
        for group, tensor in zip(groups, tensors, strict=True):
            for _ in range(10):
                group.all_reduce(tensor)
            group.broadcast(torch.ones(1), 1 - group.rank)  # It never ends, so no abort comes too late.
        waits = [pool.submit(group.wait) for group in groups]
        while tensors[0][-1] == 1:
            pass
        for group, wait in zip(groups, waits, strict=True):
            group.abort()
            assert isinstance(wait.exception(60), GroupBroken)


def test_an_exchange_carries_values_of_any_size(form, pool):
    groups, values = form(3), ["", "x" * 100_000, "y"]
    for _ in range(2):
        assert list(pool.map(lambda group: group.exchange("t", values[group.rank], str), groups)) == [values] * 3


def test_members_in_rounds_with_different_labels_do_not_get_each_others_bytes(form, pool):
    groups = form(2)
    groups[0].label, groups[1].label = "step", "evaluation"
    exchanges = [pool.submit(group.exchange, "results", "mine", str) for group in groups]
    assert ["members disagree" in str(exchange.exception(60)) for exchange in exchanges] == [True, True]


def test_forming_ends_when_the_generation_does(pool):
    client, _ = links(2)
    group = Group(client, client.directive, CPU, STATUS)
    forming = pool.submit(group.connect)
    with client.changed:
        client.directive = Directive(generation=2, action=Action.REPORT)
        client.changed.notify_all()
    assert "called this group off" in str(forming.exception(60))
