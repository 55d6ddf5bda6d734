"""Models that the loop or the forward pass changes, with real faults and with members that have no micro-batch."""

import pytest
import torch
from support.devices import on_every_device_at_length
from support.jobs import fault

CHANGING = """
    import reknit, torch
    from faults import Faults
    from torch.nn.utils import prune
    job = reknit.init(exact=True)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1)).to(job.device)
    optimizer = torch.optim.Adam(model[2].parameters())
    job.track(model=model, optimizer=optimizer)
    for step in Faults(job).steps(job.steps(torch.randn(32, 4), global_batch_size=4, micro_batch_size=2, max_steps=9)):
        if step.number == 4:
            optimizer.add_param_group({"params": model[0].parameters()})
            prune.random_unstructured(model[2], "weight", 0.25)
        model[1].p += 0.01
        for x in step:
            step.backward(model(x).square().mean())
        optimizer.step()
    if job.is_lead:
        torch.save(model.state_dict(), "result.pt")
"""


@on_every_device_at_length
@pytest.mark.parametrize(
    ("flags", "step"), [("", 6), ("--min-workers 2", 4), ("--max-restarts 0", 4)], ids=["join", "mid-step", "resume"]
)
def test_changes_above_the_inner_loop_are_made_once(run, undisturbed_run, flags, step):
    expected = undisturbed_run(CHANGING).result
    job = run(CHANGING, 2, flags, [fault("kill", "reduce", step, rank=1)])
    if "restarts" in flags:
        job.end_with(137)
        job = run(CHANGING, 2)
    torch.testing.assert_close(job.succeed().result, expected, rtol=0, atol=0)
    assert len(job.events("worker_lost")) == 1
    assert not job.warnings


WRITING = """
    import reknit, torch
    class Layer(torch.nn.Linear):
        def forward(self, x):
            {write}
            return super().forward(x)
    job, model = reknit.init(exact=True, checkpoint_every=1), Layer(4, 4)
    model.register_buffer("range", torch.empty(0))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    job.track(model=model, optimizer=optimizer)
    for step in job.steps(torch.randn(32, 4), global_batch_size=4, micro_batch_size=2, max_steps=7):
        for x in step:
            step.backward(model(x).mean())
        optimizer.step()
    if job.is_lead:
        torch.save(model.state_dict(), "result.pt")
"""


@pytest.mark.soak
def test_a_member_with_no_micro_batch_gets_what_the_forward_pass_wrote(run):
    script = WRITING.format(write="self.weight.data.clamp_(-0.2, 0.2), self.range.resize_(4).copy_(x[0])")
    expected = run.alone(script).succeed().result
    torch.testing.assert_close(run(script, 3).succeed().result, expected, rtol=0, atol=0)


def test_members_that_write_different_values_are_refused_in_that_step(run):
    job = run(WRITING.format(write="self.bias.data.copy_(x[0])"), 2).end_with(1)
    assert "UsageError: in step 1, the forward pass wrote to the parameter model.bias" in job.stderr


def test_buffers_are_matched_by_name(run):
    script = """
        import reknit, torch
        job, model = reknit.init(), torch.nn.Module()
        for name in sorted("abc", reverse=bool(job.rank)):
            model.register_buffer(name, torch.tensor(ord(name)))
        job.track(model=model)
        for step in job.steps(range(8), global_batch_size=4, micro_batch_size=2, epochs=1):
            list(step)
        print(model.a.item(), model.c.item())
    """
    assert run(script, 2).succeed().stdout.count("97 99") == 2


WRITES_A_SCALAR = """
    import reknit, torch
    class Clamping(torch.nn.Linear):
        def forward(self, x):
            self.temperature.data.clamp_(0, 4.6)
            return super().forward(x) * self.temperature
    job, model = reknit.init(exact=True), Clamping(4, 1)
    model.temperature = torch.nn.Parameter(torch.tensor(9.0))
    job.track(model=model.to(job.device), optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.001)))
    for step in job.steps(torch.randn(16, 4), global_batch_size=4, micro_batch_size=4, max_steps=4):
        for x in step:
            step.backward(model(x).square().mean())
        optimizer.step()
    if job.is_lead:
        torch.save(model.state_dict(), "result.pt")
"""


@on_every_device_at_length
def test_a_member_without_a_micro_batch_gets_a_scalar_that_the_forward_pass_wrote(run, undisturbed_run):
    job = run(WRITES_A_SCALAR, 2).succeed()
    assert job.result["temperature"] < 5 and not job.failures()
    torch.testing.assert_close(job.result, undisturbed_run(WRITES_A_SCALAR).result, rtol=0, atol=0)
