from collections import Counter

import numpy as np
import pytest
from support.devices import on_every_device_at_length
from support.jobs import fault
from support.launching import untagged

from reknit.core import hashed_assignment, window_for_step

FAULTS = [fault("kill", "backward", 6, rank=1), fault("kill", "commit", 21, rank=0)]


@on_every_device_at_length
@pytest.mark.soak
def test_loader_processes_survive_a_regroup_with_more_workers_than_micro_batches(run, undisturbed):
    """They are new only in each epoch."""
    job = run("trainee", 8, "", FAULTS, steps={"num_workers": 1}).succeed()
    assert job.result == undisturbed.result
    loaders = {}
    for row in job.rows():
        loaders.setdefault((row["pid"], row["epoch"]), set()).update(row["children"])
    assert {len(pids) for pids in loaders.values()} == {1}


def test_a_stream_through_faults(run):
    calm = run.alone("trainee", stream=True).succeed()
    expected, samples = calm.result, calm.by_step("samples")
    for rows in run.folder.glob("rows-*"):
        rows.unlink()
    assert Counter(index for each in samples.values() for index in each) == dict.fromkeys(range(100), 15)

    job = run("trainee", 3, "", FAULTS, stream=True, steps={"num_workers": 2}).succeed()
    assert job.result == expected
    assert job.by_step("samples") == samples


@pytest.mark.soak
def test_a_resize_reopens_only_the_streams_that_move(run):
    script = """
        import reknit
        from faults import Faults
        def read(shard):
            with open("opened", "a") as file:
                print(os.environ["REKNIT_WORKER"], shard, file=file)
            return range(100 * shard, 100 * shard + 8)
        job = reknit.init()
        if os.environ["REKNIT_WORKER"] == "3":
            idle()
        faults = Faults(job)
        for step in job.steps(reknit.Shards(range(12), read), global_batch_size=12, micro_batch_size=1, epochs=1):
            faults.step = step.number
            for x in step:
                pass
            faults.write_row(step, samples=step.samples)
    """
    job = run(script, 3, "", [fault("kill", "reduce", 4, worker=1)]).succeed()
    assert job.by_step("samples") == dict.fromkeys(range(1, 9), 12)
    before, after = hashed_assignment([0, 1, 2], 12), hashed_assignment([0, 2], 12)
    opened = Counter(line.split()[0] for line in (job.folder / "opened").read_text().splitlines())
    probes = 2  # Every worker begins by checking that the first shard repeats itself.
    assert opened == {str(worker): probes + len({*before[worker], *after.get(worker, ())}) for worker in before}


def test_a_live_job_reads_the_windows_of_window_for_step(run):
    np.arange(7 * 4 + 3, dtype=np.uint16).tofile(run.folder / "tokens")
    script = """
        import reknit
        job = reknit.init()
        windows = reknit.TokenWindows("tokens", 4)
        for step in job.steps(windows, micro_batches_per_worker=1, micro_batch_size=1, max_steps=6, shuffle=False):
            for (window,) in step:
                print(step.number, job.rank, window[0].item() // 4)
    """
    seen = [tuple(map(int, line.split())) for line in untagged(run(script, 3).succeed().stdout)]
    assert seen == [(step, rank, window_for_step(7, 3, rank, step)) for step in range(1, 7) for rank in range(3)]


OWN_DATA = """
    import random, reknit, torch
    from faults import Faults, WORKER
    from torch.utils.data import random_split
    class Noisy(torch.utils.data.Dataset):
        __len__ = lambda self: 40
        __getitem__ = lambda self, index: random.SystemRandom().random()
    class Reshuffled:
        def __init__(self): self.items = list(range(12))
        __len__ = lambda self: 12
        __getitem__ = lambda self, index: self.items[index]
        set_epoch = lambda self, epoch: random.Random(epoch).shuffle(self.items)
    job = reknit.init()
    for step in Faults(job).steps(job.steps({dataset}, global_batch_size=4, micro_batch_size=2, max_steps=14)):
        list(step)
"""


@pytest.mark.parametrize(
    ("dataset", "seen"),
    [
        ("random.Random(WORKER).sample(range(24), 24)", "the same indices give other samples"),
        ("random_split(Noisy(), [30, 10], torch.Generator().manual_seed(WORKER))[0]", "dataset.indices differs"),
        ("reknit.Shards([[1, 2, 3], [4, 5, 6]][:: 1 - 2 * WORKER], iter)", "the same indices give other samples"),
    ],
)
def test_members_whose_datasets_differ_are_refused_before_the_first_step(run, dataset, seen):
    job = run(OWN_DATA.format(dataset=dataset), 2).end_with(1)
    assert f"the dataset is not the same here as on worker 0: {seen}" in job.stderr
    assert not job.events("steps")


def test_a_datasets_own_random_numbers_are_no_difference(run):
    assert not run(OWN_DATA.format(dataset="Noisy()"), 2).succeed().events("warning")


@pytest.mark.soak
def test_a_set_epoch_that_builds_on_the_last_one_gets_a_warning_when_a_joiner_differs(run):
    job = run(OWN_DATA.format(dataset="Reshuffled()"), 2, "", [fault("kill", "commit", 8, rank=1)]).succeed()
    warnings = [each["message"] for each in job.events("warning")]
    assert {each.partition(" between ")[0] for each in warnings} == {"dataset.items differs"}


CHANGED_ON_THE_LEAD = """
    import reknit
    class Numbers:
        def __init__(self): self.length, self.offset = 8, 0
        __len__ = lambda self: self.length
        __getitem__ = lambda self, index: index + self.offset
    job, dataset = reknit.init(checkpoint_every=1), Numbers()
    for step in job.steps(dataset, global_batch_size=4, micro_batch_size=2, epochs=2):
        list(step)
        dataset.{name} += 4 * (job.is_lead and step.number == 2)
"""


def test_a_setting_that_one_member_changes_is_refused(run):
    job = run(CHANGED_ON_THE_LEAD.format(name="offset"), 2).end_with(1)
    assert "dataset.offset differs between members, and so does what they load" in job.stderr


def test_a_length_that_one_member_changes_is_refused(run):
    job = run(CHANGED_ON_THE_LEAD.format(name="length"), 2).end_with(1)
    assert "at step 3, the dataset has 12 samples on worker 0 and 8 on worker 1" in job.stderr
