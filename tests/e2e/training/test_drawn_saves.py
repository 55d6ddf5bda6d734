"""Whole jobs drawn at random, with faults around their saves. The folders are checked after every launch."""

import json
import os
import random
import re
import signal
import uuid

import fsspec
import pytest
from support.jobs import fault
from support.launching import REKNIT_RUN, SCRIPTS, until
from support.saved import checked
from support.scripts.saving import BEST, STEPS
from support.servers import S3, Rendezvous

from reknit import cli
from reknit.training.checkpoints import lease
from reknit.training.checkpoints.folder import CheckpointFolder

IN_CI = (0, 2, 9)
TRUE_CAUSES = re.compile(
    "there is no checkpoint to resume from|had not yet saved|was stopped, and the steps since|the store is down"
    "|A resume will come by that step again|failed 3 times at this point"
)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as s3, Rendezvous() as store, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in s3.environment.items():
            patch.setenv(name, value)
        yield store
    fsspec.get_filesystem_class("s3").clear_instance_cache()


class DrawnJob:
    def __init__(self, launch, store, seed):
        self.launch, self.store, self.rng = launch, store, (rng := random.Random(seed))
        self.storage = ["bucket", "a disk for each node", "disk", "disk"][seed % 4]
        has_own_disks = self.storage == "a disk for each node"
        self.names = ["a", "b"] if has_own_disks or rng.random() < 0.15 else ["a"]
        self.run_dirs = {name: f"run-{name if has_own_disks else 'a'}" for name in self.names}
        url = f"s3://bucket/{uuid.uuid4().hex}" if self.storage == "bucket" else None
        self.locations = sorted({url or str(launch.folder / each / "checkpoints") for each in self.run_dirs.values()})
        self.loops, self.keep = rng.choice([1, 1, 2]), rng.choice([1, 2, 3])
        self.options = {
            "shard": None if has_own_disks else rng.choice([None, "optimizer", "model"]),
            "loops": self.loops,
            "ending": rng.choice([None, None, None, "break", "hidden break", "unseen break", "exit 0"]),
            "every": rng.choice([2, 3, 5, 0.1]),
            "init": {"checkpoint_dir": url, "keep_checkpoints": self.keep},
            "write_s": rng.choice([0, 0.05, 0.2]),
            "step_s": 0.02,
        }
        self.has_lost_best = None
        """The step that a rollback has gone to. That may have set aside the only `best`."""
        self.story = [self.storage, self.names, self.options]

    def run(self):
        for number in range(5):
            is_last = number >= 2 or (number and self.rng.random() < 0.6)
            if self._launch(may_interrupt=not is_last, has_faults=number < 3):
                return
            if self.rng.random() < 0.3:
                self._roll_back()
        pytest.fail("the job never finished")

    def _some_step(self, after=(1, 0)):
        steps = [(loop, step) for loop in range(1, self.loops + 1) for step in range(2, STEPS - 1)]
        loop, step = self.rng.choice([each for each in steps if each > after] or steps)
        return 100 * (loop - 1) + step

    def _draw_faults(self, start):
        rng, faults = self.rng, []
        for _ in range(rng.choice([0, 1, 1, 2])):
            point = rng.choice(["save", "save", "save part" if self.options["shard"] else "save", "after step"])
            first = self._some_step(start)
            who = {"lead": True} if point == "save" else {"rank": rng.randrange(2)}
            faults.append(fault("kill", point, list(range(first, first + 12)), **who))
        first = self._some_step(start)
        outage = list(range(first, min(first + 4, first // 100 * 100 + STEPS))) if rng.random() < 0.25 else []
        return faults, outage

    def _launch(self, *, may_interrupt, has_faults):
        """Returns whether the job has finished."""
        rng, folder = self.rng, self.launch.folder
        for old in [*folder.glob("fired*"), *folder.glob("rows")]:
            old.unlink()
        start = max(self._check_folders()[None], default=(1, 0))
        faults, outage = self._draw_faults(start) if has_faults else ([], [])
        ways = ["stop", "stop", "sigterm", "sigterm", "sigkill"] * may_interrupt + ["a node leaves and returns"] * 3
        way = rng.choice(ways) if len(self.names) > 1 else rng.choice(ways[:-3] or [None])
        faults += [fault("await a pause", "before step", self._some_step(start), lead=True)] * bool(way)
        workers = rng.choice([2, 3]) if len(self.names) == 1 else 1
        options = self.options | {"workers": workers * len(self.names), "outage": outage}
        options["awaits_replacements"] = way == "a node leaves and returns" or rng.random() < 0.5
        self.story.append((way, workers, faults, outage, options["awaits_replacements"]))
        flags = f"--nproc-per-node {workers} --start-method forkserver {'--preload s3fs' * (self.storage == 'bucket')}"
        if len(self.names) > 1:
            flags += f" --nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint {self.store.endpoint}"
            flags += f" --rdzv-id {uuid.uuid4()} --rdzv-conf is_host=false,last_call_timeout=15"

        def start_node(name, **changes):
            environment = {"FAULTS": json.dumps(faults), "OPTIONS": json.dumps(options | changes)}
            own = f"--node-name {name} --run-dir {self.run_dirs[name]}"
            return self.launch.start(*REKNIT_RUN, *f"{flags} {own}".split(), SCRIPTS / "saving.py", env=environment)

        nodes = {name: start_node(name) for name in self.names}
        has_fired = (folder / f"fired{len(faults) - 1}").exists
        if way:
            until(lambda: has_fired() or any(node.process.poll() is not None for node in nodes.values()))
        if way and has_fired():
            self._interrupt(way, nodes, start_node)
        return self._judge(way, nodes)

    def _interrupt(self, way, nodes, start_node):
        if way == "stop":
            cli.main(["stop", str(self.launch.folder / self.run_dirs["a"])])
        elif way == "sigterm":
            for node in nodes.values():
                node.signal(signal.SIGTERM)
        elif way == "sigkill":
            for node in nodes.values():
                node.end()
                until(lambda node=node: not node.end() and not node.processes())
        else:
            (leaver := nodes[name := self.rng.choice(self.names)]).signal(signal.SIGTERM)
            leaver.wait()
            if all(node.process.poll() is None for node in nodes.values() if node is not leaver):
                nodes[name] = start_node(name, awaits_replacements=False)  # The job may be over by then.

    def _judge(self, way, nodes):
        statuses = {node.wait() for node in nodes.values()}
        errors = "".join(node.stderr for node in nodes.values())
        self.story.append(statuses)
        found = self._check_folders()
        if not statuses <= {0, 128 + signal.SIGTERM}:
            assert way == "sigkill" or TRUE_CAUSES.search(errors), errors
            return False
        rows = self.launch.folder / "rows"
        last = tuple(map(int, rows.read_text().split()[-2:])) if rows.exists() else None
        newest = max(found[None], default=None)
        is_finished = (self.loops, STEPS) in (last, newest)
        assert newest == last or not last or (not is_finished and errors.count("resuming from") >= 1), errors
        asked = [
            (loop, step) for loop in range(1, self.loops + 1) for step in BEST if newest and (loop, step) <= newest
        ]
        if asked and (not self.has_lost_best or asked[-1] > self.has_lost_best):
            assert found["best"] and found["best"][-1] >= asked[-1], errors
        for location in self._locations_in_use() if is_finished else ():
            self._check_finished(location, asked[-1])
        return is_finished

    def _locations_in_use(self):
        """Nobody can write to a node's own disk until its worker is replaced, and the job does not wait for that."""
        empty = set()
        for event in sorted(self.launch.jobs[-1].events(), key=lambda event: event["time"]):
            if event["kind"] in ("launched", "worker_joined"):
                empty -= {event["node"]} if "node" in event else set(self.names)
            elif event["kind"] == "worker_exited" and event["status"] == 128 + signal.SIGKILL:
                empty.add(event["node"])
            elif event["kind"] == "warning" and "all workers are replaced" in event["message"]:
                empty = set(self.names)
        if len(self.locations) == 1:
            return self.locations
        assert empty < set(self.names)
        return [each for name, each in zip(self.names, self.locations, strict=True) if name not in empty]

    def _check_folders(self):
        found = [checked(location) for location in self.locations]
        return {name: sorted(place for each in found for place in each[name]) for name in (None, "best")}

    def _check_finished(self, location, best):
        found = checked(location)
        finals = [(loop, STEPS) for loop in range(1, self.loops + 1)]
        assert set(finals) <= set(found[None]), location
        is_excused = (self.has_lost_best and best <= self.has_lost_best) or self._may_have_been_paid_at_the_exit(best)
        assert found["best"] == [best] or is_excused, location
        assert sum(loop == self.loops for loop, _ in found[None]) <= self.keep, location
        folder = CheckpointFolder(location)
        assert not [name for name in folder.storage.sizes() if name.startswith(".last-step")]
        moments = {file.id.moment for file in folder.files()}
        assert not [each for each in folder.part_sizes() if each not in moments and each[:2] == (None, self.loops)]

    def _may_have_been_paid_at_the_exit(self, best):
        """Members copy a checkpoint that was paid late after their next step, and a script that exits has none."""
        saves = [each for each in self.launch.jobs[-1].events("checkpoint") if each.get("name") == "best"]
        was_late = any("is not saved yet" in each["message"] for each in self.launch.jobs[-1].events("warning"))
        is_saved = any((each.get("loop", 1), each["step"]) == best for each in saves)
        return len(self.locations) > 1 and self.options["ending"] not in (None, "break") and was_late and is_saved

    def _roll_back(self):
        """As the manual says: on the machine with the newest checkpoint."""
        location = max(self.locations, key=lambda each: max(checked(each)[None], default=(0, 0)))
        places = checked(location)[None]
        if earlier := [each for each in places if each[0] == places[-1][0] and each < places[-1]]:
            self.story.append(("rollback", earlier[0]))
            assert cli.main(["checkpoint", "rollback", location, str(earlier[0][1])]) == 0
            self.has_lost_best = max(earlier[0], self.has_lost_best or (0, 0))
            assert max(checked(location)[None]) == earlier[0]


@pytest.mark.parametrize(
    "seed", [seed if seed in IN_CI else pytest.param(seed, marks=pytest.mark.soak) for seed in range(200)]
)
def test_every_launch_leaves_the_folders_right(launch, servers, monkeypatch, seed):
    monkeypatch.setattr(lease, "_BEAT_S", 0.3)
    job = DrawnJob(launch, servers, seed)
    try:
        job.run()
    except BaseException as error:
        error.add_note("\n".join(map(str, job.story)))
        error.add_note("\n".join(each.stderr for each in launch.jobs[-3:]))
        raise
