"""A seed draws a set-up, and the faults and resumes that it goes through. It must end as it does in plain PyTorch.

A failure prints what was drawn. To run one seed again, give pytest its id, with `-m soak` if it is a soak seed.
"""

import random
from functools import partial
from pprint import pprint

import pytest
import torch
from support.jobs import fault
from support.scripts import drawn
from torch.utils._pytree import keystr, tree_leaves_with_path

import reknit

SEEDS, JOB_SEEDS = range(40), range(1)
SOAK_SEEDS, SOAK_JOB_SEEDS = range(40, 260), range(1, 14)
POINTS = ["before step", "backward", "reduce", "exchanged", "wait", "commit", "committed", "after step"]
TOLERANCE = 1e-8


def seeds(quick, soak):
    return pytest.mark.parametrize("seed", [*quick, *(pytest.param(seed, marks=pytest.mark.soak) for seed in soak)])


def assert_same(actual, expected):
    actual, expected = ({keystr(at): leaf for at, leaf in tree_leaves_with_path(each)} for each in (actual, expected))
    assert actual.keys() == expected.keys()
    for name, leaf in expected.items():
        if isinstance(leaf, torch.Tensor | float):
            close = {"rtol": TOLERANCE, "atol": TOLERANCE, "equal_nan": True}
            torch.testing.assert_close({name: actual[name]}, {name: leaf}, **close)
        else:
            assert actual[name] == leaf, name


class Crash(Exception):
    pass


def crash_after(number, steps):
    for step in steps:
        yield step
        if step.number == number:
            raise Crash


@seeds(SEEDS, SOAK_SEEDS)
def test_a_world_of_one_through_resumes(seed, tmp_path, capsys):
    """A stop resumes from its final checkpoint, and a crash from the last regular one."""
    rng = random.Random(seed)
    ends = [(rng.choice(["stop", "crash"]), step) for step in sorted(rng.sample(range(1, 12), rng.randint(1, 3)))]
    init = {"seed": seed, "exact": drawn.draw(seed)["exact"], "checkpoint_every": rng.randint(2, 4)}
    pprint(init | drawn.draw(seed) | {"ends": ends}, sort_dicts=False)
    expected = drawn.reference(drawn.Setup(seed))

    def train(**options):
        return drawn.in_reknit(reknit.init(checkpoint_dir=tmp_path, **init), drawn.Setup(seed), **options)

    for kind, step in ends:
        if kind == "stop":
            train(stop=step)
        else:
            with pytest.raises(Crash):
                train(wrap=partial(crash_after, step))
    assert_same(train(), expected)
    assert not [line for line in capsys.readouterr().err.splitlines() if "resuming from the checkpoint" not in line]


def draw_kill(rng, step):
    point = rng.choice(POINTS)
    return fault("kill", point, step, rank=None if point == "backward" else rng.randrange(2))  # A rank may be idle.


@seeds(JOB_SEEDS, SOAK_JOB_SEEDS)
def test_a_job_through_kills_joins_and_a_resume_at_another_size(seed, run):
    """The first launch has one restart to spend, so its second kill ends it, often in the middle of a step."""
    rng = random.Random(seed)
    sizes, first = rng.sample([2, 3], 2), rng.randint(1, 4)
    kills = [draw_kill(rng, step) for step in (first, first + 3, rng.randint(first + 5, 10))]
    pprint({"seed": seed} | drawn.draw(seed) | {"sizes": sizes, "kills": kills}, sort_dicts=False)
    expected = drawn.reference(drawn.Setup(seed))

    first_launch = run("drawn", sizes[0], "--max-restarts 1", kills[:2], seed=seed).end_with(137)
    job = run("drawn", sizes[1], "", kills[2:], seed=seed).succeed()
    assert_same(job.result, expected)
    assert [cause for cause, _ in job.failures()] == ["killed"] * 3
    assert [len(job.events(kind)) for kind in ("worker_joined", "resumed")] == [
        2,
        1,
    ] and not first_launch.warnings + job.warnings


def test_the_quick_seeds_draw_every_choice():
    for kind, choices in drawn.CHOICES.items():
        assert {drawn.draw(seed)[kind] for seed in SEEDS} == set(choices)
