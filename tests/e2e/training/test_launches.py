"""How often a step launches a kernel or waits for the GPU, by the stand-in's counters."""

import json

import pytest
from support.devices import on_the_stand_in

pytestmark = on_the_stand_in


def count(run, workers, **options):
    run("counted", workers, f"--run-dir run{workers}", **options).succeed()
    return json.loads((run.folder / "counts.json").read_text())


def test_a_step_launches_little_more_than_a_plain_loop_and_waits_once(run):
    counts = count(run, 2, exact=False)
    assert counts["plain"]["operations"] < counts["step"]["operations"] <= 1.15 * counts["plain"]["operations"]
    assert counts["step"]["syncs"] == counts["audit"]["syncs"] == 1


@pytest.mark.parametrize("workers", [2, 5])
def test_exact_mode_takes_two_collectives_for_a_bucket_in_any_world(run, workers):
    step = count(run, workers, exact=True, micro_batches=13)["step"]
    assert step["collectives"] == 2 + 2  # The one bucket, and the buffers of each of two dtypes.
    assert step["syncs"] == 1
