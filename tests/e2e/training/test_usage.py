import re

import pytest
from support.jobs import fault

ONE_SIDED = """
    import reknit, torch
    job = reknit.init()
    model, state = torch.nn.Linear(1, 1), {{"best": 0}}
    optimizer = torch.optim.SGD(model.parameters())
    job.track(model=model, optimizer=optimizer, state=state)
    data = torch.ones(8, 1)
    for step in job.steps(data, global_batch_size=4, micro_batch_size=2, epochs=5):
        for x in step:
            step.backward(model(x).mean())
        optimizer.step()
        if step.number == 3 and job.is_lead:
            {deed}
    mark("after the loop")
"""


@pytest.mark.parametrize(
    ("deed", "complaint"),
    [
        ("break", "UsageError: after step 3, .*worker 0 left the loop"),
        (
            "job.evaluate(data, lambda x: {}, micro_batch_size=1)",
            "UsageError: after step 3, .*worker 0 called job.eval",
        ),
        (
            "state['best'] = 1",
            r"UsageError: at step \d, the tracked state\['best'\] differs between worker 0 and worker 1",
        ),
        (
            "model.bias.data += 1",
            r"ReplicaError: after step \d+, model.bias differs between worker 0 and worker 1.*`if job.is_lead`",
        ),
    ],
)
def test_what_only_one_member_does_stops_the_job(run, deed, complaint):
    job = run(ONE_SIDED.format(deed=deed), 2).end_with(1)
    in_full = [line for line in job.stderr.splitlines() if ") raised " not in line]  # Not the one-line summaries.
    assert sum(bool(re.search(complaint, line)) for line in in_full) == 1, job.stderr
    assert len(job.events("worker_started")) == 2
    assert not (job.folder / "after the loop").exists()
    assert not list(job.folder.glob("run/checkpoints/*.pt"))


def test_an_order_that_differs_between_members_stops_the_job(run):
    script = """
        import numpy, reknit
        job, order = reknit.init(), lambda epoch: numpy.random.default_rng().permutation(100)
        for step in job.steps(range(100), global_batch_size=4, micro_batch_size=2, epochs=1, order=order):
            list(step)
    """
    assert "order(0) has given two different orders" in run(script, 2).end_with(1).stderr


def test_members_that_train_different_parameters_get_an_error_and_not_each_others_gradients(run):
    script = """
        import reknit, torch
        job = reknit.init()
        model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 2, bias=False))
        model.requires_grad_(False)
        job.track(model=model)
        for step in job.steps(torch.ones(8, 2), global_batch_size=4, micro_batch_size=2, epochs=1):
            model[job.rank].requires_grad_(True)
            for x in step:
                step.backward(model(x).mean())
    """
    assert "members train different parameters" in run(script, 2).end_with(1).stderr


DRIFTING = """
    import reknit, torch
    from faults import Faults
    class Rounding(torch.optim.SGD):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            for each in self.state.values():
                each["momentum_buffer"].round_()
            self.param_groups[0]["lr"] = 1.0
    job = reknit.init(checkpoint_every=1)
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Dropout(), torch.nn.Linear(2, 1))
    optimizer, count = {optimizer}(model.parameters(), lr=0.1, momentum=0.9), 0
    job.track(model=model, optimizer=optimizer)
    for step in Faults(job).steps(job.steps(torch.randn(8, 2), global_batch_size=4, micro_batch_size=2, max_steps=12)):
        for x in step:
            step.backward(loss := model(x).square().mean())
        optimizer.step()
        count += 1
        {deed}
"""
KILL = [fault("kill", "commit", 3, rank=1)]


@pytest.mark.parametrize(
    ("optimizer", "deed", "faults", "advice"),
    [
        ("Rounding", "", KILL, r"the state of optimizer for model\.0\.weight .*Worker 3 has just joined.*load_state"),
        (
            "torch.optim.SGD",
            "if step.number == 3: model(x)",
            [],
            r"after step 3, model\.0\.running_mean .* equal after step 2\. .*without model\.eval.*use step\.loss",
        ),
    ],
)
def test_members_that_differ_are_told_what_was_seen(run, optimizer, deed, faults, advice):
    job = run(DRIFTING.format(optimizer=optimizer, deed=deed), 2, "", faults).end_with(1)
    assert re.search(f"ReplicaError: .*{advice}", job.stderr), job.stderr
    assert not faults or "job.is_lead" not in job.stderr


def test_joiners_whose_updates_keep_differing_are_kept_out(run):
    job = run(DRIFTING.format(optimizer="torch.optim.SGD", deed="model[2].bias.data += 1 / count"), 2, "", KILL)
    words = r"model\.2\.bias differs between worker 0 and worker 3.*`count`.*every counter.*The others train on"
    assert re.search(words, job.succeed().warnings[-1])


def test_a_faulty_load_in_a_first_run_does_no_harm(run):
    assert not run(DRIFTING.format(optimizer="Rounding", deed=""), 2).succeed().warnings
