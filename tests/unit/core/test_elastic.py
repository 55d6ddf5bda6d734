import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reknit.core import (
    ConfigError,
    ElasticConfig,
    ElasticCoordinator,
    Fail,
    IllegalTransition,
    Join,
    Leave,
    Snapshot,
    WorkerState,
    WorldSizeError,
)

VECTORS = [json.loads(line) for line in (Path(__file__).parent / "vectors/membership.jsonl").read_text().splitlines()]


def outcome(coordinator, event):
    try:
        coordinator.apply(event)
    except IllegalTransition:
        return "illegal_transition"
    except WorldSizeError:
        return "out_of_bounds"
    return "accepted"


@pytest.mark.parametrize("case", VECTORS)
def test_vectors(case):
    settings = ("base_lr", "reference_world_size", "shards", "min_world_size", "max_world_size", "warmup_steps")
    coordinator = ElasticCoordinator(ElasticConfig(*(case[name] for name in settings)))
    for row in case["events"]:
        event = {"join": Join, "leave": Leave}[row["event"]](row["worker"])
        assert outcome(coordinator, event) == row["outcome"]
        assert coordinator.version == row["version"]
        assert coordinator.members == row["members"]
        assert coordinator.scaled_learning_rate() == row["scaled_lr"]
        assert coordinator.averaging_factor() == row["averaging_factor"]
        assert [coordinator.warmup_learning_rate(step) for step in range(case["warmup_steps"] + 1)] == row["warmup"]


@pytest.mark.parametrize(
    "settings",
    [
        *({"base_learning_rate": rate} for rate in (0, -0.1, math.inf, math.nan, "0.1")),
        {"reference_world_size": 0},
        {"dataset_shards": 0},
        {"dataset_shards": 2.5},
        {"min_world_size": 0},
        {"max_world_size": 0},
        {"max_world_size": 2, "min_world_size": 3},
        {"warmup_steps": -1},
    ],
)
def test_a_bad_config_names_its_field(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        ElasticConfig(**settings)


def test_snapshot():
    coordinator = ElasticCoordinator(ElasticConfig(dataset_shards=5))
    assert coordinator.snapshot() == Snapshot(0, 0, [], {}, 0, 0)
    coordinator.apply(Join(7))
    assert coordinator.apply(Join(3)) == Snapshot(2, 2, [3, 7], {3: range(3), 7: range(3, 5)}, 0.2, 0.5)


def test_a_crash_passes_the_minimum_and_the_worker_may_return():
    coordinator = ElasticCoordinator(ElasticConfig())
    assert coordinator.worker_state(1) is None
    coordinator.apply(Join(1))
    assert outcome(coordinator, Leave(1)) == "out_of_bounds"
    assert coordinator.apply(Fail(1)) == Snapshot(2, 0, [], {}, 0, 0)
    assert coordinator.worker_state(1) is WorkerState.REMOVED
    assert outcome(coordinator, Fail(1)) == "illegal_transition"
    coordinator.apply(Join(1))
    assert coordinator.worker_state(1) is WorkerState.ACTIVE


@given(st.lists(st.tuples(st.sampled_from([Join, Leave, Fail]), st.integers(0, 4)), max_size=30))
def test_an_event_changes_one_worker_and_one_version_or_nothing(events):
    coordinator = ElasticCoordinator(ElasticConfig(min_world_size=2, max_world_size=3))
    version, states = 0, dict.fromkeys(range(5))
    for kind, worker in events:
        if outcome(coordinator, kind(worker)) == "accepted":
            version += 1
            states[worker] = WorkerState.ACTIVE if kind is Join else WorkerState.REMOVED
            assert coordinator.world_size >= 2 or kind is not Leave
        assert coordinator.version == version
        assert {worker: coordinator.worker_state(worker) for worker in states} == states
        assert coordinator.members == [worker for worker in states if states[worker] is WorkerState.ACTIVE]
        assert coordinator.world_size <= 3


def test_simulate_stops_at_a_refusal_or_skips_it():
    events = [Join(1), Join(1), Leave(1), Join(2)]
    coordinator = ElasticCoordinator(ElasticConfig())
    with pytest.raises(IllegalTransition):
        coordinator.simulate(events)
    assert coordinator.members == [1]
    snapshots = ElasticCoordinator(ElasticConfig()).simulate(events, strict=False)
    assert [snapshot.members for snapshot in snapshots] == [[1], [1, 2]]


def test_importing_the_rules_loads_neither_torch_nor_numpy():
    code = "import sys, reknit.core; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
