import math
import random

import pytest

from reknit.core import placement
from reknit.core.partition import TreeSum, UnorderedTreeSum, WorkSplit

SEEDS = range(150)


def llama(layers=32, width=4096, hidden=14336, vocabulary=128256):
    layer = [width * width, width * width // 4, width * width // 4, width * width, *[width * hidden] * 3, width, width]
    return [vocabulary * width, *layer * layers, width, vocabulary * width]


def on_machines(*counts):
    return dict(enumerate(machine for machine, count in enumerate(counts) for _ in range(count)))


def fresh(sizes, machines, copies=2, capacity=math.inf):
    return placement.place(sizes, [[0]] * len(sizes), machines, copies, capacity)


def moved(sizes, before, after):
    return sum(sizes[move.shard] for move in placement.moves(sizes, before, after))


def fullest(sizes, owners):
    return max(placement.loads(sizes, owners).values())


def drawn(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, rng.randrange(100), rng.randrange(10_000)]) for _ in range(rng.randrange(1, 40))]
    machines = {worker: rng.randrange(rng.choice([1, 2, 4])) for worker in rng.sample(range(12), rng.randint(1, 8))}
    holders = [rng.sample(range(12), rng.randint(1, 4)) for _ in sizes]
    return sizes, holders, machines, rng.randint(1, 3)


@pytest.mark.parametrize("is_tight", [False, True])
def test_every_shard_gets_its_copies_and_a_second_placement_moves_nothing(is_tight):
    for sizes, holders, machines, copies in map(drawn, SEEDS):
        capacity = 1.1 * copies * sum(sizes) / len(machines) if is_tight else math.inf
        owners = placement.place(sizes, holders, machines, copies, capacity)
        for each in owners:
            assert len(each) == len(machines.keys() & each) == min(copies, len(machines))
            assert is_tight or len({machines[worker] for worker in each}) == min(copies, len(set(machines.values())))
        assert placement.place(sizes, owners, machines, copies, capacity) == owners


def test_the_moves_lead_from_the_holders_to_the_owners():
    for sizes, holders, machines, copies in map(drawn, SEEDS):
        owners, reached = placement.place(sizes, holders, machines, copies), list(map(set, holders))
        for shard, sender, receiver in placement.moves(sizes, holders, owners):
            assert sender in holders[shard] and receiver not in reached[shard]
            reached[shard].add(receiver)
        assert reached == [{*old, *new} for old, new in zip(holders, owners, strict=True)]


def test_trimming_only_drops_what_is_too_much():
    for sizes, holders, machines, copies in map(drawn, SEEDS):
        for old, new in zip(holders, placement.trim(sizes, holders, machines, copies), strict=True):
            assert set(new) <= set(old) and len(new) == min(copies, len(machines.keys() & old))


@pytest.mark.parametrize("counts", [(4,), (8,), (8, 8), (8, 8, 8, 8)])
def test_a_real_model_is_balanced_and_a_change_moves_little_more_than_it_must(counts):
    sizes, machines = llama(), on_machines(*counts)
    owners, mean = fresh(sizes, machines), 2 * sum(llama()) / sum(counts)
    assert fullest(sizes, owners) <= max(1.06 * mean, max(sizes))
    survivors = {worker: machine for worker, machine in machines.items() if worker != 1}
    left = [[worker for worker in each if worker != 1] for each in owners]
    smaller = placement.place(sizes, left, survivors, 2)
    # A survivor that takes on the largest tensor has to pass on as much of its own.
    lost = placement.loads(sizes, owners)[1]
    assert lost <= moved(sizes, left, smaller) <= 1.05 * lost + 2 * max(sizes)
    grown = placement.place(sizes, smaller, machines, 2)
    assert moved(sizes, smaller, grown) <= 1.25 * mean and fullest(sizes, grown) <= max(1.1 * mean, max(sizes))


def test_memory_outranks_another_machine():
    sizes, machines = llama(), on_machines(8, 4)
    mean = 2 * sum(sizes) / 12
    assert fullest(sizes, fresh(sizes, machines)) >= 1.5 * mean
    assert fullest(sizes, fresh(sizes, machines, capacity=1.2 * mean)) <= 1.2 * mean


def test_the_fewest_workers_fit_and_one_fewer_does_not():
    sizes = [16 * size for size in llama()]
    assert placement.fewest_workers(sizes, 2, 200e9) == 1
    assert placement.fewest_workers(sizes, 2, 60e9) == 5
    assert placement.fewest_workers(sizes, 2, 60e9, divided=sum(sizes) // 2) == 6
    assert placement.fewest_workers(sizes, 2, max(sizes)) is None
    assert fullest(sizes, fresh(sizes, on_machines(5), capacity=60e9)) <= 60e9
    assert fullest(sizes, fresh(sizes, on_machines(4), capacity=60e9)) > 60e9


def test_leaves_in_any_order_make_the_tree_of_exact_mode():
    for seed in SEEDS:
        rng = random.Random(seed)
        count = rng.randint(1, 40)
        came = rng.sample(range(count), rng.randint(0, count))
        ordered, unordered = TreeSum(count, lambda *pair: pair), UnorderedTreeSum(count, lambda *pair: pair)
        for leaf in range(count):
            ordered.push(range(leaf, leaf + 1), leaf if leaf in came else None)
        for leaf in came:
            unordered.push(leaf, leaf)
        assert unordered.finish(lambda: None) == ordered.subtrees[0][1]


def test_micro_batches_can_be_dealt_in_turn():
    assert list(map(list, WorkSplit((4, 7, 9), in_turn=True).assign(5))) == [[0, 3], [1, 4], [2]]
