"""LoRA on a sharded Llama of 401M parameters in bfloat16, beside FSDP2. Both save the adapters in every step."""

import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple
from unittest import mock

import torch

from bench import systems
from bench.job import ROOT
from bench.measures.sharding import lose_a_worker
from bench.rows import Row, Target
from bench.settings import Settings
from bench.trace import gaps
from bench.turns import Series, in_turn

_WIDTH, _LAYERS, _RANK = 1024, 20, 16
_ADAPTERS_MB = _LAYERS * 2 * 2 * _RANK * _WIDTH * 2 / 1e6
_STEPS = 4


class _Sizes(NamedTuple):
    base_mb: float
    unit_mb: float
    """Of the largest part that is gathered as one, which here is the head."""


class _Launch(NamedTuple):
    step_s: float
    checkpoint_mb: float
    lost_s: float


def _on(workers: int, runs: int) -> Iterator[Row]:
    settings = Settings("LoRA", workers, sched_batch=True)
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        sizes = _make_model(folder)
        trials = {name: partial(_train, settings, folder, name == "reknit") for name in ("FSDP2", "reknit")}
        stock, own = in_turn(trials, runs).values()
        for what, field, bound in (("step", "step_s", 1.05), ("lost to a kill", "lost_s", 0.2)):
            yield Row(f"LoRA, {what}", peer := stock.map(attrgetter(field)), "s")
            yield Row(f"LoRA, {what}", own.map(attrgetter(field)), "s", peer, Target(bound), paired=True)
        state = Series("the adapters and their two moments", [3 * _ADAPTERS_MB])
        yield Row("LoRA, checkpoint", own.map(attrgetter("checkpoint_mb")), "MB", state, Target(1.1))
        allowed = Series("the formula", [sizes.base_mb / workers + 2 * sizes.unit_mb + 3 * _ADAPTERS_MB])
        (peak,) = in_turn({"reknit": partial(_peak_mb, settings, folder)}, 1).values()
        yield Row("LoRA, peak on the simulated GPU", peak, "MB", allowed, Target(1.15))


def on_four(runs: int = 3) -> Iterator[Row]:
    """LoRA on a sharded Llama, beside FSDP2, on 4 workers. A run is a launch of each, with a kill."""
    return _on(4, runs)


def on_eight(runs: int = 3) -> Iterator[Row]:
    """The same on 8 workers."""
    return _on(8, runs)


def _make_model(folder: str) -> _Sizes:
    import transformers

    config = transformers.LlamaConfig(
        hidden_size=_WIDTH, intermediate_size=4 * _WIDTH, num_hidden_layers=_LAYERS, num_attention_heads=16
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return _Sizes(sum(each.nbytes for each in model.parameters()) / 1e6, model.lm_head.weight.nbytes / 1e6)


def _train(settings: Settings, folder: str, heals: bool, _: int) -> Iterator[_Launch]:
    with systems.framework(settings, folder, heals=heals, module="with_lora") as job:
        for count in range(1, _STEPS + 1):  # Each wait has a deadline of its own.
            steps = job.full_steps(count, since=0)
        saved = sum(each.stat().st_size for each in job.folder.glob(f"run/checkpoints/step-*{_STEPS - 2}-v*"))
        step_s = statistics.median(gaps(steps))
        yield _Launch(step_s, saved / 1e6, lose_a_worker(job, step_s))


def _peak_mb(settings: Settings, folder: str, _: int) -> Iterator[float]:
    """From the start to the final save, with the activations."""
    with mock.patch.object(sys, "path", [*sys.path, str(ROOT / "tests")]):
        from support.stand_in.run import environment

    variables = environment() | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(settings.workers)))}
    settings = replace(settings, gpus=settings.workers)
    with (
        mock.patch.dict(os.environ, variables),
        systems.framework(settings, folder, heals=True, module="with_lora") as job,
    ):
        job.children[0].wait()
        files = job.wait_for("the final save", lambda: list(job.folder.glob("peak-*")))
        yield max(int(each.read_text()) for each in files) / 1e6
