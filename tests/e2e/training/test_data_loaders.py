"""A script's own DataLoader, with uneven batches and a ramp, in a job whose workers come and go."""

import pytest
from support.jobs import fault

SCRIPT = """
    import random, reknit, torch
    from faults import OPTIONS, Faults

    class ByBudget:
        def __init__(self):
            self.order, self.generator = list(range(40)), random.Random(0)

        def __iter__(self):
            self.generator.shuffle(self.order)
            batch = []
            for index in self.order:
                if sum(batch) + index > 70:
                    yield batch
                    batch = []
                batch.append(index)
            yield batch

    job = reknit.init(exact=True, checkpoint_dir=OPTIONS["folder"], checkpoint_every=3)
    faults = Faults(job)
    dataset = torch.utils.data.TensorDataset(torch.randn(40, 4))
    loader = torch.utils.data.DataLoader(dataset, batch_sampler=ByBudget(), num_workers=OPTIONS.get("processes", 0))
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    job.track(model=model, optimizer=optimizer)
    ramp = lambda step: min(step, 5) + (job.rank if OPTIONS.get("disagree") and step == 3 else 0)
    for step in faults.steps(job.steps(loader, micro_batches_per_step=ramp, epochs=5)):
        for (x,) in step:
            step.backward(model(x).square().mean())
        optimizer.step()
        faults.write_row(step, weights=[each.flatten().tolist() for each in model.parameters()], epoch=step.epoch)
"""


def test_a_kill_a_join_and_a_resume_at_another_size_change_no_bit(run):
    expected = run.alone(SCRIPT, folder=None).succeed().by_step("weights")
    for rows in run.folder.glob("rows-*"):
        rows.unlink()
    faults = [fault("kill", "reduce", 7, rank=0), fault("kill", "reduce", 14, rank=0)]
    job = run(SCRIPT, 2, "--max-restarts 1", faults, folder="saved", processes=1).end_with(137)
    assert min(row["epoch"] for row in job.rows() if row["worker"] == 2) > 0  # The joiner had epochs to catch up on.
    assert run.alone(SCRIPT, folder="saved").succeed().by_step("weights") == expected


@pytest.mark.soak
def test_members_whose_ramps_differ_are_stopped(run):
    job = run(SCRIPT, 2, folder=None, disagree=True)
    assert job.wait() != 0
    assert "Make micro_batches_per_step the same on every member" in job.stderr
    assert list(job.by_step("weights")) == [1, 2]
