"""`reknit ray` on a real Ray cluster."""

import hashlib
import json
import re
import shlex
import shutil
import signal
import sys
from collections import Counter
from contextlib import closing, suppress

import psutil
import pytest
from safetensors.numpy import load_file
from support.launching import until
from support.machines import HEAL, Reference
from support.manual import blocks
from support.ray_cluster import RAY, RayCluster
from support.servers import wait_until

REKNIT = (sys.executable, "-m", "reknit")
STEP = r"step (\d+) (\d+) \d+ (\w{16})\n"
FLAGS = ("--heartbeat-timeout", 3, "--rdzv-conf", "last_call_timeout=0", "--run-dir", "run")


@pytest.fixture
def ray(launch):
    shutil.copy(HEAL, launch.folder / "train.py")
    with closing(RayCluster(launch)) as cluster:
        yield cluster


def steps(job):
    return [(int(step), int(size), weights) for step, size, weights in re.findall(STEP, job.stdout)]


def waits(job, condition):
    wait_until(lambda: condition() or job.process.poll() is not None, lambda: job.stdout[-2000:] + job.stderr)
    assert condition(), job.stdout[-2000:] + job.stderr


def trains(job, world_size):
    before = len(steps(job))
    waits(job, lambda: [size for _, size, _ in steps(job)[before:][-9:]] == [world_size] * 9)


def assert_undisturbed(folder, *jobs):
    trained = [step for job in jobs for step in steps(job)]
    assert {step for step, _, _ in trained} == set(range(1, max(trained)[0] + 1))
    (folder / "elsewhere").mkdir()
    with closing(Reference(folder / "elsewhere")) as reference:
        assert [step for step, _, weights in trained if weights != reference.weights(step)] == []


def of_reknit(ray):
    """The supervisors, the workers and the actors that run on any machine."""
    found = []
    for process in ray.processes():
        with suppress(psutil.Error):
            if re.search(r"-m reknit|train\.py|ray::Node", " ".join(process.cmdline())):
                found.append(process)
    return found


def status(launch, run="run"):
    return json.loads(launch.start(*REKNIT, "status", run, "--json").succeed().stdout)


def test_a_job_heals_when_ray_loses_a_machine_drains_one_and_brings_one(ray, launch):
    ray.start_head()
    first, second = ray.add_machine(cpus=3), ray.add_machine()
    job = ray.start(*REKNIT, "ray", "--nnodes", "1:3", *FLAGS, "train.py")
    trains(job, 2)
    second.end()
    trains(job, 1)
    third = ray.add_machine()
    trains(job, 2)
    ray.drain(first)
    trains(job, 1)
    (launch.folder / "finish").touch()
    job.succeed()

    assert {size for _, size, _ in steps(job)} == {1, 2}, "the large machine ran two nodes"
    assert_undisturbed(launch.folder, job)
    lines = Counter(re.findall(r"(?m)^reknit.*", job.stderr))
    assert lines[f"reknit: Ray is draining node {first.name}"] == lines[f"reknit: Ray has lost node {second.name}"] == 1
    assert job.stderr.count("the run folder is") == 1 and "resuming" not in job.stderr
    seen = status(launch)
    assert (seen["state"], seen["faults"], seen["step"]) == ("finished", 1, max(steps(job))[0])
    assert [worker["node"] for worker in seen["workers"]] == [third.name]
    until(lambda: not of_reknit(ray))


@pytest.mark.soak
def test_the_autoscaler_brings_the_machines_and_replaces_a_lost_one(ray, launch):
    head = ray.start_head(autoscaled=3)
    job = ray.start(*REKNIT, "ray", "--nnodes", "1:2", *FLAGS, "train.py")
    trains(job, 2)
    supervisor = next(each for each in head.processes() if each.cmdline()[1:4] == ["-m", "reknit", "run"])
    raylet = next(each for each in supervisor.parents() if each.name() == "raylet")
    for process in [raylet, *raylet.children(recursive=True)]:
        with suppress(psutil.Error):
            process.kill()
    trains(job, 1)
    trains(job, 2)
    (launch.folder / "finish").touch()
    assert_undisturbed(launch.folder, job.succeed())


@pytest.mark.soak
@pytest.mark.parametrize(("nnodes", "stop"), [("1", signal.SIGINT), ("1:2", signal.SIGTERM)])
def test_checkpoints_and_logs_outlast_machines_that_share_no_folder(ray, launch, nnodes, stop):
    (run := launch.folder / "run").mkdir()
    ray.start_head()
    machine = ray.add_machine(own_folder=run)
    job = ray.start(*REKNIT, "ray", "--nnodes", nnodes, *FLAGS, "train.py")
    waits(job, lambda: any(run.glob("checkpoints/step-000000150-*.pt")))
    machine.end()
    machine = ray.add_machine(own_folder=run)
    waits(job, lambda: "resuming" in job.stderr)
    trains(job, 1)
    job.signal(stop)
    assert job.wait() == 128 + stop
    assert int(re.findall(r"resuming from the checkpoint of step (\d+)", job.stderr)[0]) >= 150
    assert (status(launch)["state"], len(list(run.glob("checkpoints/*")))) == ("stopped", 2)

    machine.end()
    ray.add_machine(own_folder=run)
    (launch.folder / "finish").touch()
    resumed = ray.start(*REKNIT, "ray", "--nnodes", nnodes, *FLAGS, "train.py").succeed()
    assert f"resuming from the checkpoint of step {max(steps(job))[0]}\n" in resumed.stderr
    assert_undisturbed(launch.folder, job, resumed)
    assert (status(launch)["state"], status(launch)["step"]) == ("finished", max(steps(resumed))[0])


@pytest.mark.soak
def test_the_manuals_command_is_submitted_and_ray_job_stop_saves(ray, launch):
    ray.start_head(takes_jobs=True)
    ray.add_machine(), ray.add_machine()
    (launch.folder / "train.py").write_text("open('made.txt', 'w').write('made')\n" + HEAL.read_text())
    command = next(each for each in blocks("docs/how-to/run-on-spot-machines.md", "sh") if "ray job submit" in each)
    command = command.replace("--nproc-per-node 8 --heal", "").replace("\\\n", "")
    patient = shlex.quote(json.dumps({"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "60"}}))
    words = shlex.split(command.replace("submit", f"submit --submission-id a --runtime-env-json {patient}"))
    job = ray.start(*words)
    trains(job, 2)
    ray.start(RAY, "job", "stop", "a").succeed()
    job.process.wait(60)
    until(lambda: not of_reknit(ray))
    (run,) = (ray.home / "reknit-runs").iterdir()
    seen = status(launch, run)
    assert seen["state"] == "stopped" and f"step-{max(steps(job))[0]:09d}" in seen["checkpoint"]
    assert {file.name: file.read_text() for file in (run / "files").iterdir()} == {"made.txt": "made"}


@pytest.mark.soak
def test_the_trained_model_outlasts_a_machine_with_a_working_folder_of_its_own(ray, launch):
    (work := launch.folder / "work").mkdir()
    saves = "weights = b''.join(each.detach().numpy().tobytes() for each in model.parameters())\n"
    saves += "os.makedirs('out', exist_ok=True), Path('out/model.bin').write_bytes(weights)"
    (script := launch.folder / "train.py").write_text(HEAL.read_text().replace("10**6", "5") + saves)
    ray.start_head()
    ray.add_machine(own_folder=work)

    def train(folder, run):
        return ray.start(*REKNIT, "ray", "--run-dir", launch.folder / run, script, prefix=("env", "-C", folder))

    job = train(work, "apart").succeed()
    model = (launch.folder / "apart/files/out/model.bin").read_bytes()
    assert hashlib.sha256(model).hexdigest()[:16] == steps(job)[-1][2] and "copied 1 file from" in job.stderr
    assert list(work.iterdir()) == []

    train(launch.folder, "shared").succeed()
    assert (launch.folder / "out/model.bin").read_bytes() == model and not (launch.folder / "shared/files").exists()

    (launch.folder / "blocked").mkdir(), (launch.folder / "blocked/files").touch()
    blocked = train(work, "blocked")
    assert blocked.wait() == 1 and "cannot copy what the script wrote" in blocked.stderr
    (launch.folder / "blocked/files").unlink()
    assert f"Launch again with --run-dir {launch.folder}/blocked," in blocked.stderr
    assert steps(train(work, "blocked").succeed()) == []
    assert (launch.folder / "blocked/files/out/model.bin").read_bytes() == model


@pytest.mark.soak
def test_a_trainers_model_is_copied_from_a_lead_that_lacked_the_first_leads_folder(ray, launch):
    (work := launch.folder / "disk/work").mkdir(parents=True)
    ray.start_head()
    first = ray.add_machine()
    flags = ("--nnodes", "1:2", *FLAGS[:-1], launch.folder / "run", "--heal")
    program = (HEAL.with_name("saving_trainer.py"), launch.folder / "finish")
    job = ray.start(*REKNIT, "ray", *flags, *program, prefix=("env", "-C", work))

    def has_workers(count):
        return [each["state"] for each in status(launch)["workers"]] == ["active"] * count

    waits(job, lambda: "trained" in job.stdout)
    ray.add_machine(own_folder=work.parent)
    waits(job, lambda: has_workers(2))
    ray.drain(first)
    waits(job, lambda: has_workers(1))
    (launch.folder / "finish").touch()
    job.succeed()
    saved = load_file(launch.folder / "run/files/out/model.safetensors")
    assert f"bias {saved['bias'].item()}\n" in job.stdout and not (work / "out/model.safetensors").exists()


@pytest.mark.soak
def test_a_job_ends_as_one_however_it_ends(ray, launch):
    ray.start_head()
    unserved = ray.start(*REKNIT, "ray", "--join-timeout", 1, "train.py")
    assert unserved.wait() == 75 and "Ray has given no machine in 1 s" in unserved.stderr

    ray.add_machine(), ray.add_machine()
    (launch.folder / "bug.py").write_text(HEAL.read_text().replace("    optimizer.step()", "    1 / (5 - step.number)"))
    failed = ray.start(*REKNIT, "ray", "--nnodes", "2:3", "bug.py")
    assert failed.wait() == 1 and failed.stderr.count("Traceback") == 1, failed.stderr

    killed = ray.start(*REKNIT, "ray", "--nnodes", 2, *FLAGS, "train.py")
    trains(killed, 2)
    assert sum("ray::Node" in each.cmdline()[0] for each in of_reknit(ray)) == 2
    killed.end()
    until(lambda: not of_reknit(ray), timeout_s=30)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rdzv-endpoint head:1", "remove --rdzv-endpoint: `reknit ray` finds the machines"),
        ("--nproc-per-node gpu", "--nproc-per-node must be a number"),
        ("--devices 0,1", "Ray chooses the GPUs"),
        ("--heal-conf nonsense=1", "nonsense"),
    ],
)
def test_a_bad_flag_is_refused_before_any_machine_is_asked_for(launch, flags, message):
    job = launch.start(*REKNIT, "ray", *flags.split(), launch.script(""))
    assert job.wait() == 2 and message in job.stderr
