"""Each case must equal its reference in plain PyTorch."""

import pytest
import torch
from support.devices import on_every_device_at_length
from support.jobs import fault
from support.scripts import cases

import reknit

SINGLE = ["Case", "TokenWeights", "BatchNorm", "TiedUnusedAndFrozen", "UnfrozenMidRun", "MixedDtypes", "Autocast"]
SINGLE += ["Scaled", "ActivationCheckpoints", "Compiled", "SeveralOptimizers", "Ema", "EarlyStopping"]
COMBINED = ["Structure", "Mixture", "Precision", "ActivationCheckpoints"]
"""Between them these have every feature of the others, in fewer jobs."""


def assert_close(actual, expected, tolerance):
    if isinstance(expected, dict | list):
        keys = range(len(expected)) if isinstance(expected, list) else expected
        assert len(actual) == len(expected)
        for key in keys:
            assert_close(actual[key], expected[key], tolerance)
    elif isinstance(expected, torch.Tensor | float):
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        assert actual == expected


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("name", SINGLE)
def test_a_world_of_one(name, exact):
    case = getattr(cases, name)
    outcome, losses = cases.in_reknit(reknit.init(exact=exact), case())
    expected_outcome, expected_losses = cases.reference(case())
    assert_close([outcome, losses], [expected_outcome, expected_losses], case.tolerance)


def through_faults(run, name, exact):
    """From 3 workers down to 1, and up again. A joiner that arrives after step 5 is the lead at the end."""
    faults = [fault("kill", "backward", 5, worker=worker) for worker in (0, 2)]
    faults.append(fault("kill", "backward", 10, worker=1))
    job = run("cases", 3, "", faults, case=name, exact=exact, heal_until=14).succeed()
    case = getattr(cases, name)
    outcome, losses = cases.reference(case())
    tolerance = max(case.tolerance, 1e-3) if run.device.name == "gpu" else case.tolerance  # The reference is a CPU's.
    assert_close([job.result, list(job.by_step("loss").values())], [outcome, losses], tolerance)
    assert {2, 3} <= set(job.by_step("world_size").values())


@on_every_device_at_length
@pytest.mark.parametrize(("name", "exact"), [*((name, False) for name in COMBINED), ("Structure", True)])
def test_through_kills_and_joins(run, name, exact):
    through_faults(run, name, exact)


@pytest.mark.soak
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("name", SINGLE)
def test_each_case_alone_through_kills_and_joins(run, name, exact):
    through_faults(run, name, exact)


def test_the_cases_do_what_they_are_for():
    assert len(cases.reference(cases.EarlyStopping())[1]) < 3 * cases.EPOCHS
    assert 10 < len(cases.reference(cases.Structure())[1]) < 3 * cases.EPOCHS
    assert cases.reference(cases.Scaled())[0]["scaler"]["scale"] < 2.0**40, "no step overflowed"
    weights = cases.reference(cases.TiedUnusedAndFrozen())[0]["model"]
    assert weights["2.never"].tolist() == [1, 1, 1]
    assert weights["2.seldom"].ne(1).all()


def test_reknit_matches_ddp_and_sums_buckets_during_the_backward_pass(run):
    ddp = run("twin", 3, ddp=True).succeed().result
    ours = run("twin", 3, ddp=False).succeed().result
    torch.testing.assert_close(ours["weights"], ddp["weights"], rtol=1e-5, atol=1e-5)
    assert ours["timeline"] == ["bucket", "first layer", "bucket"] * 10


@pytest.mark.parametrize("workers", [1, 2])
def test_token_weights_do_not_overflow_the_first_step_in_float16(run, workers):
    script = """
        import reknit, torch
        job, model, scaler = reknit.init(), torch.nn.Linear(1, 1), torch.amp.GradScaler("cpu", init_scale=1024)
        job.track(model=model, scaler=scaler)
        for step in job.steps(torch.ones(4, 1), global_batch_size=4, micro_batch_size=2, epochs=1):
            for x in step:
                with torch.autocast("cpu", torch.float16):
                    step.backward(model(x).float().mean(), weight=512 * len(x), scaler=scaler)
            torch.save(model.bias.grad, "result.pt") if job.is_lead else None
    """
    assert run(script, workers).succeed().result.item() == 1024


@pytest.mark.soak
def test_a_joiner_has_the_buckets_of_members_whose_optimizer_took_on_parameters_before_it_came(run):
    script = """
        import reknit, torch
        from faults import Faults
        job = reknit.init()
        faults = Faults(job)
        model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))
        optimizer = torch.optim.SGD(model[0].parameters(), lr=0.1)
        job.track(model=model, optimizer=optimizer)
        for step in faults.steps(job.steps(torch.randn(64, 2), global_batch_size=4, micro_batch_size=2, max_steps=9)):
            for x in step:
                step.backward(model(x).square().mean())
            optimizer.step()
            if step.number == 2:
                optimizer.add_param_group({"params": model[1].parameters()})
        if job.is_lead:
            torch.save(model.state_dict(), "result.pt")
    """
    expected = run.alone(script).succeed().result
    job = run(script, 2, "", [fault("kill", "reduce", 4, worker=1)]).succeed()
    assert job.failures() == [("killed", 1)] and job.events("worker_joined")
    torch.testing.assert_close(job.result, expected)
