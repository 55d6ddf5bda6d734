"""The manual's batch script under a real SLURM. `CHANGES` fits it to one machine."""

import os
import re
import shutil
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from support.machines import HEAL, Reference
from support.manual import blocks
from support.namespaces import Network
from support.servers import wait_until
from support.slurm import Slurm

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(900)]

STEP = r"step (\d+) (\d+) \d+ (\w{16})\n"
CHANGES = {
    "--nodes=4": "--nodes=3",
    " --gpus-per-node=8": "",
    "--nproc-per-node gpu": "--node-name $SLURMD_NODENAME --join-timeout 60",
    # These nodes have one address, so any of them could bind the first one's port.
    "--rdzv-backend c10d": "--rdzv-backend c10d --rdzv-conf last_call_timeout=30,is_host=$((SLURM_PROCID == 0))",
}


class Batch:
    def __init__(self, slurm, folder):
        script = next(each for each in blocks("docs/how-to/run-on-spot-machines.md", "sh") if "#SBATCH" in each)
        for old, new in CHANGES.items():
            assert old in script
            script = script.replace(old, new)
        (folder / "train.sh").write_text(script)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.slurm, self.folder = slurm, folder
        self.number = slurm.run("sbatch", "--parsable", "--time=60", "train.sh", cwd=folder, PATH=path).strip()

    @property
    def log(self):
        file = self.folder / f"slurm-{self.number}.out"
        return file.read_text() if file.exists() else ""

    def steps(self):
        return [(int(step), int(size), weights) for step, size, weights in re.findall(STEP, self.log)]

    def wait_until(self, condition, what):
        def describe():
            return f"{what}: {self.slurm.job(self.number)}\n{re.sub(f'.*{STEP}', '', self.log)}"

        wait_until(condition, describe, timeout_s=240)

    def trains(self, world_size):
        before = len(self.steps())
        self.wait_until(lambda: [size for _, size, _ in self.steps()[before:][-9:]] == [world_size] * 9, "it trains")

    def becomes(self, state):
        self.wait_until(lambda: self.slurm.job(self.number)["JobState"] == state, f"it is {state}")

    def is_requeued(self):
        self.becomes("PENDING")
        # SLURM would wait for two minutes. It refuses a start in the very second of the last run's end.
        self.slurm.run("scontrol", "update", f"JobId={self.number}", "TimeLimit=60", "StartTime=now+5")


@pytest.fixture
def slurm(tmp_path):
    with closing(Network()) as network, closing(Slurm(tmp_path / "slurm", network)) as cluster:
        cluster.start()
        yield cluster


def test_a_job_survives_a_time_limit_a_lost_node_and_a_lost_first_node(slurm, tmp_path):
    shutil.copy(HEAL, tmp_path / "train.py")
    batch = Batch(slurm, tmp_path)
    batch.trains(3)

    slurm.run("scontrol", "update", f"JobId={batch.number}", "TimeLimit=3")
    batch.is_requeued()
    last, first_launch = max(batch.steps())[0], batch.log
    batch.trains(3)
    assert f"resuming from the checkpoint of step {last}\n" in batch.log
    assert max(Counter(re.findall(r"(?m)^reknit.*", first_launch)).values()) == 1, first_launch

    slurm.lose("n3")
    batch.trains(2)
    assert slurm.job(batch.number)["Restarts"] == "1"
    assert len(re.findall("reknit: node n3 was", batch.log)) == 1

    slurm.lose("n1")
    last = max(batch.steps())[0]
    batch.is_requeued()
    batch.trains(3)
    assert int(re.findall(r"resuming from the checkpoint of step (\d+)", batch.log)[-1]) >= last - 1

    (tmp_path / "finish").touch()
    batch.becomes("COMPLETED")
    with closing(Reference(tmp_path / "slurm")) as reference:
        assert [step for step, _, weights in batch.steps() if weights != reference.weights(step)] == []


def test_a_job_is_requeued_when_its_first_node_shuts_down_and_not_when_it_is_cancelled(slurm, tmp_path):
    shutil.copy(HEAL, tmp_path / "train.py")
    batch = Batch(slurm, tmp_path)
    batch.wait_until(lambda: "saved step 50" in batch.log, "it saves")

    slurm.shut_down("n1")
    batch.is_requeued()
    batch.trains(3)
    assert "resuming from the checkpoint" in batch.log

    slurm.run("scancel", batch.number)
    batch.becomes("CANCELLED")
    assert slurm.job(batch.number)["Restarts"] == "1"


def test_an_error_in_the_script_is_shown_once_and_is_not_requeued(slurm, tmp_path):
    (tmp_path / "train.py").write_text(HEAL.read_text().replace("    optimizer.step()", "    1 / (5 - step.number)"))
    batch = Batch(slurm, tmp_path)
    batch.becomes("FAILED")
    assert slurm.job(batch.number)["Restarts"] == "0" and batch.log.count("Traceback") == 1, batch.log
