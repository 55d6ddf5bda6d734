"""What is particular to GPUs. The tests of faults that any device can have are marked `on_every_device` elsewhere."""

import re
import signal

import pytest
import torch
from support.devices import on_gpus, on_the_stand_in
from support.jobs import fault

import reknit

GRADIENT_BYTES = 4 * 372_601
STATE_BYTES = 3 * GRADIENT_BYTES


@pytest.fixture
def expected(undisturbed_run):
    return undisturbed_run("gpu_trainee").result


def messages(job, kind):
    return [event["message"] for event in job.events(kind)]


@on_gpus
def test_nccl_is_made_once_for_a_job_whose_members_do_not_change(run, expected):
    job = run("gpu_trainee", 3, init={"checkpoint_every": 7}).succeed()
    assert re.findall(r"made (\d+) communicators", job.stdout) == ["1"] * 3
    assert [event["step"] for event in job.events("checkpoint")] == [7, 14, 20]
    assert job.result == expected


@on_gpus
def test_a_sticky_error_costs_one_worker_which_dies_of_its_true_cause(run, expected):
    faults = [fault("assert", "wait", 4, lead=True), fault("assert", "forward", 10, rank=2)]
    job = run("gpu_trainee", 3, "", faults).succeed()
    assert [cause for cause, _ in job.failures()] == ["raised"] * 2
    assert all("device-side assert" in event["detail"] for event in job.events("worker_lost"))
    assert not job.events("slot_retired"), "an assert is the script's doing"
    assert job.result == expected


@on_gpus
@pytest.mark.parametrize(("exact", "point"), [(False, "forward"), (True, "exchanged")])
def test_a_death_in_a_groups_first_step_does_not_wait_for_nccls_timeout(run, exact, point):
    run.environment["TORCH_NCCL_NONBLOCKING_TIMEOUT"] = "600"  # Longer than a test may take.
    job = run("gpu_trainee", 3, "", [fault("kill", point, 1, worker=1, after_s=1)], exact=exact).succeed()
    assert job.failures() == [("killed", 1)]


@on_gpus
def test_a_hang_is_found_while_the_peers_wait_for_their_gpus(run):
    flags, faults = f"--step-timeout {3 * run.device.slowness}", [fault("hang", "forward", 4, worker=1)]
    job = run("gpu_trainee", 3, flags, faults, exact=False, synchronize=True).succeed()
    assert job.failures() == [("stuck", 1)]
    assert "hang_in_user_code" in job.stderr


@on_gpus
@pytest.mark.parametrize("minimum", [1, 3], ids=["between steps", "at the inner loop"])
def test_state_goes_from_gpu_to_gpu_in_little_extra_memory(run, expected, minimum):
    job = run("gpu_trainee", 3, f"--min-workers {minimum}", [fault("kill", "forward", 4, worker=1)]).succeed()
    first = next(row for row in job.rows() if row["worker"] == 3)
    assert 0 < first["state over gloo"] < STATE_BYTES / 100
    assert first["arrival"] < STATE_BYTES / 2
    assert {tuple(row["devices"]) for row in job.rows()} == {("cuda",)}
    assert job.result == expected


@on_gpus
def test_a_resume_puts_each_tensor_back_on_the_gpu(run, expected):
    job = run("gpu_trainee", 2, "", [fault("await a signal", "after step", 3, lead=True)])
    job.await_step(3)
    job.signal(signal.SIGTERM)
    job.end_with(143)
    job = run("gpu_trainee", 3).succeed()
    assert job.events("resumed") and job.result == expected
    assert {tuple(row["devices"]) for row in job.rows()} == {("cuda",)}


@on_gpus
def test_exact_mode_needs_no_more_memory_after_a_failure(run, expected):
    faults = [fault("kill", "forward", step, worker=worker) for step, worker in ((5, 1), (10, 2), (15, 3))]
    faults.append(fault("hang", "before loop", repeat=True, **{"from": 4}))
    job = run("gpu_trainee", 4, "", faults, heal_until=0).succeed()
    peaks = {row["world_size"]: row["peak"] for row in job.rows() if row["worker"] == 0}
    assert list(peaks) == [4, 3, 2, 1]
    assert max(peaks.values()) < peaks[4] + GRADIENT_BYTES / 4
    assert job.result == expected


@on_gpus
def test_gloo_carries_tensors_on_a_gpu_too(run, expected):
    job = run("gpu_trainee", 3, "--backend gloo", [fault("kill", "forward", 4, lead=True)]).succeed()
    assert {row["communicators"] for row in job.rows()} == {0}
    assert job.result == expected


@on_gpus
def test_exact_mode_notices_settings_that_would_change_the_bits(run):
    code = "torch.backends.cudnn.benchmark = True; torch.use_deterministic_algorithms(True, warn_only=True)"
    options = {"after init": code, "after the loop": "assert not torch.backends.cudnn.benchmark"}
    warnings = re.findall(
        r"reknit: .*(benchmark|use_deterministic)", run.alone("gpu_trainee", **options).succeed().stderr
    )
    assert warnings == ["benchmark", "use_deterministic"]


@on_gpus
def test_a_checkpoints_copy_is_pinned_in_blocks_that_waste_little(run):
    script = """
        import torch
        from reknit.training.checkpoints.staging import StagingMemory
        blocks, empty = [], torch.empty
        def note_block(*size, **options):
            blocks.extend(size if options.get("pin_memory") else ())
            return empty(*size, **options)
        torch.empty = note_block
        state = [torch.randn(66_000, device="cuda") for _ in range(50)]  # Each a little over a power of two.
        state += [torch.randn(3, 5, device="cuda").T.bfloat16(), torch.tensor(7, device="cuda")]
        stage = StagingMemory()
        for _ in range(2):
            copies = stage.copy(state)
            assert all(copy.is_pinned() and copy.untyped_storage().nbytes() == copy.nbytes for copy in copies)
            torch.testing.assert_close(copies, [tensor.cpu() for tensor in state], rtol=0, atol=0, check_stride=True)
        assert all(size.bit_count() == 1 for size in blocks)
        assert sum(blocks) < 1.1 * sum(tensor.nbytes for tensor in state), blocks
    """
    run.alone(script).succeed()


@on_gpus
def test_exact_mode_covers_flash_attention_and_explains_an_operation_that_it_forbids(run):
    script = """
        import torch, reknit
        job = reknit.init(exact=True)
        print("flash", os.environ["FLASH_ATTENTION_DETERMINISTIC"])
        torch.nn.AdaptiveAvgPool2d(2)(torch.ones(1, 5, 5, device=job.device, requires_grad=True)).sum().backward()
    """
    run.environment["FLASH_ATTENTION_DETERMINISTIC"] = "0"
    job = run(script, 1, "--max-restarts 0").end_with(1)
    assert "flash 1" in job.stdout
    assert "exact=True has turned torch's deterministic algorithms on" in job.stderr


BRANCHED = """
import torch, reknit
from faults import OPTIONS
from reknit.training.reduce import buckets
buckets._FIRST_BUCKET_BYTES = buckets._BUCKET_BYTES = 300
job = reknit.init(exact=OPTIONS["exact"])
class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.branch, self.last = (torch.nn.Linear(6, 6) for _ in range(3))
    def forward(self, x):
        main = torch.cuda.current_stream()
        stream = side if OPTIONS["on a side stream"] else main
        x = self.first(x)
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            branch = self.branch(x).tanh()
        x.record_stream(stream)
        x = self.last(x)
        main.wait_stream(stream)
        branch.record_stream(main)
        return x + branch
model, side = torch.nn.Sequential(Block(), Block()).to(job.device), torch.cuda.Stream()
kept = model(torch.ones(1, 6, device=job.device))  # Its graph ties each parameter to a stream before the loop does.
job.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.1)))
if OPTIONS["shard"]:
    del kept
    job.shard(model)
for step in job.steps(torch.randn(64, 6), global_batch_size=16, micro_batch_size=4, max_steps=3):
    for x in step:
        step.backward(model(x).square().mean())
    optimizer.step()
if job.is_lead:
    torch.save(dict(model.state_dict()), "result.pt")
"""


@on_gpus
@pytest.mark.parametrize(
    ("exact", "shard"), [(False, False), (True, False), (True, True)], ids=["plain", "exact", "sharded"]
)
def test_a_branch_on_a_side_stream_gives_the_same_weights(run, exact, shard):
    expected = run.alone(BRANCHED, exact=exact, shard=False, **{"on a side stream": False}).succeed().result
    job = run(BRANCHED, 2, exact=exact, shard=shard, **{"on a side stream": True}).succeed()
    assert not job.failures()
    torch.testing.assert_close(job.result, expected, **{"rtol": 0, "atol": 0} if exact else {})


@on_gpus
def test_a_save_that_training_waits_for_takes_no_second_copy_of_the_state(run):
    code = """
from reknit.training.checkpoints.writer import Writer
write_now = Writer.write_now
def note_memory(writer, **options):
    for entry in (each for each in writer.unwritten.values() if each.stall_s is None):
        weights = entry.main["state"]["model"].values()
        print("saves", entry.id.name, "from pinned memory:", all(each.is_pinned() for each in weights))
    return write_now(writer, **options)
Writer.write_now = note_memory
"""
    options = {"init": {"checkpoint_every": 7, "checkpoint_dir": "saved"}, "after init": code, "best": 15}
    job = run.alone("gpu_trainee", **options).succeed()
    assert re.findall(r"saves (\w+) from pinned memory: (\w+)", job.stdout) == [("best", "True"), ("None", "True")]
    best, last = (reknit.load_checkpoint(run.folder / "saved", name) for name in ("best", None))
    assert (best["state"]["begun"][0], last["state"]["begun"][0]) == (15, 20)


@on_the_stand_in
def test_each_worker_makes_a_context_on_its_own_gpu_alone(run):
    code = "import fake_cuda; assert fake_cuda.contexts() == [job.device.index], fake_cuda.contexts()"
    job = run("gpu_trainee", 3, "", [fault("kill", "forward", 4, worker=1)], **{"after the loop": code}).succeed()
    assert job.failures() == [("killed", 1)] and job.stdout.count("communicators") == 3


@on_the_stand_in
def test_a_gpu_is_retired_at_its_second_error(run, expected):
    faults = [fault("ecc", "wait", 4, worker=0), fault("ecc", "forward", 10, worker=3)]
    job = run("gpu_trainee", 3, "", faults).succeed()
    assert job.failures() == [("raised", 0), ("raised", 3)]
    assert all("uncorrectable ECC error" in message for message in messages(job, "worker_lost"))
    assert [message.partition(": ")[2] for message in messages(job, "slot_retired")] == ["GPU 0 has had 2 errors"]
    assert job.result == expected


@on_the_stand_in
@pytest.mark.parametrize(("switch", "cause"), [("miscomputes", "got a matrix product wrong"), ("error", "ECC error")])
def test_a_gpu_that_fails_its_check_gets_no_worker_again(run, expected, switch, cause):
    run.environment["CUDA_VISIBLE_DEVICES"] = "4,GPU-bad,6"
    job = run(
        "gpu_trainee", 3, heal_until=0, **{"on gpu 1": f"import fake_cuda; fake_cuda.state.{switch} = 1"}
    ).succeed()
    assert job.failures() == [("raised", 1)] and cause in messages(job, "worker_lost")[0]
    assert "GPU GPU-bad failed its check" in job.stderr
    assert len(job.events("worker_started")) == 3
    assert job.result == expected


@pytest.mark.soak
@on_the_stand_in
@pytest.mark.parametrize(("full_for", "retired"), [("WORKER == 1", 0), ("True", 1)], ids=["once", "for good"])
def test_a_gpu_that_is_full_at_its_check_gets_a_second_try(run, expected, full_for, retired):
    job = run("gpu_trainee", 3, **{"on gpu 1": f"import fake_cuda\nif {full_for}: fake_cuda.state.capacity = 1"})
    assert len(job.succeed().failures()) == 1 + retired and "out of memory" in messages(job, "worker_lost")[0]
    assert len(job.events("slot_retired")) == retired
    assert job.result == expected


@on_the_stand_in
@pytest.mark.soak
def test_the_errors_of_workers_that_share_a_gpu_add_up(run, expected):
    run.environment["CUDA_VISIBLE_DEVICES"] = "0,1"
    faults = [fault("ecc", "forward", 4, worker=0), fault("ecc", "forward", 10, worker=2)]
    job = run("gpu_trainee", 4, "--backend nccl", faults).succeed()
    assert "GPU 0 has had 2 errors" in messages(job, "slot_retired")[0]
    assert job.result == expected


@on_the_stand_in
def test_a_gpu_whose_driver_hangs_fails_its_check(run):
    code = """
import time
from reknit.training.process import device_check
device_check._CHECK_TIMEOUT_S, torch.cuda.set_device = 0.1, lambda _: time.sleep(1000)
"""
    job = run("gpu_trainee", 2, heal_until=0, **{"on gpu 1": code}).succeed()
    assert "did not answer" in messages(job, "worker_lost")[0] and job.events("slot_retired")


@on_the_stand_in
@pytest.mark.parametrize("flags", [pytest.param("", marks=pytest.mark.soak), "--lead-rank 1"])
def test_a_worker_whose_nccl_always_fails_is_evicted_and_in_the_end_its_gpu_too(run, expected, flags):
    code = """
import fake_nccl
def fail():
    if fake_nccl.communicators[-1] > 1:  # It passes its start-up check.
        raise RuntimeError("NCCL error: unhandled cuda error")
fake_nccl.hooks.connect = fail
"""
    job = run("gpu_trainee", 3, flags, **{"on gpu 1": code}).succeed()
    assert job.failures() == [("evicted", 1), ("evicted", 3)]
    assert all("unhandled cuda error" in message for message in messages(job, "worker_lost"))
    assert "GPU 1 has had 2 errors" in messages(job, "slot_retired")[0]
    assert job.result == expected


@pytest.mark.soak
@on_the_stand_in
def test_a_gpu_that_hangs_is_found_while_every_member_waits_for_its_own(run):
    options = {"exact": False, "synchronize": True, "after init": "reknit.training.comm.nccl.ABORT_DEADLINE_S = 1"}
    job = run("gpu_trainee", 3, "--step-timeout 3", [fault("stall", "last forward", 4, worker=1)], **options).succeed()
    assert [worker for _, worker in job.failures()] == [1]


@on_the_stand_in
@pytest.mark.soak
def test_a_healthy_member_that_alone_waits_for_its_gpu_is_not_taken_for_stuck(run):
    options = {"exact": False, "synchronize": [0], "after init": "reknit.training.comm.nccl.ABORT_DEADLINE_S = 1"}
    faults = [fault("stall", "last forward", step, worker=worker) for step, worker in ((4, 1), (10, 3))]
    job = run("gpu_trainee", 3, "--step-timeout 3", faults, **options).succeed()
    assert [worker for _, worker in job.failures()] == [1, 3]
    assert "NCCL did not abort" in messages(job, "worker_lost")[0]
    assert "GPU 1 has had 2 errors" in messages(job, "slot_retired")[0]


@on_gpus
@pytest.mark.soak
def test_a_hang_after_the_last_backward_pass_is_found(run):
    flags, faults = f"--step-timeout {3 * run.device.slowness}", [fault("hang", "last backward", 4, worker=1)]
    job = run("gpu_trainee", 3, flags, faults, exact=False).succeed()
    assert job.failures() == [("stuck", 1)] and "hang_in_user_code" in job.stderr


@on_the_stand_in
@pytest.mark.soak
def test_a_worker_whose_nccl_fails_is_charged_even_if_its_peers_time_out_during_its_abort(run, expected):
    code = """
import fake_nccl, time
def fail():
    if fake_nccl.communicators[-1] > 1:  # It passes its start-up check.
        raise RuntimeError("NCCL error: unhandled cuda error")
if WORKER == 1:
    fake_nccl.hooks.connect, fake_nccl.hooks.abort = fail, lambda: time.sleep(3 * (fake_nccl.communicators[-1] > 1))
"""
    run.environment["TORCH_NCCL_NONBLOCKING_TIMEOUT"] = "2"
    job = run("gpu_trainee", 3, **{"on gpu 1": code}).succeed()
    assert job.failures() == [("evicted", 1)] and "unhandled cuda error" in messages(job, "worker_lost")[0]
    assert job.result == expected


@pytest.mark.soak
@on_the_stand_in
def test_an_abort_waits_for_the_call_that_is_under_way(run):
    code = """
import fake_nccl, time
delays_s = [2]
fake_nccl.hooks.call = lambda kind: WORKER == 0 and faults.step == 4 and delays_s and time.sleep(delays_s.pop())
"""
    faults = [fault("kill", "forward", 4, worker=1, after_s=1)]
    assert run("gpu_trainee", 2, "", faults, exact=False, **{"after init": code}).succeed().failures() == [
        ("killed", 1)
    ]


@pytest.mark.soak
@on_the_stand_in
def test_the_heart_beats_through_a_slow_abort(run):
    code = "import fake_nccl, time; fake_nccl.hooks.abort = lambda: time.sleep(3 * (faults.step == 4))"
    faults = [fault("kill", "exchanged", 4, worker=1, after_s=0.5)]
    job = run("gpu_trainee", 2, "--heartbeat-timeout 1", faults, **{"after init": code}).succeed()
    assert job.failures() == [("killed", 1)]


@pytest.mark.soak
@on_the_stand_in
def test_a_thread_that_a_death_has_stranded_in_nccl_does_not_hold_up_the_exit(run):
    dies = """
import fake_nccl, time
fake_nccl.hooks.connect = lambda: WORKER == 1 and fake_nccl.communicators[-1] > 1 and (time.sleep(1), os.abort())
"""
    waits_for_ever = (
        "reknit.training.comm.teardown._EXIT_WAIT_S = 500"  # Less than NCCL's timeout, and more than a test's.
    )
    run.environment["TORCH_NCCL_NONBLOCKING_TIMEOUT"] = "600"
    job = run("gpu_trainee", 2, **{"on gpu 1": dies, "after init": waits_for_ever}).succeed()
    assert job.failures() == [("killed", 1)]


@pytest.mark.soak
@on_the_stand_in
def test_a_job_that_would_not_fit_at_its_minimum_is_told_at_its_start(run):
    peak = max(row["peak"] for row in run("gpu_trainee", 4, "--min-workers 4 --run-dir a").succeed().rows())
    limit = {"after init": f"import fake_cuda; fake_cuda.state.capacity = {peak + GRADIENT_BYTES // 2}"}
    run("gpu_trainee", 4, "--min-workers 4 --run-dir b", **limit).succeed()
    job = run("gpu_trainee", 4, "--min-workers 2 --run-dir c", **limit)
    job.end_with(1)
    assert "still fits with --min-workers 2" in job.stderr
    assert all(event["step"] <= 2 for event in job.events("worker_lost"))


@on_the_stand_in
@pytest.mark.soak
def test_without_nvidia_smi_torch_is_asked(run):
    run.environment |= {"CUDA_VISIBLE_DEVICES": None, "PATH": ""}
    job = run("gpu_trainee", 4, "--nproc-per-node auto").succeed()
    assert set(job.by_step("world_size").values()) == {4}


@on_the_stand_in
def test_nccl_ranks_share_a_gpu_on_request(run, expected):
    run.environment["CUDA_VISIBLE_DEVICES"] = "0"
    job = run("gpu_trainee", 3, "--backend nccl", [fault("kill", "forward", 4, worker=1)]).succeed()
    assert min(row["communicators"] for row in job.rows()) == 1
    assert job.result == expected
