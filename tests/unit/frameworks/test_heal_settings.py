"""The values of `--heal-conf`, and the settings of DeepSpeed and FSDP under `--heal`."""

import ast
import codecs
import json
from datetime import timedelta
from pathlib import Path

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from reknit import UsageError, heal_conf
from reknit.cli import heal
from reknit.frameworks import deepspeed
from reknit.supervisor.process.kept_rank import acts_on_a_kept_rank
from reknit.transformers import sharding_settings


def parse(*texts):
    return heal.parse(texts, frozenset())


def test_values_are_read_as_people_type_them(monkeypatch):
    conf = parse("exact=True, checkpoint-dir=s3://b/a,b,allow=changes,untracked,", "checkpoint_every=5m,shard=model")
    monkeypatch.setenv(heal_conf.VARIABLE, conf.encode())
    assert heal_conf.given() == conf and conf.allow == {"changes", "untracked"}
    expected = {"exact": True, "checkpoint_dir": "s3://b/a,b", "checkpoint_every": timedelta(minutes=5)}
    assert heal_conf.added_to({"seed": 1, "shard": None}) == expected | {"shard": "model", "seed": 1}
    assert parse("checkpoint_every=5,checkpoint_dir=~/a").arguments == {
        "checkpoint_every": 5,
        "checkpoint_dir": str(Path.home() / "a"),
    }
    with pytest.raises(UsageError, match="exact is False in the program, and True in --heal-conf"):
        heal_conf.added_to({"exact": False})


@pytest.mark.parametrize("text", ["exakt=true", "exact", "exact=maybe", "checkpoint_dir=", "shard=all", "seed=-1"])
def test_a_bad_value_is_named(text):
    with pytest.raises(UsageError, match=text.partition("=")[0]):
        parse(text)


@given(st.lists(st.sampled_from([*heal._PARSERS, "=", ",", " ", "1", "0", "true", "2h", "~", "é"])).map("".join))
def test_any_text_is_refused_or_reaches_the_workers_whole(text):
    try:
        conf = parse(text)
    except UsageError:
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(heal_conf.VARIABLE, conf.encode())
        assert heal_conf.given() == conf


def translated(**settings):
    class Arguments(transformers.TrainingArguments):
        def __post_init__(self):
            with sharding_settings.taken_from(self) as self.found:
                super().__post_init__()

    args = Arguments("unused", report_to=[], **settings)
    assert not args.deepspeed and not args.fsdp
    return args.found[0].shard, args


USUAL = {
    **dict.fromkeys(("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto"),
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "bf16": {"enabled": False},
    "steps_per_print": 2000,
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
}


@pytest.mark.parametrize(("stage", "shard"), [(0, None), (1, "optimizer"), (2, "optimizer"), (3, "model")])
@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_a_zero_stage_becomes_a_level_of_sharding(tmp_path, stage, shard, mark):
    zero = {"stage": stage, "reduce_bucket_size": 5e8, "offload_param": {"device": "none", "pin_memory": True}}
    (file := tmp_path / "zero.json").write_bytes(mark + json.dumps(USUAL | {"zero_optimization": zero}).encode())
    found, args = translated(deepspeed=str(file), optim="adafactor")
    assert (found, args.optim) == (shard, "adamw_torch")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}, "offloads"),
        ({"zero_optimization": {"cpu_offload": True}}, "offloads"),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, "zero_quantized_gradients"),
        ({"zero_optimization": {"stage": 4}}, "stage 4"),
        ({"gradient_clipping": 0}, "max_grad_norm is 1.0"),
        ({"gradient_accumulation_steps": 4}, "gradient_accumulation_steps is 1"),
        ({"bf16": {"enabled": True}}, "bf16 is False"),
        ({"optimizer": {"type": "Lamb"}}, "Lamb"),
        ({"optimizer": {"type": "AdamW"}}, "lr=0.001"),
        ({"scheduler": {"type": "WarmupLR"}}, "WarmupLR"),
        ({"tensor_parallel": {"autotp_size": 2}}, "autotp_size"),
        ("absent.json", "cannot be read"),
    ],
)
def test_a_setting_that_would_change_the_result_is_refused(config, words):
    with pytest.raises(UsageError, match=words):
        translated(deepspeed=config)


def test_a_section_that_is_switched_off_is_harmless():
    assert deepspeed.translate(deepspeed.load({"amp": {"enabled": False, "opt_level": "O1"}}), {}).shard is None


def test_comments_and_sums_in_float32_are_harmless():
    config = {"_comment": "hi", "communication_data_type": "fp32", "data_types": {"grad_accum_dtype": "fp32"}}
    assert deepspeed.translate(deepspeed.load(config), {}).shard is None


def test_deepspeeds_own_optimizer_decays_every_parameter():
    adam = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
    found = (translated(deepspeed=each)[1].found[0] for each in ({"optimizer": adam}, {"steps_per_print": 1}))
    assert [each.decays_all for each in found] == [True, False]


def test_none_overrides_the_sharding_that_a_program_asks_for(monkeypatch):
    monkeypatch.setenv(heal_conf.VARIABLE, parse("shard=none").encode())
    assert heal_conf.added_to({}) == {"shard": None}


def test_fsdp_shards_the_model():
    assert translated(fsdp="no_shard")[0] is None
    shard, args = translated(fsdp="full_shard auto_wrap", fsdp_config={"fsdp_activation_checkpointing": True})
    assert shard == "model" and args.gradient_checkpointing
    for settings in ({"fsdp": "full_shard offload"}, {"fsdp": True, "fsdp_config": {"offload_params": True}}):
        with pytest.raises(UsageError, match="offloads"):
            translated(**settings)


@pytest.mark.parametrize(
    ("source", "is_kept"),
    [
        ("rank = int(os.environ['RANK'])\nmain = not rank\ntrainer.train()\nif main: save()", True),
        ("args.main = args.should_save\ntrainer.train()\nif args.main: save()", True),
        ("main: bool = args.local_rank == 0\ntrainer.train()\nif main: save()", True),
        ("def end():\n if main: save()\nmain = args.should_save\ntrainer.train()\nend()", True),
        ("def run():\n main = args.should_save\n if main: prepare()\n trainer.train()\nrun()", False),
        ("trainer.fit()\nmain = trainer.is_global_zero\nif main: save()", False),
        ("rank = os.getenv('RANK')\nif rank: prepare()\ntrainer.train()", False),
        ("trainer = Trainer(os.getenv('RANK'))\ntrainer.train()\nif trainer.is_world_process_zero(): save()", False),
    ],
)
def test_a_rank_that_is_noted_before_training_and_used_after_it_is_found(source, is_kept):
    assert acts_on_a_kept_rank(ast.parse(source)) == is_kept
