"""Resumes of models and optimizers from bitsandbytes, and of other modules that cannot load all that they save."""

import copy

import bitsandbytes as bnb
import pytest
import torch
from safetensors.torch import load_file
from support.scripts.low_bit import BASES, build, optimizer_for
from torch import nn

import reknit
from reknit import cli
from reknit.errors import UsageError
from reknit.training.state import loading
from reknit.training.state.checksums import checksum
from reknit.training.state.extra_entries import find_layers, load_module
from reknit.training.tensors import tensors_in

DATA = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
OPTIMIZERS = ["AdamW8bit", "PagedAdamW8bit", "PagedAdamW32bit", "Lion8bit", "AdEMAMix8bit"]
pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers are not supported", "ignore:.*save_frozen=False")


def train(folder, steps, base="double", optimizer="torch", *, base_seed=0, prepare=None, below=None, **init):
    job = reknit.init(checkpoint_dir=folder, exact=True, **init)
    model = build(base, base_seed=base_seed)
    optimizer = optimizer_for(model, optimizer)
    if prepare:
        prepare(model)
    job.track(model=model, optimizer=optimizer)
    for step in job.steps(DATA, global_batch_size=4, micro_batch_size=2, max_steps=steps):
        for x in step:
            step.backward(model(x).square().mean())
        optimizer.step()
        if below:
            below(model)
    return checksum(model.state_dict()), checksum(optimizer.state_dict())


@pytest.mark.parametrize("save_frozen", [True, False])
@pytest.mark.parametrize("base", BASES)
def test_a_quantized_model_resumes(tmp_path, capsys, base, save_frozen):
    assert train(tmp_path, 2, base, save_frozen=save_frozen) != (expected := train(None, 4, base))
    assert train(tmp_path, 4, base, save_frozen=save_frozen) == expected
    assert "warning" not in capsys.readouterr().err
    saved = [key for key in reknit.load_checkpoint(tmp_path)["model"] if "adapter" not in key and "bias" not in key]
    assert bool(saved) == save_frozen, "the scales are left out with their weights"


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_optimizer_resumes(tmp_path, capsys, optimizer):
    train(tmp_path, 2, optimizer=optimizer)
    assert train(tmp_path, 4, optimizer=optimizer) == train(None, 4, optimizer=optimizer)
    assert "warning" not in capsys.readouterr().err


def test_a_resumed_optimizer_has_the_overrides_that_its_first_step_would_have_read(tmp_path, monkeypatch):
    def override(model):
        monkeypatch.setattr(bnb.optim.GlobalOptimManager.get_instance(), "index2config", {})
        monkeypatch.setattr(bnb.optim.GlobalOptimManager.get_instance(), "pid2config", {})
        triples = [(model[0].adapter, "weight", {"lr": 0.1})]
        monkeypatch.setattr(bnb.optim.GlobalOptimManager.get_instance(), "module_weight_config_triple", triples)

    plain, options = train(None, 4, optimizer="AdamW8bit"), {"optimizer": "AdamW8bit", "prepare": override}
    train(tmp_path, 2, **options)
    assert train(tmp_path, 4, **options) == train(None, 4, **options) != plain


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_keeps_the_tensors_that_it_is_given(name):
    model = build("nf4")
    source, joiner = optimizer_for(model, name), optimizer_for(model, name)
    model(DATA).sum().backward()
    source.step()
    given = copy.deepcopy(source.state_dict())
    loading.load_optimizer(joiner, given)
    assert loading.keeps_tensors(joiner) and checksum(joiner.state_dict()) == checksum(source.state_dict())
    assert set(map(id, tensors_in(list(joiner.state.values())))) == set(map(id, tensors_in(given)))


def test_an_optimizer_with_a_hook_on_its_load_may_not_keep_them():
    optimizer = optimizer_for(nn.Linear(2, 2), "torch")
    assert loading.keeps_tensors(optimizer)
    optimizer.register_load_state_dict_pre_hook(lambda _, state: copy.deepcopy(state))
    assert not loading.keeps_tensors(optimizer)


@pytest.mark.parametrize("base", ["nf4", "fp4", "int8"])
def test_a_checkpoint_replaces_another_base_with_its_scales(tmp_path, base):
    train(tmp_path, 2, base)
    assert train(tmp_path, 4, base, base_seed=1) == train(None, 4, base)


@pytest.mark.parametrize(
    ("saved", "now", "complaint"),
    [
        ({}, {"base_seed": 1}, r"model\.0\.base\.weight\.quant_state\S+ \(and 1 more\) has another value here"),
        ({"base": "nf4"}, {"base": "fp4"}, r"bitsandbytes__fp4 \(and 3 more\) is in only one"),
        ({"base": "nf4"}, {"base": "double"}, r"nested_absmax \(and 3 more\) is in only one"),
        ({"save_frozen": False}, {"base_seed": 1}, "has another value than when the job began"),
    ],
)
def test_a_base_that_cannot_be_replaced_is_refused(tmp_path, saved, now, complaint):
    train(tmp_path, 2, **saved)
    with pytest.raises(UsageError, match=complaint):
        train(tmp_path, 4, **now)


def test_an_8_bit_layer_loads_after_its_first_forward_pass():
    source, joiner = build("int8"), build("int8", base_seed=1)
    assert not joiner(DATA).equal(source(DATA))
    load_module(joiner, source.state_dict(), "model")
    assert joiner(DATA).equal(source(DATA))


class Scaled(nn.Linear):
    """Its load drops the scale, and reports nothing."""

    def __init__(self, scale):
        super().__init__(2, 2)
        self.scale = scale

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}scale"] = torch.as_tensor(self.scale)

    def _load_from_state_dict(self, state, prefix, *rest):
        del state[f"{prefix}scale"]
        super()._load_from_state_dict(state, prefix, *rest)


def test_an_entry_that_a_load_drops_in_silence_is_carried_or_refused():
    state = Scaled(2.0).state_dict()
    load_module(in_a_tensor := Scaled(torch.tensor(3.0)), state, "model")
    assert in_a_tensor.scale == 2
    with pytest.raises(UsageError, match=r"model\.scale has another value"):
        load_module(Scaled(3.0), state, "model")


def test_a_renamed_parameter_is_no_extra_entry():
    model = nn.Sequential(nn.Linear(2, 2), Scaled(1.0))
    model[0].register_state_dict_post_hook(lambda _, state, *rest: state.update(other=state.pop("0.weight")))
    assert find_layers(model, model.state_dict()) == [{"1.weight": False, "1.bias": False, "1.scale": True}]


def as_on_a_cpu_that_repacks(model):
    for layer in model:
        assert "support_avx512bf16_for_cpu" in vars(layer.base)
        layer.base.support_avx512bf16_for_cpu = True


@torch.no_grad()
def evaluate(model):
    model.eval()(DATA)
    model.train()


@pytest.mark.parametrize("base", ["nf4", "double"])
def test_an_evaluation_does_not_repack_the_base(base):
    assert train(None, 4, base, prepare=as_on_a_cpu_that_repacks, below=evaluate) == train(None, 4, base)


def test_a_base_that_is_repacked_already_is_refused():
    model = build("double")
    bnb.functional._convert_weight_packed_for_cpu(model[1].base.weight.data, model[1].base.weight.quant_state)
    with pytest.raises(UsageError, match=r"has repacked the 4-bit layer 1\.base"):
        reknit.init().track(model=model)


def test_an_export_has_all_that_bitsandbytes_needs(tmp_path):
    train(tmp_path / "run", 2)
    assert cli.main(["checkpoint", "export", str(tmp_path / "run"), str(tmp_path / "model.safetensors")]) == 0
    tensors = load_file(tmp_path / "model.safetensors")
    scales = {key: each for key, each in tensors.items() if key.startswith("0.base.weight.")}
    weights = (
        bnb.nn.Params4bit.from_prequantized(tensors["0.base.weight"], scales, device="cpu"),
        build("double")[0].base.weight,
    )
    assert torch.equal(*(bnb.functional.dequantize_4bit(each.data, each.quant_state) for each in weights))


@pytest.mark.parametrize(
    ("base", "sharded", "complaint"),
    [
        ("nf4", "model", "0.base.weight is a Params4bit"),
        ("int8", "model", "0.base.weight is a Int8Params"),
        ("nf4", "optimizer", "bitsandbytes' PagedAdamW8bit cannot be sharded"),
    ],
)
def test_sharding_is_refused_by_name(base, sharded, complaint):
    job, model = reknit.init(), build(base)
    parts = {"model": model, "optimizer": optimizer_for(model, "PagedAdamW8bit" if sharded == "optimizer" else "torch")}
    job.track(**parts)
    with pytest.raises(UsageError, match=complaint):
        job.shard(parts[sharded])
        next(iter(job.steps(DATA, global_batch_size=4, micro_batch_size=2, max_steps=1)))
