"""What `gloo` and `nccl` rely on in torch. Here the members are threads, since only their sockets matter."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from reknit.core.messages import Action, Entries, Order
from reknit.training import group as group_module
from reknit.training import nccl
from reknit.training.group import Group, GroupBroken

CPU = torch.device("cpu")


def links(size, address="127.0.0.1", backend="gloo"):
    order, changed = Order(turn=1, action=Action.TRAIN, group=tuple(range(size))), threading.Condition()
    welcome = SimpleNamespace(address=address, backend=backend, heartbeat_timeout_s=10, step_timeout_s=100)
    entries = Entries(1, {})

    def send(sent):
        with changed:
            entries.values.update(sent.values)
            changed.notify_all()

    shared = {"order": order, "changed": changed, "welcome": welcome, "entries": entries, "send": send}
    return [SimpleNamespace(worker=worker, **shared) for worker in range(size)]


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture
def form(pool):
    made = []

    def form(size, **options):
        groups = [Group(link, link.order, CPU) for link in links(size, **options)]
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
        ((work, _),) = group._works
        group.abort()
        with pytest.raises(RuntimeError, match="closed"):
            work.wait()

        with server.accept()[0] as accepted:
            accepted.sendall(b"x")
            assert own.getblocking() and own.recv(1) == b"x"
        assert list(pool.map(lambda each: each.commit(each.rank == 1), bystanders)) == [True, True]


def test_a_collective_outlasts_the_timeout_for_connecting(form, pool, monkeypatch):
    monkeypatch.setattr(group_module, "_CONNECT_TIMEOUT_S", 0.8)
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


def test_forming_ends_when_the_turn_does(pool):
    link, _ = links(2)
    group = Group(link, link.order, CPU)
    forming = pool.submit(group.connect)
    with link.changed:
        link.order = Order(turn=2, action=Action.REPORT)
        link.changed.notify_all()
    assert "called this group off" in str(forming.exception(60))


def test_garbage_that_nccl_calls_complete_after_an_abort_is_not_taken_for_a_sum():
    (link,) = links(1)
    group = Group(link, link.order, CPU)
    group._works.append((SimpleNamespace(is_completed=lambda: group.abort() or True, wait=lambda: None), True))
    with pytest.raises(GroupBroken):
        group.wait()


def test_a_failed_nccl_collective_whose_kernel_never_ends_is_not_taken_for_a_sum(monkeypatch):
    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(query=lambda: False))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(nccl, "_CATCH_UP_S", 0.01)
    with pytest.raises(RuntimeError, match="has failed"):
        nccl.wait(SimpleNamespace(is_completed=lambda: True, wait=lambda: None), lambda: False)


def test_nccl_is_left_behind_while_it_waits_for_peers_and_aborted_once_it_stops(monkeypatch, pool):
    (link,) = links(1)
    waiting, released, aborted = threading.Event(), threading.Event(), threading.Event()
    monkeypatch.setattr(nccl, "create", lambda *_: SimpleNamespace(abort=aborted.set))
    monkeypatch.setattr(nccl, "connect", lambda *_: (waiting.set(), released.wait(60)))
    group = Group(link, link.order, CPU)
    group._uses_nccl = True
    forming = pool.submit(group.connect)
    assert waiting.wait(60)
    group.close()
    assert isinstance(forming.exception(60), GroupBroken) and not aborted.is_set()
    released.set()
    assert aborted.wait(60)


def test_a_worker_whose_nccl_abort_hangs_ends(run):
    script = """
        import types, torch
        from reknit.training import nccl
        nccl.ABORT_DEADLINE_S = 0.1
        nccl.abort(types.SimpleNamespace(abort=idle), torch.device("cpu")).join()
    """
    assert "NCCL did not abort" in run.alone(script).end_with(1).stderr


@pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="this build of torch has no NCCL")
def test_nccl_has_the_names_that_we_use():
    options = nccl.make_options()
    assert options.config.blocking == 0
    for name in ("abort", "eager_connect_single_device", "allreduce", "broadcast", "alltoall_base"):
        assert callable(getattr(torch.distributed.ProcessGroupNCCL, name))
