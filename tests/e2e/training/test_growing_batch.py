"""A batch that grows with the world, and the rates with which the optimizer really updates."""

import math

import pytest
from support.jobs import fault

SCRIPT = """
    import reknit, torch
    from faults import OPTIONS, Faults
    job = reknit.init()
    faults = Faults(job)
    if int(os.environ["REKNIT_WORKER"]) == 3:
        wait_for("step 5")  # It is to be taken without the replacement.
    model = torch.nn.ParameterList(torch.zeros(size, dtype=torch.float64) for size in (1, 1, 50))
    optimizer = torch.optim.SGD([{"params": [model[0]], "lr": 0.1}, {"params": [model[1]], "lr": 0.5}])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    job.track(model=model, optimizer=optimizer, scheduler=scheduler)
    rule = getattr(reknit, OPTIONS["rule"])(2, warmup_steps=3, warmup_from=OPTIONS["warmup_from"])
    steps = job.steps(range(50), micro_batches_per_worker=2, micro_batch_size=2, epochs=5, lr_scaling=rule)
    for step in faults.steps(steps):
        for indices in step:
            step.backward(model[0].sum() + model[1].sum() + model[2][indices].mean())
        before = [model[0].item(), model[1].item()]
        optimizer.step()
        scheduler.step()
        updates = [before[0] - model[0].item(), before[1] - model[1].item()]
        uses = (model[2].grad * step.samples).round().tolist()
        faults.write_row(step, updates=updates, uses=uses, epoch=step.epoch, ends_epoch=step.ends_epoch)
        if step.number == 5:
            mark("step 5")
"""


@pytest.mark.parametrize(
    ("rule", "warmup_from", "target"),
    [
        ("LinearScaling", "previous", lambda size: size / 2),
        pytest.param("SqrtScaling", "base", lambda size: math.sqrt(size / 2), marks=pytest.mark.soak),
    ],
)
def test_through_a_kill_a_join_and_a_resume(run, rule, warmup_from, target):
    options = {"rule": rule, "warmup_from": warmup_from}
    faults = [fault("kill", "reduce", 5, worker=1), fault("kill", "reduce", 13, rank=0)]
    run(SCRIPT, 3, "--max-restarts 1", faults, **options).end_with(137)
    job = run(SCRIPT, 1, **options).succeed()

    sizes, updates = job.by_step("world_size"), job.by_step("updates")
    assert [sizes[step] for step in (4, 5, 12, 13, 14)] == [3, 2, 3, 2, 1]
    factor = start = 1.0
    for step, size in sizes.items():
        if size != sizes.get(step - 1):
            start, resized_at = factor if warmup_from == "previous" else 1.0, step
        factor = start + (target(size) - start) * min(1, (step - resized_at + 1) / 3)
        assert updates[step] == pytest.approx([rate * 0.9 ** (step - 1) * factor for rate in (0.1, 0.5)], rel=1e-9)

    uses, epochs, ends = job.by_step("uses"), job.by_step("epoch"), job.by_step("ends_epoch")
    assert all(sum(uses[step]) == 4 * sizes[step] for step in uses if not ends[step])
    for epoch in range(5):
        in_epoch = [uses[step] for step in uses if epochs[step] == epoch]
        assert [sum(times) for times in zip(*in_epoch, strict=True)] == [1] * 50
