"""What NCCL can do to a job: fail to start, differ between releases of torch, and deliver bytes that nobody sent."""

import re
from datetime import timedelta

import pytest
import torch
from support.devices import on_the_stand_in
from support.jobs import fault

from reknit.training.comm import nccl


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="this build of torch has no NCCL")
def test_a_real_build_has_the_private_names_that_we_use(device):
    """A CUDA build of torch imports without a GPU, and its docstrings have the signatures."""
    kind, options = torch.distributed.ProcessGroupNCCL, nccl.make_options(timedelta(seconds=7))
    assert (options.config.blocking, options._timeout.seconds) == (0, 7)
    assert nccl.is_nccl2() == (torch.__version__ >= "2.16")
    overloads = {
        "__init__": "store rank size options" + " device_id" * nccl.is_nccl2(),
        "allreduce": "tensors",
        "broadcast": "tensor root",
        "alltoall_base": "output input output_split_sizes input_split_sizes",
        "_allgather_base": "output input",
        "eager_connect_single_device": "arg0",
        "abort": "",
    } | ({"set_timeout": "timeout"} if nccl.is_nccl2() else {})
    for name, wanted in overloads.items():
        signatures = re.findall(rf"{name}\(self: (.*)", getattr(kind, name).__doc__)
        found = [re.findall(r", (\w+): ", signature)[: len(wanted.split())] for signature in signatures]
        assert wanted.split() in found, name


@on_the_stand_in
def test_the_backend_of_the_newest_torch_heals_with_its_ranks_on_any_gpus(run, undisturbed_run):
    """After the kill, ranks no longer match GPUs. A slow step must also outlast the timeout for connecting."""
    run.environment |= {"FAKE_NCCL2": "1", "TORCH_NCCL_NONBLOCKING_TIMEOUT": "3"}
    slow = "import fake_nccl, time; delays_s = [4]; fake_nccl.hooks.call = lambda kind: "
    slow += "WORKER == 2 and faults.step == 2 and delays_s and time.sleep(delays_s.pop())"
    job = run("gpu_trainee", 3, "", [fault("kill", "forward", 4, worker=0)], **{"after init": slow}).succeed()
    assert job.failures() == [("killed", 0)]
    assert max(row["communicators"] for row in job.rows()) == 3, "at the start, after the kill and at the join"
    assert job.result == undisturbed_run("gpu_trainee").result


CANNOT_START = """
import fake_nccl
def fail():
    raise torch.distributed.DistBackendError("NCCL error\\nLast error:\\nnvmlDeviceGetHandleByIndex(3) failed")
if WORKER >= {first}:
    fake_nccl.hooks.connect = fail
"""


@on_the_stand_in
def test_a_replacement_in_which_nccl_cannot_start_fails_alone_and_no_gpu_is_blamed(run, undisturbed_run):
    options = {"after init": CANNOT_START.format(first=3)}
    job = run("gpu_trainee", 3, "", [fault("kill", "forward", 4, worker=2)], **options).succeed()
    assert job.failures()[:4] == [("killed", 2), ("raised", 3), ("raised", 4), ("raised", 5)]
    assert "NCCL cannot start on this machine" in job.stderr and "nvmlDeviceGetHandleByIndex(3)" in job.stderr
    assert max(row["communicators"] for row in job.rows()) == 2, "the members regroup only after the kill"
    assert all(event["seconds"] and "GPU" not in event["message"] for event in job.events("slot_retired"))
    assert job.result == undisturbed_run("gpu_trainee").result


@on_the_stand_in
def test_a_job_in_which_nccl_cannot_start_says_so_unless_it_needs_none(run):
    options = {"after init": CANNOT_START.format(first=0)}
    assert "NCCL cannot start on this machine" in run("gpu_trainee", 2, **options).end_with(1).stderr
    assert "NCCL" not in run("gpu_trainee", 1, "--run-dir alone", **options).succeed().stderr


@on_the_stand_in
@pytest.mark.parametrize(("given", "used"), [(None, "lo"), ("eth1", "eth1")])
def test_on_one_machine_nccl_listens_on_loopback_unless_told_otherwise(launch, given, used):
    job = launch("--nproc-per-node 1", "print(os.environ['NCCL_SOCKET_IFNAME'])", env={"NCCL_SOCKET_IFNAME": given})
    assert job.succeed().stdout.split()[-1] == used


@on_the_stand_in
@pytest.mark.parametrize(
    ("shard", "tear"),
    [
        (None, {"inside": "copy_state", "kind": "broadcast", "late": 4}),
        ("optimizer", {"inside": "move_shards", "kind": "all_to_all", "late": 4}),
        # The last block's gather, after which a micro-batch has its result.
        ("model", {"inside": "evaluate", "kind": "all_gather", "number": 4, "late": 0}),
    ],
    ids=["a join", "moving shards", "an evaluation"],
)
def test_stale_bytes_from_a_peers_abort_are_not_kept(run, undisturbed_run, shard, tear):
    expected = undisturbed_run("sharded", steps=8)
    faults = [fault("kill", "forward", 2, worker=3), fault("kill", "torn collective", worker=1)]
    job = run("sharded", 4, "", faults, shard=shard, copies=3, steps=8, tear=tear).succeed()
    assert (run.folder / "got stale bytes").exists()
    assert job.failures() == [("killed", 3), ("killed", 1)]
    assert not job.events("resumed") and not job.warnings
    assert job.result == expected.result and job.by_step("seen") == expected.by_step("seen")


LONE_NCCL = """
import torch, fake_cuda, fake_nccl
from reknit.training.comm import nccl
backend = nccl.Nccl(torch.distributed.HashStore(), 0, 1, torch.device("cuda:0"), uses_all_to_all=False)
backend.connect()
def finish_a_sum():
    work = backend.start(lambda group: group.allreduce([torch.ones(3, device="cuda")]))
    try:
        while not backend.poll(work):
            pass
    finally:
        backend.close([])  # As a worker does, or the aborting thread may outlive the interpreter.
finish_a_sum()
"""


@on_the_stand_in
@pytest.mark.parametrize(
    ("trouble", "error"),
    [
        # The abort comes while torch is being asked, and ends the kernel with garbage.
        ("fake_nccl._Work.is_completed = lambda _: backend.abort() or True", "RuntimeError: aborted"),
        # torch calls a failed collective complete, although its kernel never ends.
        ("fake_nccl._Work.is_completed = lambda _: True; fake_cuda.hung.set()", "a NCCL collective has failed"),
        ("fake_nccl.hooks.abort = idle; backend.abort(); backend.close([])", "NCCL did not abort"),
    ],
    ids=["garbage", "failure", "endless abort"],
)
def test_nccl_gives_no_sum_that_it_cannot_vouch_for(run, trouble, error):
    script = f"{LONE_NCCL}nccl._CATCH_UP_S = nccl.ABORT_DEADLINE_S = 1\n{trouble}\nfinish_a_sum()"
    assert error in run.alone(script).end_with(1).stderr
