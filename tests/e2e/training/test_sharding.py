"""Sharded jobs with real faults, each against an unsharded run of the same script under plain Python."""

import json
import re
import sys
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file
from support.devices import on_every_device_at_length, on_the_stand_in
from support.jobs import Jobs, fault
from support.launching import Launcher, untagged
from support.manual import copy_scripts

import reknit
from reknit import cli

levels = pytest.mark.parametrize("shard", ["optimizer", "model"])
levels_at_length = pytest.mark.parametrize("shard", [pytest.param("optimizer", marks=pytest.mark.soak), "model"])
POINTS = {
    "optimizer": ["forward", "commit", "committed", "updated", "share", "reshard"],
    "model": ["gather", "all-reduce", "backward", "deliver", "committed", "updated", "share", "reshard"],
}


@pytest.fixture
def alone(device, undisturbed_runs, tmp_path_factory):
    def find(**options):
        if (key := ("sharded", device.name, json.dumps(options))) not in undisturbed_runs:
            with closing(Launcher(tmp_path_factory.mktemp("undisturbed"), device)) as launcher:
                undisturbed_runs[key] = Jobs(launcher).alone("sharded", **options).succeed()
        return undisturbed_runs[key]

    return find


def assert_same(job, expected):
    assert job.result == expected.result
    assert job.by_step("seen") == expected.by_step("seen")


def stop_at(run, workers, step, **options):
    job = run("sharded", workers, "", [fault("await a pause", "before step", step, lead=True)], **options)
    job.marks("fired0")
    assert cli.main(["stop", str(job.folder / "run")]) == 0
    return job.succeed()


@on_every_device_at_length
@levels
def test_a_worker_is_lost_at_every_point_and_no_checkpoint_is_read(run, alone, shard):
    faults = [fault("kill", point, 2 + 3 * at, rank=at % 3) for at, point in enumerate(POINTS[shard][:-1])]
    # As the shards move to the first replacement.
    faults += [fault("kill", "reshard", worker=4), fault("kill", "evaluate", 25, lead=True)]
    job = run("sharded", 4, "", faults, shard=shard).succeed()
    assert [cause for cause, _ in job.failures()] == ["killed"] * len(faults)
    assert not job.events("resumed") and not job.warnings
    assert len(job.events("sharded")) == 1
    assert_same(job, alone())


@on_every_device_at_length
@levels_at_length
@pytest.mark.parametrize(
    "options",
    [{"muon": True, "recompute": True}, pytest.param({"scaler": True, "fused": True}, marks=pytest.mark.soak)],
    ids=["muon", "scaler"],
)
def test_other_optimizers_heal_and_a_joiner_gets_state_from_the_middle_of_a_step(run, alone, shard, options):
    """Below its minimum, the job waits for the replacement at the inner loop, after that step's evaluation."""
    faults = [fault("kill", "forward", 5, rank=1), fault("kill", "updated", 8, lead=True)]
    job = run("sharded", 3, "--min-workers 3", faults, shard=shard, steps=12, **options).succeed()
    assert not job.events("resumed")
    assert_same(job, alone(steps=12, **options))


@pytest.mark.soak
def test_a_llama_from_the_meta_device_in_bfloat16_has_the_bits_of_one_worker(run, alone):
    options = {"shard": "model", "llama": True, "meta": True, "bfloat16": True, "steps": 12}
    flags = "--preload transformers.models.llama.modeling_llama"
    job = run("sharded", 3, flags, [fault("kill", "gather", 4, lead=True)], **options).succeed()
    assert not job.warnings
    assert_same(job, alone(**options))


@levels_at_length
def test_outside_exact_mode_the_result_is_close(run, alone, shard):
    job = run("sharded", 3, "", [fault("kill", "forward", 4, rank=2)], shard=shard, exact=False, steps=12).succeed()
    assert job.result["loss"] == pytest.approx(alone(steps=12).result["loss"], rel=1e-4)


@levels_at_length
def test_all_but_one_worker_leave_at_once_with_the_only_copies_and_nothing_is_lost(run, alone, shard):
    faults = [fault("term", "before step", 4, rank=rank, together=True) for rank in range(3)]
    job = run("sharded", 4, "", faults, shard=shard, copies=1, steps=12).succeed()
    assert not job.events("resumed") and not job.failures()
    assert_same(job, alone(steps=12))


@levels_at_length
def test_when_every_owner_is_killed_the_job_says_so_and_resumes(run, alone, shard):
    faults = [fault("kill", "save part", rank=3)]  # In the background, at no certain step.
    faults += [fault("kill", "before step", 10, rank=rank, together=True) for rank in range(3)]
    job = run("sharded", 4, "", faults, shard=shard, steps=12, init={"checkpoint_every": 4}).succeed()
    assert re.search(r"every owner of \d+ of the sharded parameters was lost", job.stderr)
    (resumed,) = job.events("resumed")
    assert 4 <= resumed["step"] < 10
    assert_same(job, alone(steps=12))
    assert not list(job.folder.glob("run/checkpoints/*.partial"))


def test_a_checkpoint_opens_at_any_size_sharded_or_not(run, alone, tmp_path):
    expected, init = alone(), {"keep_checkpoints": 1, "checkpoint_every": 2}
    stop_at(run, 2, 4, init=init)
    stop_at(run, 4, 9, shard="model", best=7, init=init)
    folder = run.folder / "run/checkpoints"
    assert len(list(folder.glob("step-*.part"))) == len(list(folder.glob("best.*.part"))) == 4
    assert cli.main(["checkpoint", "export", str(folder), str(tmp_path / "best.safetensors"), "--name", "best"]) == 0
    best = reknit.load_checkpoint(folder, "best")
    torch.testing.assert_close(load_file(tmp_path / "best.safetensors"), dict(best["model"]), rtol=0, atol=0)
    assert best["optimizer"]["state"][0]["step"] == 7
    stop_at(run, 3, 17, shard="optimizer", init=init)
    assert_same(run.alone("sharded", init=init | {"checkpoint_dir": str(folder)}).succeed(), expected)
    assert not list(folder.glob("step-*.part"))


@pytest.mark.soak
def test_a_damaged_part_makes_the_job_fall_back(run, alone):
    options = {"shard": "model", "steps": 12, "init": {"checkpoint_every": 3}}
    stop_at(run, 3, 8, **options)
    part = max(run.folder.glob("run/checkpoints/*.part"))
    part.write_bytes(part.read_bytes().replace(b"state", b"stale", 1))
    job = run("sharded", 2, **options).succeed()
    assert f"its part {part.name}: it does not match its checksum. Falling back to step 6" in job.stderr
    assert_same(job, alone(steps=12))


def test_owners_that_differ_are_found(run):
    script = """
        import torch, reknit
        job = reknit.init(checkpoint_every=1)
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
        job.track(model=model, optimizer=(optimizer := torch.optim.Adam(model.parameters())))
        job.shard(model)
        for step in job.steps(torch.ones(64, 4), global_batch_size=8, micro_batch_size=2, max_steps=6):
            for x in step:
                step.backward(model(x).sum())
            optimizer.param_groups[0]["lr"] = 0.1 if job.is_lead else 0.2
            optimizer.step()
    """
    job = run(script, 3).end_with(1)
    assert re.search(
        r"the shard of model\.\d.* differs between its owners.*\['lr'\], which may be the cause", job.stderr
    )
    assert not list(job.folder.glob("run/checkpoints/*.pt"))


def test_members_that_enter_different_blocks_are_told_so(run):
    script = """
        import torch, reknit
        class Model(torch.nn.Sequential):
            def forward(self, x):
                return self[2](self[int(x[0, 0]) % 2](x))
        job, model = reknit.init(), Model(*(torch.nn.Linear(1, 1) for _ in range(3)))
        job.track(model=model)
        job.shard(model)
        data = torch.arange(8.0)[:, None]
        for step in job.steps(data, global_batch_size=2, micro_batch_size=1, shuffle=False, epochs=1):
            for x in step:
                step.backward(model(x).sum())
    """
    assert "worker 0 needs the weights of 0 while worker 1 needs the weights of 1" in run(script, 2).end_with(1).stderr


def test_with_too_few_workers_for_its_memory_the_job_saves_and_waits(run, alone):
    options = {"shard": "model", "memory": 115_000, "steps": 12}
    faults = [fault("kill", "forward", 4, rank=1), fault("await a checkpoint", "before loop", worker=3)]
    job = run("sharded", 3, "", faults, **options).succeed()
    assert "It fits on 3 workers; with fewer, the job saves and waits" in job.stderr
    assert "2 workers present, 3 needed for the sharded state to fit in memory" in job.stderr
    assert [event["step"] for event in job.events("checkpoint")] == [3, 12]
    assert set(job.by_step("world_size").values()) == {3}
    assert_same(job, alone(steps=12))


@pytest.mark.soak
def test_the_guide_learns_alike_on_three_workers_and_alone(launch):
    (script,) = copy_scripts(launch, "docs/how-to/shard-a-large-model.md")
    job = launch("--nproc-per-node 3 --start-method forkserver --run-dir runs/a", script).succeed()
    scores = launch.start(sys.executable, script).succeed().stdout.split()
    assert untagged(job.stdout) == sorted(scores) and float(scores[-1]) > 0.9
    assert (
        cli.main(["checkpoint", "export", str(launch.folder / "runs/a"), str(launch.folder / "model.safetensors")]) == 0
    )
    assert len(load_file(launch.folder / "model.safetensors")) == 12


def test_an_evaluation_that_catches_every_error_is_still_redone(run):
    script = """
        import contextlib, torch, reknit
        from faults import Faults
        job, model = reknit.init(), torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
        faults, data = Faults(job), torch.ones(6, 1)
        expected = model(data).detach()
        job.track(model=model)
        job.shard(model)
        def careless(x):
            faults.at("evaluate")
            with contextlib.suppress(BaseException):
                return model(x)
            return x
        for step in job.steps(data, global_batch_size=3, micro_batch_size=1, max_steps=1):
            list(step)
            torch.testing.assert_close(job.predict(data, careless, micro_batch_size=1), expected)
    """
    job = run(script, 3, "", [fault("kill", "evaluate", rank=1)]).succeed()
    assert len(job.failures()) == 1


@on_the_stand_in
@pytest.mark.soak
def test_a_sharded_model_takes_no_more_of_the_device_than_the_job_expects(run):
    script = """
        import fake_cuda, torch, reknit
        job = reknit.init()
        with torch.device("meta"):
            model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(24)))
        job.track(model=model, optimizer=(optimizer := torch.optim.AdamW(model.parameters(), foreach=False)))
        job.shard(model, copies=1)
        for step in job.steps(torch.ones(8, 1024), global_batch_size=8, micro_batch_size=1, max_steps=2):
            for x in step:
                step.backward(model(x).sum())
            optimizer.step()
        print("peak", fake_cuda.state.peak / sum(each.nbytes for each in model.parameters()))
    """
    peaks = list(map(float, re.findall(r"peak (\S+)", run(script, 4).succeed().stdout)))
    # In sizes of the model: a quarter of the weights, gradients, two moments and two slices, and 64 MiB under way.
    assert len(peaks) == 4 and all(1 < peak < 6 / 4 + 64 / 96 for peak in peaks), peaks
