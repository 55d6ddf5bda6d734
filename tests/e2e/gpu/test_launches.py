"""How often a step launches a kernel or waits for the GPU, by the stand-in's counters."""

import json

import pytest
from support.devices import on_the_stand_in

pytestmark = on_the_stand_in


def count(run, workers, **options):
    run("counted", workers, f"--run-dir run{workers}", **options).succeed()
    return json.loads((run.folder / "counts.json").read_text())


def test_a_step_launches_little_more_than_a_plain_loop_and_waits_twice(run):
    counts = count(run, 2, exact=False)
    assert counts["plain"]["operations"] < counts["step"]["operations"] <= 1.15 * counts["plain"]["operations"]
    assert counts["step"]["syncs"] == 2  # For the losses, and for the sums.
    assert counts["review"]["syncs"] == 3 and counts["audit"]["syncs"] == 1


@pytest.mark.parametrize("workers", [2, 5])
def test_exact_mode_takes_two_collectives_for_a_bucket_in_any_world(run, workers):
    step = count(run, workers, exact=True, micro_batches=13)["step"]
    assert step["collectives"] == 2 + 2  # The one bucket, and the buffers of each of two dtypes.
    assert step["syncs"] == 3  # For the losses, and for each of the two collectives.


def test_a_sharded_blocks_gather_leaves_the_device_the_block_before_it_to_compute(run):
    """The host waits for each collective. At any depth, only a few waits may last until the device is idle."""
    script = """
        import fake_cuda, torch, reknit
        from faults import OPTIONS
        job = reknit.init()
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(OPTIONS["blocks"])))
        job.track(model=model, optimizer=(optimizer := torch.optim.AdamW(model.parameters())))
        job.shard(model)
        reknit.training.rounds.audit.Auditor.is_due = lambda *_, **__: False
        for step in job.steps(torch.randn(64, 8), global_batch_size=8, micro_batch_size=4, max_steps=3):
            before = fake_cuda.state.drains
            for x in step:
                step.backward(model(x).square().mean())
            optimizer.step()
            drains = fake_cuda.state.drains - before
        if job.is_lead:
            torch.save(drains, "result.pt")
    """
    shallow, deep = (run(script, 2, f"--run-dir {blocks}", blocks=blocks).succeed().result for blocks in (4, 32))
    assert shallow == deep <= 8
