"""A seed draws untracked state, a use of it, and faults. The job must be right, or say why not."""

import random
import re
from pprint import pprint
from typing import NamedTuple

import pytest
import torch
from support.composed import Habit, script, undisturbed
from support.jobs import fault

IN_CI = range(8)


class State(NamedTuple):
    """`above` leaves a `value` that differs from step to step. An error or a warning must have `name`."""

    name: str
    habit: Habit
    travels: bool = False


COPY = "twin = copy.deepcopy(model).eval().requires_grad_(False)"
STATES = {
    "a counter": State("count", Habit(top="count = 0", above="count += 1\nvalue = count / 10")),
    "a decaying number": State("scale", Habit(top="scale = 1.0", above="value = scale", below="scale *= 0.8")),
    "an index": State("index", Habit(above="value = index / 10")),
    "a dict": State(
        "stats",
        Habit(top="stats = {'seen': 0}", above="value = stats['seen'] / 99", below="stats['seen'] += step.samples"),
    ),
    "a list": State(
        "history", Habit(top="history = []", above="value = len(history) / 10", below="history.append(step.loss)")
    ),
    "a closure": State(
        "tick",
        Habit(
            top="""
                def make():
                    ticks = 0
                    def tick():
                        nonlocal ticks
                        ticks += 1
                        return ticks / 10
                    return tick
                tick = make()
            """,
            above="value = tick()",
        ),
    ),
    "an iterator": State("ramp", Habit(top="ramp = (at / 10 for at in range(99))", above="value = next(ramp)")),
    "a generator": State("own", Habit(top="own = np.random.default_rng(1)", above="value = own.random()")),
    "a helper object": State(
        "curriculum",
        Habit(
            top="""
                class Curriculum:
                    level = 0
                curriculum = Curriculum()
            """,
            above="curriculum.level += 1\nvalue = curriculum.level / 10",
        ),
    ),
    "a hook": State(
        "model.2 was given a hook",
        Habit(above="value = 0.5\nif step.number == 2: model[2].register_forward_hook(lambda *given: 2 * given[2])"),
    ),
    "a module that averages": State(
        "twin",
        Habit(
            top=COPY,
            above="value = twin(X).abs().mean().item()",
            below="for own, other in zip(twin.parameters(), model.parameters()): own.lerp_(other.detach(), 0.1)",
        ),
    ),
    "a module that is a copy": State(
        "twin",
        Habit(
            top=COPY,
            above="value = 5 * twin(X).abs().mean().item()",
            below="if step.number == 2: twin.load_state_dict(model.state_dict())",
        ),
    ),
    "a dict of averages": State(
        "ema",
        Habit(
            top="ema = copy.deepcopy(model.state_dict())",
            above="value = 0.5",
            below="ema = {key: 0.9 * ema[key] + 0.1 * each for key, each in model.state_dict().items()}",
        ),
    ),
    "a scheduler": State(
        "",
        Habit(
            top="schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)",
            above="value = schedule.last_epoch / 10",
            below="schedule.step()",
        ),
        travels=True,
    ),
    "generators in the data": State(
        "",
        Habit(
            top="""
                unseeded, own = np.random.default_rng(), random.Random(1)
                stock = collate
                collate = lambda samples: stock([(x + unseeded.random() + own.random(), y) for x, y in samples])
            """,
            above="value = step.number / 10",
        ),
        travels=True,
    ),
    "a tracked counter": State(
        "",
        Habit(top="job.track(state=(state := {'count': 0}))", above="state['count'] += 1\nvalue = state['count'] / 10"),
        travels=True,
    ),
}
USES = {
    "the loss": Habit(loss="loss = loss + value * out.square().mean()"),
    "the gradient's hook": Habit(inside="weight = 1 + value", loss="out.register_hook(lambda each: each * weight)"),
    "the update": Habit(gradient="torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05 / (1 + value))"),
    "the rate": Habit(above="optimizer.param_groups[0]['lr'] = 0.1 / (1 + value)"),
    "the data": Habit(top="value = 0\ndata.change = lambda x: x * (1 + value)"),
    "the log": Habit(below="print(value)"),
}


def draw(seed):
    rng = random.Random(seed)
    state = random.Random(seed // len(STATES)).sample(list(STATES), len(STATES))[seed % len(STATES)]
    stream = rng.random() < 0.25
    use = rng.choice([each for each in USES if not (stream and each == "the data")])  # A stream reads ahead.
    shards = [None, None, "optimizer"] + ["model"] * (not re.search("module|averages", state))
    options = {"exact": rng.random() < 0.5, "in_a_function": rng.random() < 0.5, "shard": rng.choice(shards)}
    workers, first = rng.choice([2, 3]), rng.randint(3, 5)
    point = rng.choice(["before step", "reduce", "commit", "after step"])
    one = fault("kill", point, first, **rng.choice([{"lead": True}, {"rank": 1}]))
    everyone = [fault("kill", "after step", 10, rank=rank, together=True) for rank in range(workers)]
    faults = rng.choice([[one], [one], [one, fault("kill", "reduce", first + 5, lead=True)], everyone])
    flags = rng.choice(["", "", f"--min-workers {workers}"])
    return state, use, options | {"stream": stream}, workers, flags, faults


@pytest.mark.parametrize(
    "seed", [seed if seed in IN_CI else pytest.param(seed, marks=pytest.mark.soak) for seed in range(320)]
)
def test_a_job_with_hidden_state_is_right_or_names_the_cause(seed, run, record_property):
    pprint(drawn := draw(seed))
    state, use, options, workers, flags, faults = drawn
    habits = [STATES[state].habit, USES[use]]
    expected = undisturbed(run.folder, habits, **options, allow={"untracked"})
    job = run(script(habits, **options), workers, flags, faults)

    is_harmless = STATES[state].travels or (use == "the log" and not re.search("hook|averages", state))
    if job.wait() == 0:
        torch.testing.assert_close(job.succeed().result if is_harmless else job.result, expected, rtol=0, atol=1e-12)
    if is_harmless:
        assert not job.succeed().warnings
    elif job.process.returncode or job.warnings:
        assert "untracked" in job.stderr and STATES[state].name in job.stderr, job.stderr
    record_property("outcome", "refused" if job.process.returncode else "kept out" if job.warnings else "healed")


COUNTER = [STATES["a counter"].habit, USES["the loss"]]


def test_a_joiner_that_lacks_state_is_kept_out_and_a_resume_needs_to_be_allowed(run):
    text = script(COUNTER, exact=True)
    job = run(text, 2, "--quiet", [fault("kill", "reduce", 5, lead=True)]).succeed()
    torch.testing.assert_close(job.result, undisturbed(run.folder, COUNTER, exact=True), rtol=0, atol=0)
    (warning,) = job.warnings
    assert re.search(r"worker 2 has joined.*`count` \(script\.py:\d+\).*--allow untracked.*train on", warning)
    assert len(job.events("worker_started")) == 3
    assert re.search(r"without `--allow untracked`.*`count`", run(text, 1).end_with(1).stderr)
    run(text, 1, "--allow untracked").succeed()


@pytest.mark.parametrize("count", ["count", pytest.param("index", marks=pytest.mark.soak)])
def test_a_joiner_whose_counter_matters_only_later_is_kept_out_then(run, count):
    habits = [Habit(top="count = 0", loss=f"if {count} > 8: loss = 2 * loss", below="count += 1")]
    job = run(script(habits), 2, "", [fault("kill", "after step", 3, rank=1)]).succeed()
    torch.testing.assert_close(job.result, undisturbed(run.folder, habits), rtol=0, atol=1e-12)
    assert [f"`{count}`" in each and "in step 10 " in each for each in job.warnings] == [True]


LATE = Habit(
    top="count = 0\ndef weight(): return 2 if count > 11 else 1", loss="loss = weight() * loss", below="count += 1"
)


def test_a_joiner_that_lacks_a_counter_cannot_go_on_alone(run):
    faults = [fault("kill", "after step", 3, rank=1), fault("kill", "after step", 7, worker=0)]
    assert re.search(r"untracked `count`.*is gone", run(script([LATE]), 2, "", faults).end_with(1).stderr)


def test_a_resume_without_a_log_needs_the_counter_mended(run):
    run(script([LATE]), 1, "--max-restarts 0", [fault("term", "after step", 6)]).wait()
    (run.folder / "run/events.jsonl").unlink()
    assert re.search(r"cannot resume.*untracked `count` \(script", run(script([LATE]), 1).end_with(1).stderr)
    job = run(script([LATE._replace(above="count = step.number - 1")]), 1, "--allow changes").succeed()
    torch.testing.assert_close(job.result, undisturbed(run.folder, [LATE]), rtol=0, atol=1e-12)


def test_a_proof_costs_one_micro_batch_for_a_join_and_none_in_other_steps(run):
    inside = "calls += 1\nwith open(f'computed-{os.getpid()}', 'a') as file: print(step.number, file=calls and file)"
    counting = Habit(top="calls = logged = 0", above="logged += 1\nprint(logged)", inside=inside)
    run(script([counting]), 2, "", [fault("kill", "after step", 5, rank=1)]).succeed()
    numbers = [int(each) for path in run.folder.glob("computed-*") for each in path.read_text().split()]
    assert sorted(numbers.count(step) for step in (*range(1, 6), *range(7, 15))) == [6] * 12 + [6 + 2]


@pytest.mark.parametrize(
    ("habit", "init", "words"),
    [
        (
            Habit(top="own = torch.Generator()", loss="loss = loss * torch.rand((), generator=own)"),
            {"exact": True},
            r"exact=True cannot hold.*computed again.*`own` \(script\.py:\d+\)",
        ),
        (
            Habit(top="model.calls = 0", loss="model.calls += 1\nloss = loss * model.calls / 9"),
            {},
            r"keeps changing the attribute model\.calls, and a micro-batch gives another result",
        ),
        (
            Habit(
                top="""
                    class Late(nn.Module):
                        calls = 0
                        def forward(self, x):
                            self.calls += 1
                            return x if self.calls < 999 else 2 * x
                    model.append(Late())
                """
            ),
            {},
            r"keeps changing the attribute model\.4\.calls, and computes with it",
        ),
        (
            Habit(below="if job.is_lead: model[1].p = 0.5"),
            {},
            r"model\.1\.p differs between members, and so does what they load or compute",
        ),
        pytest.param(
            Habit(loss="loss = loss * (1 + job.rank)"),
            {"exact": True},
            "exact=True cannot hold.*on different workers",
            marks=pytest.mark.soak,
        ),
    ],
)
def test_what_depends_on_who_computes_is_refused_without_a_fault(run, habit, init, words):
    assert re.search(f"{words}.*--allow untracked", run(script([habit], **init), 2).end_with(1).stderr)


def test_a_script_that_is_random_in_its_own_way_heals_outside_exact_mode(run):
    noisy = Habit(top="own = np.random.default_rng()", loss="model.last = loss.detach()\nloss = loss * own.random()")
    everyone = [fault("kill", "after step", 10, rank=rank, together=True) for rank in range(2)]
    job = run(script([noisy]), 2, "", [fault("kill", "reduce", 3, rank=1), *everyone]).succeed()
    assert not job.warnings and len(job.events("resumed")) == 1


LEADS_WORK = """
    import reknit, torch
    from faults import Faults
    job = reknit.init(exact=True)
    faults, model = Faults(job), torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    job.track(model=model, optimizer=optimizer)
    for loop in (1, 2):
        if job.is_lead:
            faults.at(f"before loop {loop}")
            model.weight.data.mul_(3).add_(torch.rand(()))
        for step in job.steps(torch.ones(8, 2), global_batch_size=4, micro_batch_size=2, max_steps=3):
            for x in step:
                step.backward(model(x).square().mean())
            optimizer.step()
            faults.at(f"in loop {loop}")
    if job.is_lead:
        torch.save(model.state_dict(), "result.pt")
"""


def test_the_leads_work_before_a_loop_is_done_again_if_it_is_lost(run):
    run.alone(LEADS_WORK).succeed()
    expected = torch.load(run.folder / "result.pt", weights_only=True)
    everyone = [fault("kill", "in loop 2", rank=rank, together=True) for rank in range(2)]
    job = run(LEADS_WORK, 2, "", [fault("kill", "before loop 1"), *everyone]).succeed()
    torch.testing.assert_close(job.result, expected, rtol=0, atol=0)


def test_a_checkpoint_from_inside_a_step_gives_the_code_above_the_inner_loop_its_state_again(run):
    habits = [STATES["a tracked counter"].habit, USES["the loss"]]
    faults = [fault("raise", "reduce", 6, worker=0), fault("kill", "commit", 6, worker=1)]
    job = run(script(habits, exact=True), 2, "", faults).succeed()
    assert job.events("resumed")[0]["step"] == 5
    torch.testing.assert_close(job.result, undisturbed(run.folder, habits, exact=True), rtol=0, atol=0)
