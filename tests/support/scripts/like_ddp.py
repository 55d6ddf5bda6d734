"""What the two drawn programs share. Under torchrun they are stock programs, and run several seeds in turn."""

import json
import os
import random
from pathlib import Path

import datasets
import torch

OPTIONS = json.loads(os.environ["OPTIONS"])
HEALS = "REKNIT_JOB" in os.environ
datasets.disable_progress_bars()
datasets.logging.set_verbosity_error()


def note(name, *values):
    with Path(f"{name}-{os.getpid()}").open("a") as file:
        file.write(json.dumps(values) + "\n")


class Hurt:
    """The points at which a test's faults fire."""

    def __init__(self):
        self._faults = self._step = None

    def at(self, point):
        if HEALS:
            from faults import Faults

            import reknit
            from reknit.frameworks.connection import latest_connection

            self._faults = self._faults or Faults(reknit.Job(latest_connection().worker))
            self._faults.step = self._step
            self._faults.at(point)

    def before_step(self, number):
        self._step = number
        self.at("before step")
        if HEALS and number < OPTIONS.get("heal_until", 7):
            self._faults.await_replacement()


class Shuffled(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows, self.epoch = rows, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        rows = random.Random(self.epoch).sample(self.rows, len(self.rows))
        return iter(rows[info.id :: info.num_workers] if info else rows)


def _read(parts):
    yield from ({"row": row} for part in parts for row in part)


def stream(count, files, operators):
    """Its rows are {"row": number}."""
    size = count // files
    parts = [tuple(range(at, at + size)) for at in range(0, count, size)]
    rows = datasets.IterableDataset.from_generator(_read, gen_kwargs={"parts": parts})
    steps = {
        "shuffle": lambda: rows.shuffle(seed=3, buffer_size=20),
        "map": lambda: rows.map(lambda batch: {"row": batch["row"][::-1]}, batched=True, batch_size=5),
        "filter": lambda: rows.filter(lambda each: each["row"] % 7),
        "skip": lambda: rows.skip(12),
        "take": lambda: rows.take(count - 12),
        "repeat": lambda: rows.repeat(None),
        "interleave": lambda: datasets.interleave_datasets(
            [rows, stream(count, files, []).map(lambda each: {"row": each["row"] + 100})], [0.7, 0.3], seed=1
        ),
    }
    for name in operators:
        rows = steps[name]()
    return rows


def run(train):
    """`train(seed)` returns what the main process has to show, and None in the others."""
    top = Path.cwd()
    for seed in OPTIONS["seeds"]:
        (top / str(seed)).mkdir(exist_ok=True)
        os.chdir(top / str(seed) if not HEALS else top)
        if result := train(random.Random(seed)):
            torch.save(result, "result.pt")
