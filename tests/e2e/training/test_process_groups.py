"""Scripts and libraries that expect `torch.distributed`, and children that import the script again."""

import re

import pytest
from support.jobs import fault

SCRIPT = """
    import multiprocessing, reknit, torch
    import torch.distributed as dist
    from faults import Faults
    def world_size():
        return dist.get_world_size() if dist.is_initialized() else 1
    def gather(x):
        if world_size() > 1:
            dist.all_gather([x, x], x)
    def reduce(x):
        if world_size() > 1:
            dist.reduce(x, 0)
    def pick(x):
        return x.gather(0, x * 0) / world_size()
    job = reknit.init()
    {top}
    if __name__ == "__main__":
        steps = job.steps(range(8), global_batch_size=4, micro_batch_size=2, max_steps=6, num_workers={loaders})
        for step in Faults(job).steps(steps):
            for x in step:
                {inside}
"""


def script(top="", inside="pass", loaders=0):
    return SCRIPT.format(top=top, inside=inside, loaders=loaders)


@pytest.mark.parametrize("name", ["gather", "reduce"])
def test_a_collective_that_would_stay_local_is_refused(name, run):
    job = run(script(inside=f"{name}(x)"), 2).end_with(1)
    assert re.search(
        rf"{name} \(script\.py:\d+\) looks for .* this worker alone.*--allow local-collectives", job.stderr
    )


def test_merely_asking_for_a_group_is_fine(run):
    """Neither does torch's own import of its collectives, which the first optimizer brings about, or PEFT."""
    top = "import importlib, torch.distributed.nn.functional as collectives; importlib.reload(collectives)"
    top += "; import peft; peft.tuners.lora.Linear(torch.nn.Linear(2, 2), 'a', peft.LoraConfig(), r=1)"
    assert not run(script(top=top, inside="pick(x)"), 2).succeed().events("warning")


def test_a_replacement_does_not_wait_for_a_group_that_has_long_been_made(run):
    text = script(top='dist.init_process_group("gloo")')
    assert "has started a torch.distributed process group" in run(text, 2).end_with(1).stderr
    job = run(text, 2, "--allow local-collectives", [fault("kill", "commit", 2, rank=1)]).succeed()
    assert "UsageError: this worker joins a running job, so init_process_group would wait for ever" in job.stderr
    assert job.events("slot_retired")


@pytest.mark.soak
def test_a_spawned_loader_process_may_import_a_script_that_makes_its_job_at_the_top(run):
    job = run(script(top='multiprocessing.set_start_method("spawn", force=True)', loaders=1), 1).succeed()
    assert job.failures() == []
