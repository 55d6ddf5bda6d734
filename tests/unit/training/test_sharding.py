"""`job.shard` in a world of one: the bits, the guards and what is refused. `e2e` has the tests with several workers."""

import abc
import copy
import math
import pickle
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from support.launching import ROOT
from support.resuming import warnings_in
from torch import nn, optim

import reknit
from reknit import UsageError
from reknit.training.sharding import memory
from reknit.training.sharding.layout import Layout
from reknit.training.sharding.request import probe

DATA = torch.arange(96.0).view(24, 4).cos()
STOCK = [kind for kind in vars(optim).values() if isinstance(kind, type) and issubclass(kind, optim.Optimizer)]
STOCK = [kind for kind in STOCK if kind not in (optim.Optimizer, optim.LBFGS, optim.SparseAdam)]
levels = pytest.mark.parametrize("level", ["optimizer", "model"])


def small(bias=True):
    return nn.Sequential(nn.Linear(4, 5, bias=bias), nn.Tanh(), nn.Linear(5, 3, bias=bias))


class Script:
    def __init__(self, level=None, build=small, kind=optim.AdamW, init=None, **options):
        self.job = reknit.init(exact=True, **init or {})
        self.model = build()
        self.optimizer = kind(self.model.parameters(), lr=0.01)
        self.job.track(model=self.model, optimizer=self.optimizer)
        if level:
            self.job.shard(getattr(self, level), **options)

    def train(self, steps=3, inside=lambda x: None, before_update=lambda: None, after_update=lambda: None):
        for step in self.job.steps(DATA, global_batch_size=6, micro_batch_size=2, max_steps=steps):
            for x in step:
                inside(x)
                step.backward(self.model(x).float().square().mean())
            before_update()
            self.optimizer.step()
            after_update()
        return self

    def assert_equals(self, other):
        states = ([each.model.state_dict(), each.optimizer.state_dict()["state"]] for each in (self, other))
        torch.testing.assert_close(*states, rtol=0, atol=0)


@levels
@pytest.mark.parametrize("kind", STOCK)
def test_every_stock_optimizer_gives_the_unsharded_bits(level, kind):
    build = partial(small, bias=kind is not optim.Muon)
    Script(level, build, kind).train().assert_equals(Script(None, build, kind).train())


@levels
def test_a_resume_and_a_further_loop_keep_the_bits(tmp_path, level):
    expected = Script().train(4).train(2)
    Script(level, init={"checkpoint_dir": tmp_path}).train(2)
    for _ in range(2):
        Script(level, init={"checkpoint_dir": tmp_path}).train(4).train(2).assert_equals(expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_the_first_use_after_the_loop_may_be_a_copy(tmp_path, duplicate):
    expected, resumed = (Script("model", init={"checkpoint_dir": tmp_path}).train() for _ in range(2))
    assert duplicate(resumed.model)(DATA).equal(expected.model(DATA))


@levels
def test_a_closure_and_a_gather_work(level):
    def train(script):
        for step in script.job.steps(DATA, global_batch_size=6, micro_batch_size=2, max_steps=3):

            def closure(step=step):
                whole = step.gather(script.model)
                for x in step:
                    step.backward(step.splice(whole, script.model(x)).var())
                nn.utils.clip_grad_norm_(script.model.parameters(), 0.01, foreach=True)

            script.optimizer.step(closure)
        return script

    train(Script(level)).assert_equals(train(Script()))


@levels
def test_parameters_that_are_unfrozen_and_added_to_the_optimizer_in_the_loop_are_trained(level):
    def train(level):
        script = Script(level, kind=lambda parameters, lr: optim.Adam(list(parameters)[2:], lr))
        first = script.model[0].requires_grad_(False)

        def unfreeze():
            if not first.weight.requires_grad:
                script.optimizer.add_param_group({"params": first.requires_grad_().parameters()})

        return script.train(after_update=unfreeze)

    train(level).assert_equals(train(None))


def test_the_passes_run_in_the_dtype_and_the_weights_keep_theirs():
    script, seen = Script("model", dtype=torch.bfloat16), set()
    script.model[2].register_forward_hook(lambda module, inputs, output: seen.add((module.weight.dtype, output.dtype)))
    weights = script.train().model.state_dict()
    assert seen == {(torch.bfloat16, torch.bfloat16)}
    torch.testing.assert_close(weights, Script().train().model.state_dict(), rtol=0, atol=0.01)


def test_batch_norm_works_in_a_lower_dtype():
    def build():
        return nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 2))

    norm = Script("model", build, dtype=torch.bfloat16).train().model[0][1]
    assert norm.running_mean.dtype is torch.float32 and norm.running_mean.all() and norm.weight.ne(1).all()


def test_a_block_that_is_called_twice_and_a_compiled_one_keep_the_bits():
    def build(compiles=False):
        block = nn.Linear(4, 4)
        last = torch.compile(nn.Linear(4, 4), backend="aot_eager") if compiles else nn.Linear(4, 4)
        return nn.Sequential(nn.Linear(4, 4), block, nn.Tanh(), block, last)

    Script("model", build).train().assert_equals(Script(None, build).train())
    Script("model", partial(build, True)).train().assert_equals(Script(None, partial(build, True)).train())


def test_the_default_blocks_are_the_layers_of_a_transformer_inside_a_sequential_of_any_class():
    class Stack(nn.Module, abc.ABC):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

        def forward(self, x):
            return self.layers[1](self.layers[0](x))

    def build():
        return nn.Sequential(Stack(), nn.Linear(4, 1))

    script = Script("model", build)
    (options,) = script.job._worker.to_shard.models.values()
    assert options.blocks == [*script.model[0].layers, script.model[1]]
    script.train().assert_equals(Script(None, build).train())
    Script("model", Stack).train().assert_equals(Script(None, Stack).train())


USES = {
    "a state dict": (lambda s: s.model.state_dict(), r"has used model\.0\.weight.*job\.checkpoint"),
    "a copy": (lambda s: copy.deepcopy(s.model), "the model is sharded"),
    "an average": (lambda s: torch._foreach_lerp_([torch.ones(5, 4)], [s.model[0].weight], 0.1), "For an EMA"),
    "a write": (lambda s: s.model[0].weight.data.clamp_(-1, 1), "the model is sharded"),
    "a forward pass": (lambda s: s.model(DATA), r"in the fn of job\.evaluate"),
    "the lead's forward pass": (lambda s: s.job.run_on_lead(lambda: s.model(DATA)), "the model is sharded"),
    "the optimizer's state": (lambda s: s.optimizer.state_dict(), "the state of optimizer"),
    "a moment": (lambda s: s.optimizer.state[s.model[0].weight], "the state of optimizer"),
    "another norm": (lambda s: nn.utils.clip_grad_norm_(s.model.parameters(), 1, "inf"), "other than the 2-norm"),
    "a norm by rows": (lambda s: s.model[0].weight.grad.norm(dim=1), "other than the 2-norm"),
    "clipping by value": (lambda s: nn.utils.clip_grad_value_(s.model.parameters(), 1), "used clamp_ on a gradient"),
    "gradient noise": (lambda s: s.model[0].weight.grad.add_(1), "used add_ on a gradient"),
    "a new parameter": (lambda s: setattr(s.model, "new", nn.Parameter(torch.ones(2))), "cannot follow"),
}


@pytest.mark.parametrize("use", USES)
def test_what_would_see_a_part_of_the_state_is_refused(use):
    script, (action, words) = Script("model"), USES[use]
    with pytest.raises(UsageError, match=words):
        script.train(before_update=lambda: action(script))


def test_with_only_the_optimizer_sharded_just_its_state_is_out_of_reach():
    script, seen = Script("optimizer"), []
    with pytest.raises(UsageError, match="the state of optimizer"):
        script.train(
            before_update=lambda: seen.append(script.model.state_dict()), after_update=script.optimizer.state_dict
        )
    assert seen[0]["0.weight"].isfinite().all()


@levels
@pytest.mark.parametrize("when", ["before_update", "after_update", "on_resume"])
def test_an_optimizers_state_cannot_be_replaced(tmp_path, level, when):
    Script(level, init={"checkpoint_dir": tmp_path}).train(1)
    script = Script(level, init={"checkpoint_dir": tmp_path})
    reset = partial(script.optimizer.load_state_dict, script.optimizer.state_dict())
    hooks = {when: reset}
    script.job.on_resume(hooks.pop("on_resume", lambda: None))
    with pytest.raises(UsageError, match="has replaced the state of optimizer"):
        script.train(**hooks)


def test_the_norms_of_gradients_can_be_read():
    def norms(script):
        seen, weight = [], script.model[0].weight
        script.train(before_update=lambda: seen.extend([weight.grad.norm(), weight.grad.data.mul_(-2).norm(2)]))
        return seen

    torch.testing.assert_close(norms(Script("model")), norms(Script()))


def test_a_plain_backward_is_refused():
    script = Script("model")
    with pytest.raises(UsageError, match=r"write step\.backward"):
        script.train(inside=lambda x: script.model(x).sum().backward())


def test_a_gradient_of_the_input_works_but_cannot_be_differentiated():
    def train(level, **options):
        def attack(x):
            free = x.clone().requires_grad_()
            x.add_(torch.autograd.grad(script.model(free).sum(), free, **options)[0].detach())

        return (script := Script(level)).train(inside=attack)

    train("model").assert_equals(train(None))
    with pytest.raises(UsageError, match="create_graph=True"):
        train("model", create_graph=True)


@pytest.mark.parametrize("blocks", [0, 1])
def test_a_forward_pass_that_writes_to_a_weight_is_refused(blocks):
    def clamp(layer, inputs):
        layer.weight.data.clamp_(-0.1, 0.1)

    script = Script()
    script.model[0].register_forward_pre_hook(clamp)
    script.job.shard(script.model, blocks=script.model[:blocks])
    with pytest.raises(UsageError, match=r"wrote to model\.0\.weight.*would be lost"):
        script.train()


class Normalised(optim.SGD):
    def step(self):
        gradients = [each.grad for each in self.param_groups[0]["params"] if each.grad is not None]
        torch._foreach_div_(gradients, nn.utils.get_total_norm(gradients))
        super().step()


class Noisy(optim.SGD):
    def step(self):
        for each in self.param_groups[0]["params"]:
            if each.grad is not None:
                each.data.add_(torch.rand_like(each))


@levels
@pytest.mark.parametrize(
    ("kind", "words"), [(optim.LBFGS, "one vector"), (Normalised, "depends on the others"), (Noisy, "random numbers")]
)
def test_an_optimizer_that_looks_across_parameters_is_refused(level, kind, words):
    with pytest.raises(UsageError, match=words):
        Script(level, kind=kind).train()


def test_the_probe_measures_the_state_and_leaves_the_optimizer_alone():
    optimizer, calls = optim.Adam(small().parameters(), lr=torch.tensor(0.0)), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    assert probe(optimizer, torch.device("cpu")) == pytest.approx(2, abs=0.01)
    assert not (calls or optimizer.state or optimizer.param_groups[0]["lr"])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda s: s.job.shard(s.model.parameters()), "not a generator"),
        (lambda s: s.job.shard(s.optimizer, copies=0), "copies"),
        (lambda s: (s.job.shard(s.optimizer), s.job.shard(s.model, copies=3)), "copies=3 after copies=2"),
        (lambda s: s.job.shard(s.optimizer, dtype=torch.bfloat16), "are for a model"),
        (lambda s: s.job.shard(s.model, dtype="bfloat16"), "floating-point type"),
        (lambda s: s.job.shard(s.model, blocks=[nn.Linear(1, 1)]), "modules inside the model"),
        (lambda s: s.job.shard(s.model, blocks=s.model[0]), "modules inside the model"),
        (lambda s: s.job.shard(s.model, weights="model.safetensors"), "already has its values"),
        (lambda s: s.job.shard(small()), "not tracked"),
        (lambda s: s.job.shard(optim.SGD(s.model.parameters())), "not tracked"),
        (lambda s: (s.model[0].weight.register_hook(torch.neg), s.job.shard(s.model)), "gradient hook"),
        (lambda s: s.train(after_update=lambda: s.job.shard(s.model)), "before the loop"),
    ],
)
def test_a_bad_call_is_explained(call, words):
    script = Script()
    with pytest.raises(UsageError, match=words):
        call(script)
        script.train()


def test_state_that_does_not_fit_is_refused_before_training(monkeypatch):
    monkeypatch.setattr(memory, "device_bytes", lambda device: 300)
    with pytest.raises(UsageError, match=r"any number of workers.*job\.shard\(model\)"):
        Script("optimizer").train()


def test_without_save_frozen_a_weight_that_is_in_no_file_is_saved_once(tmp_path, capsys):
    def build():
        model = small()
        model[0].requires_grad_(False)
        return model

    for level in ("optimizer", "model"):
        init = {"checkpoint_dir": tmp_path / level, "save_frozen": False}
        Script(level, build, init=init).train(2)
        Script(level, build, init=init).train(4).assert_equals(Script(None, build).train(4))
    assert "0.weight" in reknit.load_checkpoint(tmp_path / "model")["model"]
    with pytest.warns(UserWarning, match="lacks the parameters"):
        assert "0.weight" not in reknit.load_checkpoint(tmp_path / "optimizer")["model"]
    assert len(list(tmp_path.glob("model/frozen-*.part"))) == 1 and not warnings_in(capsys)


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


def on_meta(build):
    def built():
        with torch.device("meta"):
            return build()

    return built


def test_a_model_on_the_meta_device_is_filled_by_its_own_layers_or_by_a_function():
    first, second = (Script("model", on_meta(tied)).train() for _ in range(2))
    first.assert_equals(second)
    assert first.model[2].weight is first.model[0].weight and first.model[1].num_batches_tracked == 3

    def initialise(module):
        for each in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            each.fill_(1)

    expected = Script(None, lambda: torch.no_grad()(tied().apply)(initialise)).train()
    Script("model", on_meta(tied), param_init_fn=initialise).train().assert_equals(expected)
    with pytest.raises(UsageError, match="param_init_fn has not given it a value"):
        Script("model", on_meta(small), param_init_fn=lambda module: None).train()


def test_what_travels_as_a_plain_attribute_is_filled_too():
    def build():
        model = small()
        model.register_buffer("frequencies", torch.empty(3), persistent=False)
        model.reset_parameters = lambda: model.frequencies.fill_(2)
        model.decayed = list(model.parameters())
        return model

    assert Script("model", on_meta(build)).train().model.frequencies.tolist() == [2, 2, 2]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_a_mask_that_nothing_fills_is_not_left_as_zeros(tmp_path, dtype):
    def build():
        model = small()
        model.register_buffer("mask", torch.ones(3, dtype=dtype))
        return model

    with pytest.raises(UsageError, match="mask was built on the meta device"):
        Script("model", on_meta(build)).train()
    save_file(build().state_dict(), tmp_path / "all.safetensors")
    assert Script("model", on_meta(build), weights=tmp_path).train().model.mask.all()


def test_a_model_on_the_meta_device_is_filled_from_safetensors(tmp_path):
    expected = Script(None, lambda: tied().bfloat16().float())
    state = {key: each.bfloat16() if each.dim() else each for key, each in expected.model.state_dict().items()}
    del state["0.weight"]  # A tied weight is saved under only one of its keys.
    save_file({"0.bias": state.pop("0.bias")}, tmp_path / "first.safetensors")
    save_file(state, tmp_path / "second.safetensors")
    expected.train().assert_equals(Script("model", on_meta(tied), weights=tmp_path).train())
    for build, path, words in [
        (tied, tmp_path / "second.safetensors", r"lacks 0\.bias"),
        (tied, tmp_path / "absent", "there is no safetensors file"),
        (small, tmp_path, "has the shape"),
    ]:
        with pytest.raises(UsageError, match=words):
            Script("model", on_meta(build), weights=path).train()


def test_the_slices_of_a_layout_hold_every_element_once():
    generator = torch.Generator().manual_seed(0)
    for world_size in range(1, 9):
        parameters = [torch.rand(int(size), 3) for size in torch.randint(40, (6,), generator=generator)]
        layout = Layout(parameters, torch.float32, world_size)
        slices = torch.zeros(world_size, layout.width)
        for own, pieces in zip(slices, layout.pieces, strict=True):
            for parameter, in_parameter, in_slice in pieces:
                own[in_slice] += parameter.view(-1)[in_parameter]
        assert all(view.equal(parameter) for parameter, view in layout.views(slices.view(-1)).items())


def fewest_gpus(level, width, hidden, layers, is_tied, *, has_lora=False):
    """For a Llama 3, as a job would work it out. FSDP2 is given the same room for what is gathered."""
    matrices = [(width, width), (1024, width), (1024, width), (width, width), *[(hidden, width)] * 3]

    def unit(shapes, adapted=()):
        dtype = torch.bfloat16 if has_lora else torch.float32
        base = [nn.Parameter(torch.empty(each, dtype=dtype, device="meta"), not has_lora) for each in shapes]
        return base + [nn.Parameter(torch.empty(16, side, device="meta")) for each in adapted for side in each]

    def gathered(own, copies):
        return sum(each.numel() * 2 * (copies + each.requires_grad) for each in own)

    blocks = [unit([*matrices, width, width], matrices * has_lora) for _ in range(layers)]
    ends = [unit([(128_256, width)]) for _ in range(2 - is_tied)]
    parameters = [each for own in (*ends, *blocks) for each in own]
    in_turn = max(gathered(blocks[0], 3), gathered(ends[0], 1) * (not is_tied))
    largest = max(sum(each.nbytes for each in own if each.requires_grad) for own in (ends[0], blocks[0]))
    working = (gathered(ends[0], 1) * is_tied + in_turn + 2 * largest) * (level in ("model", "FSDP2")) + 16 * 10**9
    if level == "FSDP2":
        state = sum(each.nbytes * (1 + 3 * each.requires_grad) for each in parameters)
        return str(math.ceil(state / (0.9 * memory.device_bytes(None) - working)))
    holdings = SimpleNamespace(
        parameters=parameters,
        numbers={each: at for at, each in enumerate(parameters)},
        weights=dict(enumerate(parameters)) if level == "model" else {},
        optimizers={"optimizer": optim.AdamW(parameters)},
        frozen={at for at, each in enumerate(parameters) if not each.requires_grad},
    )
    fewest = memory.Memory(holdings, {"optimizer": 2}, 2, torch.device("cpu"), working).fewest_workers
    return str(fewest if level or fewest == 1 else None).replace("None", "does not fit")


def test_the_manuals_table_of_what_fits_is_what_a_job_would_say(monkeypatch):
    monkeypatch.setattr(memory, "device_bytes", lambda device: 80 << 30)
    shapes = {"1B": (2048, 8192, 16, True), "3B": (3072, 8192, 28, True), "8B": (4096, 14336, 32, False)}
    shapes["70B"] = 8192, 28672, 80, False
    rows = [
        [
            name,
            *(fewest_gpus(level, *each) for level in (None, "optimizer", "model", "FSDP2")),
            *(fewest_gpus(level, *each, has_lora=True) for level in ("model", "FSDP2")),
        ]
        for name, each in shapes.items()
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    assert table in (ROOT / "docs/how-to/shard-a-large-model.md").read_text("utf-8"), table
