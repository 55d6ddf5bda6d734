"""A seed draws a program. Through kills and a resume, it must train what stock DDP trains under torchrun."""

import json
import os
import random
from collections import Counter, defaultdict
from contextlib import closing

import pytest
import torch
from support.jobs import fault
from support.launching import SCRIPTS, STOCK, TORCHRUN, Launcher, until

from reknit import cli

GROUP = 10
"""One launch of torchrun serves this many seeds, which have one framework and one world size."""
IN_CI = (3, 5, 10, 11)
PRELOAD = {
    "trainer": "reknit.transformers,transformers.trainer,transformers.models.llama.modeling_llama,peft,datasets",
    "lightning": "reknit.lightning,datasets",
}


def setting_of(seed):
    return list(PRELOAD)[seed // GROUP % 2], 2 + (seed // GROUP % 6 > 3)


@pytest.fixture(scope="module")
def stock(tmp_path_factory, request):
    folders = {}
    chosen = {item.callspec.params["seed"] for item in request.session.items if item.module is request.module}

    def folder_of(seed):
        if (group := seed // GROUP) not in folders:
            framework, world = setting_of(seed)
            options = {"seeds": sorted(each for each in chosen if each // GROUP == group)}
            paths = os.pathsep.join(filter(None, [str(STOCK), str(SCRIPTS), os.environ.get("PYTHONPATH")]))
            env = {"OPTIONS": json.dumps(options), "PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
            with closing(Launcher(folder := tmp_path_factory.mktemp("stock"))) as launcher:
                command = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={world}"]
                launcher.start(*command, SCRIPTS / f"like_ddp_{framework}.py", env=env).succeed()
            folders[group] = folder
        return folders[group] / str(seed)

    return folder_of


def notes(folder, name):
    return [json.loads(line) for file in folder.glob(f"{name}-*") for line in file.read_text().split("\n")[:-1]]


def samples_by_step(folder):
    """A batch that a fault or a proof has repeated counts once."""
    steps = defaultdict(Counter)
    for step, rows in {(step, tuple(rows)) for step, rows in notes(folder, "rows")}:
        steps[step].update(rows)
    return steps


def saved_files(folder):
    return {str(path.relative_to(folder)) for path in (folder / "out").rglob("*") if path.is_file()}


def train_through_faults(run, seed):
    framework, world = setting_of(seed)
    rng = random.Random(seed)
    script, flags = f"like_ddp_{framework}", f"--preload {PRELOAD[framework]}"
    kill = fault(
        "kill", rng.choice(["before step", "reduce"]), rng.randint(2, 5), **rng.choice([{"lead": True}, {"rank": 1}])
    )
    if rng.random() < 0.7:
        everyone = [fault("kill", "before step", 9, rank=rank, together=True) for rank in range(world)]
        return run(script, world, flags, [kill, *everyone], seeds=[seed])
    first = run(script, world, flags, [kill, fault("await a pause", "before step", 8, lead=True)], seeds=[seed])
    until(lambda: (run.folder / "fired1").exists() or first.process.poll() is not None)
    if first.process.poll() is not None:
        return first
    assert cli.main(["stop", str(run.folder / "run")]) == 0 == first.wait(), first.stderr
    return run(script, world + rng.choice([-1, 1]), flags, seeds=[seed])


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "seed", [seed if seed in IN_CI else pytest.param(seed, marks=pytest.mark.soak) for seed in range(160)]
)
def test_a_drawn_program_trains_as_under_stock_ddp(seed, stock, run, record_property):
    folder = stock(seed)
    print(drawn := notes(folder, "drawn")[0])
    job = train_through_faults(run, seed)
    if "gathers" in drawn:
        assert job.wait() == 1 and "gather within a batch" in job.stderr and not job.events("steps"), job.stderr
        record_property("outcome", "refused")
        return
    assert not job.succeed().warnings and job.events("resumed")

    ours, theirs = samples_by_step(run.folder), samples_by_step(folder)
    assert ours.keys() == theirs.keys()
    padded = [step for step in theirs if ours[step] != theirs[step]]
    for step in padded:  # Stock DDP fills an epoch's last step up with samples from its first.
        assert ours[step] < theirs[step] and (theirs[step] - ours[step]).total() < 6
        assert all(any(row in ours[earlier] for earlier in range(1, step + 1)) for row in theirs[step])
    result, expected = job.result, torch.load(folder / "result.pt", weights_only=True)
    assert [row.keys() for row in result["log"]] == [row.keys() for row in expected["log"]]
    record_property("outcome", "the same but for padding" if padded else "the same")
    if not padded:  # Which checkpoints are the best, and a rate on a plateau, follow from the weights.
        assert result["rates"] == pytest.approx(expected["rates"])
        torch.testing.assert_close(result["weights"], expected["weights"], rtol=0, atol=2e-5)
        assert result["log"] == [pytest.approx(row, rel=1e-4, abs=1e-5) for row in expected["log"]]
        assert saved_files(run.folder) == saved_files(folder)
