"""Who is held to account when a group breaks or stands still."""

import pytest

from reknit.core import peer_errors
from reknit.core.coordinator import hangs
from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.messages import Action, Directive, Place, Position
from reknit.core.record import Node, NodeView, Record, Settings, WorkerSpec, WorkerView


@pytest.mark.parametrize(
    ("failure", "is_own"),
    [
        ("Connection closed by peer [127.0.0.1]:4711", False),
        ("Read error [10.0.0.2]:80: Connection reset by peer", False),
        ("Gloo connectFullMesh failed with timeout", False),
        ("socketProgress: Connection closed by remote peer node-b<4711>", False),
        ("NCCL timeout in: ProcessGroupNCCL.cpp", False),
        ("a NCCL collective has failed", False),
        ("aborted", False),
        ("NCCL error: unhandled cuda error", True),
        ("Cuda failure 2 'out of memory'", True),
        ("Error while creating shared memory segment /dev/shm/nccl-x: No space left on device", True),
    ],
)
def test_an_error_that_a_peer_can_cause_is_not_a_workers_own(failure, is_own):
    assert peer_errors.is_surely_own(failure) == is_own


@pytest.mark.parametrize(
    "error", ["DistNetworkError: The server socket has failed to listen", "[gloo/unbound_buffer.cc] Timed out waiting"]
)
def test_an_unclear_error_is_put_down_to_neither_side(error):
    assert not peer_errors.is_surely_own(error) and not peer_errors.is_surely_a_peers(error)


def after_standing_still(positions, seconds):
    """The workers that are found stuck, and whether the group is found deadlocked, at a step timeout of 10 s."""
    workers = list(range(len(positions)))
    record = Record(
        job="j", settings=Settings(step_timeout_s=10), healing=True, nodes={"a": Node(name="a", address="")}
    )
    record.workers = {worker: WorkerSpec("a", worker, worker, len(workers), is_initial=True) for worker in workers}
    record.directive = Directive(generation=1, action=Action.TRAIN, group=tuple(workers))
    ctx = CoordinatorContext(record)
    views = {worker: WorkerView(has_called_init=True, position=position) for worker, position in enumerate(positions)}
    ctx.views = {"a": NodeView(id="a", name="a", address="", slots=workers, workers=views)}
    for now in (0, seconds):
        ctx.begin_pass(now)
        hangs.mark_stuck(ctx, workers)
        is_deadlocked = hangs.is_deadlocked(ctx, workers)
    return [worker for worker in workers if record.workers[worker].is_stuck], is_deadlocked


def begun(collectives, **more):
    return Position(place=Place.STEP, collectives=collectives, **more)


@pytest.mark.parametrize(
    ("positions", "seconds", "result"),
    [
        pytest.param([begun(2), begun(0), begun(2)], 11, ([1], False), id="peers wait in their own code"),
        pytest.param([begun(2), begun(1), begun(3)], 11, ([1], False), id="one hangs inside the backward pass"),
        pytest.param([begun(2), begun(0)], 9, ([], False), id="not yet"),
        pytest.param([begun(2), begun(0, allowance_s=5)], 11, ([], False), id="a slow section"),
        pytest.param([begun(0), begun(0)], 11, ([], False), id="nobody waits"),
        pytest.param([begun(2), begun(2)], 11, ([], True), id="all wait for their GPUs"),
        pytest.param([begun(2), begun(2, waiting=True)], 11, ([], True), id="only one waits in its own code"),
        pytest.param([begun(2), begun(2, allowance_s=5)], 11, ([], False), id="all in a slow section"),
        pytest.param([begun(2)], 11, ([], False), id="alone"),
    ],
)
def test_a_member_that_has_begun_more_collectives_counts_as_waiting(positions, seconds, result):
    assert after_standing_still(positions, seconds) == result
