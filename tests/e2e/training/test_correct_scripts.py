"""Habits that do no harm. A script with any of them gets no warning and no refusal, through a kill and a resume."""

import pytest
import torch
from support.composed import Habit, script, undisturbed
from support.jobs import fault

SAMPLING = "if job.is_lead and step.number % 3 == 0:"
HABITS = {
    # Timers and counters.
    "a timer": Habit(top="began = time.time()", below="elapsed = time.time() - began"),
    "a timer for each step": Habit(
        top="last = time.monotonic()", below="took, last = time.monotonic() - last, time.monotonic()"
    ),
    "a timer in the inner loop": Habit(
        top="busy = 0", inside="start = time.perf_counter()", loss="busy += time.perf_counter() - start"
    ),
    "a list of times": Habit(top="times = collections.deque(maxlen=5)", below="times.append(time.time())"),
    "a step counter for the log": Habit(top="logged = 0", below="logged += 1\nprint(logged, index)"),
    "a count of tokens": Habit(top="tokens = 0", inside="tokens += x.numel()"),
    "a count of classes": Habit(
        top="classes = torch.zeros(4).double()", inside="classes += (y > 0).sum(0)", after="print(classes)"
    ),
    # Running losses.
    "a running loss": Habit(top="running = 0.0", below="running += step.loss", after="print(running)"),
    "a running loss as a tensor": Habit(top="total = torch.zeros(()).double()", loss="total += loss.detach()"),
    "a smoothed loss": Habit(
        top="smooth = None", below="smooth = step.loss if smooth is None else 0.9 * smooth + 0.1 * step.loss"
    ),
    "a list of losses": Habit(top="losses = []", below="losses.append(step.loss)", after="print(losses)"),
    "a meter": Habit(
        top="""
            class Meter:
                def __init__(self): self.sum = self.count = 0
                def add(self, value): self.sum, self.count = self.sum + value, self.count + 1
            meter = Meter()
        """,
        loss="meter.add(loss.item())",
    ),
    "a dict of metrics": Habit(
        top="sums = collections.defaultdict(float)",
        loss="step.record(size=out.abs().mean())",
        below="sums['size'] += step.metrics['size']",
    ),
    "the best loss": Habit(top="lowest = math.inf", below="lowest = min(lowest, step.loss)", after="print(lowest)"),
    "kept outputs": Habit(top="outputs = []", loss="outputs.append(out.detach())", after="print(len(outputs))"),
    # Progress and logs.
    "a progress bar around the steps": Habit(
        top="from tqdm import tqdm\nplain = wrap\nwrap = lambda steps: tqdm(plain(steps), file=io.StringIO())"
    ),
    "a progress bar by hand": Habit(
        top="import tqdm as bars\nbar = bars.tqdm(file=io.StringIO(), disable=not job.is_lead)",
        below="bar.update()\nbar.set_postfix(loss=step.loss)",
    ),
    "a log file": Habit(
        top="log = open(os.devnull, 'a')",
        below="if job.is_lead: print(json.dumps({'loss': step.loss}), file=log)",
        after="log.close()",
    ),
    "a logger": Habit(
        top="logger = logging.getLogger('train')", below="logger.info('%s', optimizer.param_groups[0]['lr'])"
    ),
    "a log that the lead opens late": Habit(
        top="late = None", below="if job.is_lead: (late := late or io.StringIO()).write('.')"
    ),
    "the gradients' norms": Habit(
        gradient="norms = {name: each.grad.norm() for name, each in model.named_parameters()}"
    ),
    "the last gradients": Habit(
        gradient="gradients = [each.grad.clone() for each in model.parameters()]", after="print(gradients[0])"
    ),
    "the size of the update": Habit(
        gradient="old = [each.detach().clone() for each in model.parameters()]",
        below="moves = [each.detach() - was for each, was in zip(model.parameters(), old)]",
    ),
    "the distance from the start": Habit(
        top="initial = copy.deepcopy(model.state_dict())",
        below="drift = (model[0].weight - initial['0.weight']).norm().item()",
    ),
    "a hook from the start": Habit(
        top="seen = {}\nmodel[0].register_forward_hook(lambda *given: seen.update(last=given[2].detach()))"
    ),
    "a hook for a moment": Habit(
        above="handle = model[3].register_forward_hook(lambda *given: None)", below="handle.remove()"
    ),
    "an attribute for the log": Habit(loss="model.last_output = out.detach()"),
    "an attribute of the lead's": Habit(
        top="model.note = ''", below="if job.is_lead: model.note = f'step {step.number}'"
    ),
    "a figure on the model": Habit(below="if job.is_lead: model.figure = io.BytesIO()"),
    # Skipped steps.
    "a step skipped for its number": Habit(gradient="skips |= step.number in (2, 7)"),
    "a warm-up without updates": Habit(gradient="skips |= step.number < 3"),
    "a step skipped for a spike": Habit(
        top="skipped = 0", gradient="if step.loss > 1.4: skips, skipped = True, skipped + 1"
    ),
    "a step that is cleared": Habit(gradient="if step.number % 5 == 0: optimizer.zero_grad()"),
    # The lead's own work.
    "sampling on the lead": Habit(
        below=f"{SAMPLING}\n    with torch.no_grad(): sample = model(torch.randn(2, 4).double())"
    ),
    "sampling with a generator": Habit(
        top="sampler = torch.Generator().manual_seed(0)", below=f"{SAMPLING} print(torch.rand(1, generator=sampler))"
    ),
    "sampling from a copy": Habit(
        below=f"{SAMPLING}\n    frozen = copy.deepcopy(model).eval()\n    print(frozen(X[:1]))"
    ),
    "sampling from a second model": Habit(
        top="second = copy.deepcopy(model)",
        below=f"{SAMPLING}\n    second.load_state_dict(model.state_dict())\n    second(X)",
    ),
    "a save by hand": Habit(
        below=f"{SAMPLING}\n    saved = copy.deepcopy(model.state_dict())\n    torch.save(saved, io.BytesIO())"
    ),
    "an evaluation": Habit(
        below="if step.number % 4 == 0: score = job.evaluate(X, lambda x: {'y': model(x).mean()}, micro_batch_size=8)"
    ),
    # State that is tracked, or that follows from the step.
    "a weight from the step's number": Habit(
        above="ramp = min(1, step.number / 9)", loss="loss = loss + ramp * out.square().mean()"
    ),
    "a tracked schedule": Habit(
        top="job.track(heat=(heat := {'now': 2.0}))",
        above="heat['now'] *= 0.9\nnow = heat['now']",
        loss="loss = loss / now",
    ),
    "a tracked average": Habit(
        top="job.track(average=(average := torch.optim.swa_utils.AveragedModel(model)))",
        below="average.update_parameters(model)",
    ),
    "tracked best weights": Habit(
        top="job.track(best=(best := {'loss': 9.0}))",
        below="if step.loss < best['loss']: best.update(loss=step.loss, at=copy.deepcopy(model.state_dict()))",
        after="print(best)",
    ),
    "a scheduler": Habit(top="decay = torch.optim.lr_scheduler.StepLR(optimizer, 3)", below="decay.step()"),
    "a scheduler that has done its work": Habit(top="spent = torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)"),
    "a teacher": Habit(
        top="teacher = copy.deepcopy(model).eval()", loss="loss = loss + (out - teacher(x).detach()).square().mean()"
    ),
    "perturbed weights": Habit(
        above="shaken = {key: each.detach() + 1e-3 * torch.randn_like(each) for key, each in model.named_parameters()}"
    ),
    "a dataset that the loop changes": Habit(
        top="data.gain = 1.0\ndata.change = lambda x: x * data.gain", below="if step.number in (3, 4): data.gain *= 0.9"
    ),
    "a dropout that the loop changes": Habit(below="model[1].p = 0.01 * step.number"),
    # Look-alikes of state.
    "a counter that times the lead's evaluation": Habit(
        top="done = 0", above="if done % 3 == 0 and job.is_lead: loss = model(X).mean()", below="done += 1"
    ),
    "a statistic that is near a weight": Habit(
        top="norm = model[0].weight.detach().clone()",
        below="norm = norm + 1e-3 * X[step.number : step.number + 8]",
    ),
    "a clone that is named as an attribute is": Habit(
        below="weight = model[0].weight.detach().clone()", after="print([each.weight.shape for each in model[::3]])"
    ),
}
GROUPS = 4


def check(run, habits, **options):
    expected = undisturbed(run.folder, habits, **options)
    everyone = [fault("kill", "after step", 10, rank=rank, together=True) for rank in range(2)]
    job = run(script(habits, **options), 2, "", [fault("kill", "reduce", 3, lead=True), *everyone]).succeed()
    assert job.warnings == []
    assert [len(job.events(kind)) for kind in ("worker_joined", "resumed")] == [3, 1]
    torch.testing.assert_close(job.result, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("group", range(GROUPS))
def test_a_script_with_many_such_habits_is_quiet(run, group):
    check(run, list(HABITS.values())[group::GROUPS], exact=group < 2, in_a_function=bool(group % 2))


@pytest.mark.soak
@pytest.mark.parametrize("name", HABITS)
def test_a_script_with_one_is_quiet(run, name):
    check(run, [HABITS[name]], exact=len(name) % 2, in_a_function=len(name) % 3 == 0)
