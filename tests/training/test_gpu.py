"""`make test-gpu`. These use whatever GPUs are present."""

import os

import pytest
import torch
from training.jobs import fault
from training.test_group import links

from reknit.training.group import Group, GroupBroken
from reknit.training.staging import Stage

GPUS = torch.cuda.device_count()

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="there is no GPU")]

SCRIPT = """
    import reknit, torch
    from faults import OPTIONS, Faults
    from torch import nn
    job = reknit.init(exact=OPTIONS["exact"])
    faults = Faults(job)
    assert job.device.type == "cuda"
    data = torch.utils.data.TensorDataset(torch.randn(200, 16), torch.randn(200, 1))
    model = nn.Sequential(nn.Linear(16, 600), nn.BatchNorm1d(600), nn.Dropout(), nn.Linear(600, 600), nn.Linear(600, 1))
    optimizer = torch.optim.SGD(model.to(job.device).parameters(), 1e-3, 0.9)
    scaler = torch.amp.GradScaler(init_scale=8)
    job.track(model=model, optimizer=optimizer, scaler=scaler)
    for step in faults.steps(job.steps(data, global_batch_size=40, micro_batch_size=8, epochs=8, num_workers=1)):
        for x, y in step:
            step.backward(nn.functional.mse_loss(model(x), y), scaler=scaler)
            faults.at("backward")
        scaler.step(optimizer)
        scaler.update()
    if job.is_lead:
        torch.save(model.state_dict(), "result.pt")
"""


@pytest.fixture(autouse=True)
def visible_gpus(run):
    run.environment["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES")


def test_nccl_is_aborted_and_made_again_at_world_size_1():
    device = torch.device("cuda", 0)
    for _ in range(3):
        (link,) = links(1, backend="nccl")
        group, tensor = Group(link, link.order, device), torch.ones(1000, device=device)
        group.connect()
        group.all_reduce(tensor)
        assert [on_nccl for _, on_nccl in group._works] == [True]
        group.wait()
        assert tensor.sum().item() == 1000
        group.all_reduce(tensor)
        group.abort()
        with pytest.raises(GroupBroken):
            group.wait()
        group.close()


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    "backend",
    ["gloo", pytest.param("nccl", marks=pytest.mark.skipif(GPUS < 2, reason="NCCL needs a GPU for each worker"))],
)
def test_healing_on_gpus(run, backend, exact):
    expected = run.alone(SCRIPT, exact=exact).succeed().result
    faults = [fault("kill", "backward", 5, rank=0), fault("freeze", "reduce", 20, rank=1)]
    job = run(SCRIPT, 2, f"--backend {backend} --heartbeat-timeout 5", faults, exact=exact).succeed()
    torch.testing.assert_close(job.result, expected, rtol=0 if exact else 1e-3, atol=0 if exact else 1e-4)


def test_a_checkpoints_copy_is_pinned():
    original = torch.randn(100, device="cuda")
    copy = Stage().copy({"tensor": original})["tensor"]
    assert copy.is_pinned() and torch.equal(copy, original.cpu())
