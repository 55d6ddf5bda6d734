"""`make soak`: 200 random faults in one job, sent from outside at random moments."""

import json
import os
import random
import signal
import time
from collections import Counter

import psutil
import pytest
from support.launching import until

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]

FAULTS, WORKERS, STEP_TIMEOUT_S = 200, 4, 10

SCRIPT = """
    import hashlib, reknit, torch
    from faults import OPTIONS
    from torch import nn
    job = reknit.init(exact=True)
    data = torch.utils.data.TensorDataset(torch.randn(1000, 32), torch.randn(1000, 1))
    model = nn.Sequential(nn.Linear(32, 256), nn.BatchNorm1d(256), nn.Dropout(), nn.Linear(256, 256), nn.Linear(256, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    job.track(model=model, optimizer=optimizer)
    for step in job.steps(data, global_batch_size=48, micro_batch_size=8, max_steps=OPTIONS.get("steps")):
        for x, y in step:
            step.backward(nn.functional.mse_loss(model(x), y))
            step.record(enough=os.path.exists("enough"))
        optimizer.step()
        if step.metrics["enough"] and not OPTIONS.get("steps"):
            break
    if job.is_lead:
        weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
        torch.save({"steps": step.number, "hash": hashlib.sha256(weights).hexdigest()}, "result.pt")
"""


class Follower:
    """Reads the event log as it grows."""

    def __init__(self, job):
        until((job.folder / "run/events.jsonl").exists)
        self.job, self.log, self.unread = job, (job.folder / "run/events.jsonl").open(), ""
        self.members, self.full_steps = {}, 0

    def await_full_size(self, gone=()):
        """The members' pids, by id, once a whole group without `gone` has been training for a few steps."""

        def is_full():
            assert self.job.process.poll() is None, self.job.stderr
            *lines, self.unread = (self.unread + self.log.read()).split("\n")
            for event in map(json.loads, lines):
                if event["kind"] == "roster":
                    self.members = {w["id"]: w["pid"] for w in event["workers"] if w["state"] == "active"}
                    self.full_steps = 0
                self.full_steps += sum(row[5] == WORKERS for row in event.get("steps", ()))
            return len(self.members) == WORKERS and not self.members.keys() & gone and self.full_steps >= 2

        until(is_full)
        return self.members


def footprint(pid):
    """The least of a few looks, since a look may catch a passing thread or a tensor of the step."""
    process, looks = psutil.Process(pid), []
    for _ in range(20):
        looks.append((process.num_threads(), process.num_fds(), process.memory_info().rss / 2**20))
        time.sleep(0.02)
    return [min(column) for column in zip(*looks, strict=True)]


def test_200_faults_leave_one_hash_and_no_growth(run):
    job = run(SCRIPT, WORKERS, f"--heartbeat-timeout 1 --step-timeout {STEP_TIMEOUT_S} --lead-rank 1")
    rng, follower, kinds = random.Random(0), Follower(job), Counter()
    members, peak_threads = follower.await_full_size(), 0
    watched = {"survivor": members[0], "supervisor": job.process.pid}

    def settled_footprints():
        time.sleep(2 * STEP_TIMEOUT_S + 2)  # By then Gloo has given up any collective that a fault stranded.
        return {name: footprint(pid) for name, pid in watched.items()}

    for number in range(FAULTS):
        if number == 20:
            early = settled_footprints()
        kind, count = rng.choice(
            [("SIGKILL", 1)] * 4 + [("SIGKILL", 2), ("SIGSEGV", 1), ("SIGSTOP", 1), ("SIGTERM", 1)]
        )
        victims = rng.sample(sorted(members.keys() - {0}), count)
        time.sleep(rng.uniform(0, 0.03))
        for victim in victims:
            os.kill(members[victim], signal.Signals[kind])
        kinds[kind] += count
        members = follower.await_full_size(gone=victims)
        peak_threads = max(peak_threads, psutil.Process(watched["survivor"]).num_threads())
    late = settled_footprints()
    follower.log.close()
    (job.folder / "enough").touch()

    result = job.succeed().result
    print(f"\n{dict(kinds)} in {result['steps']} steps; threads, descriptors, MB: {early} -> {late}")
    print(f"the survivor had at most {peak_threads} threads")
    assert len(job.failures()) == kinds.total() - kinds["SIGTERM"]
    assert members[0] == watched["survivor"]
    for name in watched:
        assert late[name][:2] == early[name][:2]
        assert late[name][2] < 1.03 * early[name][2] + 2
    assert run.alone(SCRIPT, steps=result["steps"]).succeed().result == result
