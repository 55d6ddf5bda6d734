"""`make soak`: 2,000 random faults of every kind that a job survives in place, at random moments."""

import json
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
from support.launching import until

from reknit import cli

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

WORKERS, STEP_TIMEOUT_S = 3, 5
WEIGHTS = {"SIGKILL": 30, "two at once": 12, "SIGSEGV": 12, "SIGSTOP": 3, "SIGTERM": 12, "raise": 12, "exit": 6}
WEIGHTS |= {"flip": 3, "odd joiner": 5, "hang": 1, "stopped guard": 1, "cleaned /tmp": 1, "edited script": 1}
CAUSES = {"SIGSTOP": ["frozen"], "SIGTERM": [], "raise": ["raised"], "exit": ["exited"], "hang": ["stuck"]}
CAUSES |= {"flip": ["evicted"], "odd joiner": ["killed", "evicted"], "two at once": ["killed"] * 2}

SCRIPT = """
    import hashlib, reknit, torch
    from faults import ACTIONS, OPTIONS
    from torch import nn
    job = reknit.init(exact=True, verify_every=None if OPTIONS.get("steps") else 1)
    data = torch.utils.data.TensorDataset(torch.randn(1000, 32), torch.randn(1000, 1))
    model = nn.Sequential(nn.Linear(32, 256), nn.BatchNorm1d(256), nn.Dropout(), nn.Linear(256, 1))
    optimizer = torch.optim.AdamW(model.to(job.device).parameters())
    job.track(model=model, optimizer=optimizer)
    order, is_odd = Path(f"order-{os.getpid()}"), os.path.exists("odd") and not os.remove("odd")
    for step in job.steps(data, global_batch_size=32, micro_batch_size=8, max_steps=OPTIONS.get("steps")):
        for x, y in step:
            if order.exists():
                action = order.read_text()
                order.unlink(), ACTIONS[action]()
            step.backward(nn.functional.mse_loss(model(x), y))
            step.record(enough=os.path.exists("enough"))
        optimizer.step()
        time.sleep(0 if OPTIONS.get("steps") else 0.05)  # This leaves the processor to replacements.
        is_odd and ACTIONS["diverge"]()
        if step.metrics["enough"] and not OPTIONS.get("steps"):
            break
    if job.is_lead:
        weights = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
        torch.save({"steps": step.number, "hash": hashlib.sha256(weights).hexdigest()}, "result.pt")
"""


class Follower:
    """Reads the event log as it grows."""

    def __init__(self, job):
        until((job.folder / "run/events.jsonl").exists)
        self.job, self.log, self.unread = job, (job.folder / "run/events.jsonl").open(), ""
        self.members, self.full_steps = {}, 0

    def await_full_size(self, gone=(), size=WORKERS):
        """The members' pids, by id, once a whole group without `gone` has been training for a few steps."""

        def is_full():
            assert self.job.process.poll() is None, self.job.stderr
            *lines, self.unread = (self.unread + self.log.read()).split("\n")
            for event in map(json.loads, lines):
                if event["kind"] == "roster":
                    self.members = {w["id"]: w["pid"] for w in event["workers"] if w["state"] == "active"}
                    self.full_steps = 0
                self.full_steps += sum(row[5] == size for row in event.get("steps", ()))
            return len(self.members) == size and not self.members.keys() & gone and self.full_steps >= 2

        until(is_full)
        return self.members


def footprint(pid):
    """The least of a few looks, since a look may catch a passing thread or a tensor of the step."""
    process, looks = psutil.Process(pid), []
    for _ in range(20):
        looks.append((process.num_threads(), process.num_fds(), process.memory_info().rss / 2**20))
        time.sleep(0.02)
    return [min(column) for column in zip(*looks, strict=True)]


def inject(kind, job, pids):
    if kind in ("raise", "exit", "hang", "flip"):
        (order := job.folder / "order").write_text(kind)
        order.rename(f"{order}-{pids[0]}")
        return
    if kind == "odd joiner":
        (job.folder / "odd").touch()
    elif kind == "stopped guard":
        psutil.Process(pids[0]).parent().suspend()
    elif kind == "cleaned /tmp":
        shutil.rmtree(private := Path(job.events("job_started")[0]["start"]["control"]).parent)
        until((private / "workers").exists)
    elif kind == "edited script":
        (job.folder / "script.py").write_text("raise SystemExit('edited')")
    for pid in pids:
        os.kill(pid, getattr(signal, kind, signal.SIGKILL))


@pytest.mark.parametrize(("device", "faults"), [("cpu", 1200), ("stand-in", 800)], indirect=["device"])
def test_faults_of_every_kind_leave_one_hash_and_no_growth(run, faults):
    job = run(SCRIPT, WORKERS, f"--heartbeat-timeout 2 --step-timeout {STEP_TIMEOUT_S} --lead-rank 1")
    rng, follower, kinds = random.Random(0), Follower(job), Counter()
    members, peak_threads = follower.await_full_size(), 0
    watched = {"survivor": members[0], "supervisor": job.process.pid}

    def settled_footprints():
        time.sleep(2 * STEP_TIMEOUT_S + 2)  # By then Gloo has given up any collective that a fault stranded.
        return {name: footprint(pid) for name, pid in watched.items()}

    early = None
    while (done := kinds.total() + kinds["two at once"] + kinds["odd joiner"]) < faults:  # Those two hit two workers.
        if done >= 100 and early is None:
            early = settled_footprints()
        (kind,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
        victims = rng.sample(sorted(members.keys() - {0}), 1 + (kind == "two at once"))
        time.sleep(rng.uniform(0, 0.03))
        inject(kind, job, [members[victim] for victim in victims])
        kinds[kind] += 1
        if kind == "flip":
            until(lambda pid=members[victims[0]]: not psutil.pid_exists(pid))
            run.launcher.start(sys.executable, "-m", "reknit", "scale", "run", WORKERS).process.wait()
        members = follower.await_full_size(gone=victims)
        peak_threads = max(peak_threads, psutil.Process(watched["survivor"]).num_threads())
    late = settled_footprints()
    follower.log.close()
    (job.folder / "enough").touch()

    result = job.succeed().result
    print(f"\n{dict(kinds)} in {result['steps']} steps; threads, descriptors, MB: {early} -> {late}")
    print(f"the survivor had at most {peak_threads} threads")
    expected = Counter(cause for kind in kinds.elements() for cause in CAUSES.get(kind, ["killed"]))
    assert Counter(cause for cause, _ in job.failures()) == expected
    assert members[0] == watched["survivor"]
    for name in watched:
        assert late[name][:2] == early[name][:2]
        assert late[name][2] < 1.03 * early[name][2] + 2
    alone = run.alone(SCRIPT, steps=result["steps"])
    alone.process.wait()
    assert alone.succeed().result == result


@pytest.mark.parametrize("shard", ["optimizer", "model"])
def test_a_sharded_llama_ends_on_the_hash_of_one_unsharded_worker(run, shard):
    options = {"llama": True, "heal_until": 0, "init": {"checkpoint_every": 2}}
    flags = "--preload transformers.models.llama.modeling_llama,torch.distributed.fsdp"
    job = run("sharded", size := 4, flags, shard=shard, steps=10**6, is_endless=True, **options)
    rng, follower, kinds, resumes = random.Random(0), Follower(job), Counter(), 0
    members = follower.await_full_size(size=size)
    for kind in rng.choices(["kill", "kill two", "drain", "scale"], [10, 1, 4, 5], k=200):
        time.sleep(rng.uniform(0, 0.1))
        kinds[kind] += 1
        victims = rng.sample(sorted(members), {"kill": 1, "kill two": 2, "drain": rng.randrange(1, size)}.get(kind, 0))
        if kind == "scale":
            size = rng.choice([each for each in range(2, 7) if each != size])
            assert cli.main(["scale", str(job.folder / "run"), str(size)]) == 0
        for victim in victims:
            os.kill(members[victim], signal.SIGTERM if kind == "drain" else signal.SIGKILL)
        members = follower.await_full_size(victims, size)
        resumes, before = len(job.events("resumed")), resumes
        assert resumes == before or kind == "kill two", job.stderr
    follower.log.close()
    (job.folder / "enough").touch()

    result, seen = job.succeed().result, job.by_step("seen")
    print(f"\n{dict(kinds)} in {len(seen)} steps, with {resumes} resumes")
    for file in job.folder.glob("rows-*"):
        file.unlink()
    alone = run.alone("sharded", steps=len(seen), llama=True).succeed()
    assert alone.result == result and alone.by_step("seen") == seen


def test_lora_ends_on_the_hash_of_one_worker_although_half_of_them_die_at_once(run):
    options = {"heal_until": 0, "init": {"checkpoint_every": 2, "save_frozen": False}}
    job = run("lora", 4, "--preload torch.distributed.fsdp", steps=10**6, is_endless=True, **options)
    rng, follower, kills, resumes = random.Random(0), Follower(job), 0, 0
    members = follower.await_full_size(size=4)
    while kills < 100:
        time.sleep(rng.uniform(0, 0.1))
        victims = rng.sample(sorted(members), rng.choice([1, 1, 1, 2]))
        for victim in victims:
            os.kill(members[victim], signal.SIGKILL)
        members, kills = follower.await_full_size(victims, 4), kills + len(victims)
        resumes, before = len(job.events("resumed")), resumes
        assert resumes == before or len(victims) == 2, job.stderr  # Both owners of an adapter may be among them.
    follower.log.close()
    (job.folder / "enough").touch()

    result, seen = job.succeed().result, job.by_step("seen")
    print(f"\n{kills} kills in {len(seen)} steps, with {resumes} resumes")
    for file in job.folder.glob("rows-*"):
        file.unlink()
    alone = run.alone("lora", steps=len(seen)).succeed()
    assert alone.result == result and alone.by_step("seen") == seen
