"""Further passes over a step, and gathers, against plain PyTorch on the whole batch."""

import pytest
import torch
import torch.nn.functional as F
from support.resuming import DATA, warnings_in
from torch import nn

import reknit
from reknit import UsageError

STEPS = 4
BATCHES = DATA.split(8) * (STEPS // 2)


def steps_of(job, data=DATA, **options):
    return job.steps(
        data, **{"global_batch_size": 8, "micro_batch_size": 3, "shuffle": False, "max_steps": STEPS} | options
    )


def network(outputs=4):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, outputs)).double()


def compare(recipe, tmp_path):
    """`recipe()` gives the objects to track, and a function that takes a step by calling `one_pass(loss_of)`."""
    torch.manual_seed(0)
    expected, take_step = recipe()
    modules = [each for each in expected.values() if isinstance(each, nn.Module)]
    for batch in BATCHES:

        def plain_pass(loss_of, batch=batch):
            for module in modules:
                module.zero_grad()
            (loss := loss_of(batch)).backward()
            return loss.item()

        take_step(plain_pass)

    for last in (2, STEPS):
        job = reknit.init(checkpoint_dir=tmp_path)
        actual, take_step = recipe()
        job.track(**actual)
        for step in steps_of(job, max_steps=last):

            def one_pass(loss_of, step=step):
                for x in step:
                    step.backward(loss_of(x))
                return step.loss

            take_step(one_pass)
    for name, each in expected.items():
        if isinstance(each, nn.Module):
            torch.testing.assert_close(actual[name].state_dict(), each.state_dict(), rtol=1e-8, atol=1e-8)


def gan():
    g, d = network(), network(1)
    for_g, for_d = torch.optim.Adam(g.parameters(), 0.05), torch.optim.Adam(d.parameters(), 0.05)

    def take_step(one_pass):
        one_pass(lambda x: F.softplus(-d(x)).mean() + F.softplus(d(g(x.sin()).detach())).mean())
        for_d.step()
        one_pass(lambda x: F.softplus(-d(g(x.sin()))).mean())
        for_g.step()

    return {"g": g, "d": d, "for_g": for_g, "for_d": for_d}, take_step


def sam():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def take_step(one_pass):
        one_pass(lambda x: model(x).square().mean())
        norm = nn.utils.get_total_norm([each.grad for each in model.parameters()])
        ascent = {each: 0.05 * each.grad / norm for each in model.parameters()}
        for each, change in ascent.items():
            each.data += change
        one_pass(lambda x: model(x).square().mean())
        for each, change in ascent.items():
            each.data -= change
        optimizer.step()

    return {"model": model, "optimizer": optimizer}, take_step


def lbfgs():
    model = network()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def take_step(one_pass):
        optimizer.step(lambda: one_pass(lambda x: (model(x) - x.sin()).square().mean()))

    return {"model": model, "optimizer": optimizer}, take_step


@pytest.mark.parametrize("recipe", [gan, sam, lbfgs])
def test_several_passes_train_as_plain_pytorch_does(recipe, tmp_path, capsys):
    compare(recipe, tmp_path)
    assert warnings_in(capsys) == []


@pytest.fixture
def job():
    job, model = reknit.init(), network()
    job.model, job.optimizer = model, torch.optim.SGD(model.parameters(), 0.1)
    job.track(model=model, optimizer=job.optimizer)
    return job


class Noisy:
    reads = 0

    def __len__(self):
        return 10

    def __getitem__(self, index):
        Noisy.reads += 1
        return index + torch.rand(())


@pytest.mark.parametrize("data", [Noisy(), reknit.Shards([range(4), range(4, 10)], lambda part: map(float, part))])
def test_each_pass_has_the_same_samples_whatever_the_last_did_to_them(job, data):
    seen = []
    for step in steps_of(job, data, shuffle=True, epochs=2, max_steps=None):
        passes, reads = [], Noisy.reads
        for _ in range(3):
            passes.append([(x.tolist(), x.zero_())[0] for x in step])
        assert passes[0] == passes[1] == passes[2]
        seen += [int(each) for batch in passes[0] for each in batch]
        assert step.number == 1 or Noisy.reads - reads <= step.samples, "they were loaded again"
    assert sorted(seen) == sorted([*range(10)] * 2)


def test_random_numbers_are_fresh_in_each_pass_but_repeat_in_one_closure(job):
    job.track(lbfgs=(optimizer := torch.optim.LBFGS(job.model.parameters(), max_iter=2)))
    draws = []

    def one_pass():
        draws.append(())
        for x in step:
            draws[-1] += (torch.rand(()).item(),)
            step.backward(job.model(x).square().mean())
        return step.loss

    for step in steps_of(job, max_steps=1):  # noqa: B007
        one_pass(), one_pass(), optimizer.step(one_pass), optimizer.step(one_pass), one_pass()
    assert [draws.index(each) for each in draws] == [0, 1, 2, 2, 4, 4, 6]


def test_the_loss_and_the_metrics_are_the_latest_passs(job):
    for step in steps_of(job, max_steps=1):
        for name, value in (("first", 1.0), ("second", 2.0)):
            for x in step:
                step.backward(job.model(x).sum() * 0 + value)
                step.record(**{name: value})
            assert (step.loss, step.metrics, step.samples) == (value, {name: value}, 8)


def test_a_closure_gets_the_rate_of_its_own_step(job):
    rates, scaling = [], reknit.LinearScaling(4, warmup_steps=0)
    for step in job.steps(DATA, micro_batch_size=4, micro_batches_per_worker=1, max_steps=2, lr_scaling=scaling):

        def closure(step=step):
            rates.append(job.optimizer.param_groups[0]["lr"])
            for x in step:
                step.backward(job.model(x).mean())

        job.optimizer.step(closure)
    assert rates == [0.025, 0.025] and job.optimizer.param_groups[0]["lr"] == 0.1


def inner_loop(job, step, inside=lambda: None):
    for x in step:
        step.backward(job.model(x).mean())
        inside()


MISTAKES = {
    "closure without a loop": (lambda job, step: job.optimizer.step(lambda: 0.0), "has no inner loop"),
    "closure in the loop": (
        lambda job, step: inner_loop(job, step, lambda: job.optimizer.step(lambda: 0.0)),
        "before the step's gradient was complete",
    ),
    "update in a further pass": (
        lambda job, step: (inner_loop(job, step), inner_loop(job, step, job.optimizer.step)),
        "before the step's gradient was complete",
    ),
    "nested": (lambda job, step: inner_loop(job, step, lambda: list(step)), "inside the inner loop"),
    "gather inside": (lambda job, step: inner_loop(job, step, lambda: step.gather(job.model)), "inside the inner loop"),
    "gather alone": (lambda job, step: step.gather(job.model), "was not iterated"),
    "call in a gather": (
        lambda job, step: step.gather(lambda x: job.run_on_lead(list)),
        "inside the fn of step.gather",
    ),
    "splice outside": (lambda job, step: step.splice(step.gather(job.model), DATA), "belongs inside the inner loop"),
    "splice ungathered": (lambda job, step: [step.splice(DATA, x) for x in step], "no step.gather of this step"),
    "splice other rows": (
        lambda job, step: [step.splice(keys, x[:1]) for keys in [step.gather(job.model)] for x in step],
        r"shape \(1, 4\) for this micro-batch.* \(3, 4\)",
    ),
    "splice with a weight": (
        lambda job, step: [
            step.backward(step.splice(keys, job.model(x)).sum(), weight=1)
            for keys in [step.gather(job.model)]
            for x in step
        ],
        "takes no weight",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_explained(job, mistake):
    act, advice = MISTAKES[mistake]
    with pytest.raises(UsageError, match=advice):
        for step in steps_of(job):
            act(job, step)


def test_a_step_that_has_ended_cannot_be_passed_over_again(job):
    steps = []
    with pytest.raises(UsageError, match="step 1, which has ended"):
        for step in steps_of(job):
            steps.append(step)
            inner_loop(job, steps[0])


def clip_loss(images, texts, temperature):
    logits = F.normalize(images, dim=1) @ F.normalize(texts, dim=1).T * temperature.exp()
    labels = torch.arange(len(logits))
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("views", [1, 2])
@pytest.mark.parametrize("micro", [1, 3, 8])
def test_spliced_gradients_are_those_of_the_whole_batch(micro, views, exact):
    job = reknit.init(exact=exact)
    towers, scale = nn.ModuleList([network(), network()]), nn.ParameterList([torch.tensor(1.5).double()])
    job.track(towers=towers, scale=scale)
    parameters = [*towers.parameters(), scale[0]]

    def embed(x):
        x = torch.cat([x * (1 + view) for view in range(views)])
        return towers[0](x), towers[1](x.cos())

    wanted = []
    for batch in DATA[:15].split(8):
        loss = clip_loss(*embed(batch), scale[0])
        wanted.append((loss.item(), torch.autograd.grad(loss, parameters)))
    for step in steps_of(job, DATA[:15], micro_batch_size=micro, epochs=1):
        gathered = step.gather(embed)
        for x in step:
            step.backward(clip_loss(*map(step.splice, gathered, embed(x)), scale[0]))
        actual = step.loss, tuple(each.grad for each in parameters)
        torch.testing.assert_close(actual, wanted[step.number - 1], rtol=1e-10, atol=1e-10)
    assert step.number == 2


def test_a_gather_has_the_next_passs_random_numbers_and_leaves_no_trace():
    job, model = reknit.init(), nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()).double()
    job.track(model=model)
    for step in steps_of(job, max_steps=2):
        seen = []
        for _ in range(2):
            before = torch.get_rng_state(), model[0].running_mean.clone()
            gathered = step.gather(model)
            assert before[0].equal(torch.get_rng_state()) and before[1].equal(model[0].running_mean)
            assert not gathered.requires_grad and torch.cat([model(x) for x in step]).equal(gathered)
            seen.append(gathered)
        assert not seen[0].equal(seen[1])
    assert model[0].num_batches_tracked == 4


def test_strings_from_the_batch_are_gathered_in_the_steps_order(job):
    names = list("abcdefgh")
    for step in steps_of(job, list(zip(DATA, names, strict=False)), micro_batch_size=4, max_steps=1):
        assert step.gather(lambda batch: {"names": batch[1]}) == {"names": names}
        list(step)


def by_mask(batch):
    return batch[0][batch[1]], batch[0][~batch[1]]


def masked_steps(job):
    """Both tensors of `by_mask` have six rows, and the middle micro-batch has two of each, in different places."""
    mask = torch.tensor([1, 0, 0, 0, 1, 1, 0, 0, 1, 1, 1, 0]).bool()
    return steps_of(job, list(zip(DATA, mask, strict=False)), global_batch_size=12, micro_batch_size=4, max_steps=1)


def test_tensors_of_one_length_are_each_spliced_in_their_own_rows(job):
    for step in masked_steps(job):
        gathered = step.gather(by_mask)
        for batch in step:
            assert all(
                step.splice(whole, own).equal(whole) for whole, own in zip(gathered, by_mask(batch), strict=True)
            )


def test_a_copy_that_could_be_of_either_gathered_tensor_is_refused(job):
    with pytest.raises(UsageError, match=r"the very tensor that step\.gather returned"):
        for step in masked_steps(job):
            copy = step.gather(by_mask)[1].clone()
            for batch in step:
                assert step.splice(copy, by_mask(batch)[1]).equal(copy)


def test_a_list_before_a_gathered_tensor_does_not_move_its_rows(job):
    for step in steps_of(job, max_steps=1):
        items, whole = step.gather(lambda x: (list(x), x))
        for x in step:
            assert step.splice(whole, x).equal(whole) and step.splice(torch.stack(items), x).equal(whole)


@pytest.mark.parametrize(("change", "count"), [(lambda x: x.bfloat16().double(), 0), (torch.cos, 1)])
def test_rows_that_are_not_the_gathered_ones_get_a_warning(job, capsys, change, count):
    for step in steps_of(job, max_steps=3):
        whole = step.gather(lambda x: x)
        for x in step:
            step.splice(whole, change(x))
    assert sum("not what step.gather computed" in each for each in warnings_in(capsys)) == count
