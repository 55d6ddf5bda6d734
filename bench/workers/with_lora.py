"""LoRA on a sharded Llama, with FSDP2 under torchrun and `job.shard` under reknit. Usage: with_lora FOLDER"""

import itertools
import os
import sys
import time
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import reknit
from bench.settings import Settings
from bench.trace import TraceWriter
from bench.workers import with_fsdp
from bench.workers.with_ddp import start_rank
from bench.workers.work import make_optimizer

SETTINGS = Settings.inherited()
_trace = TraceWriter(SETTINGS.trace_file)


def load() -> tuple[Any, torch.Tensor]:
    """The adapters have the base's dtype, since FSDP2 takes only one in a block."""
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16, use_cache=False)
    lora = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(base, lora, autocast_adapter_dtype=False), torch.randint(1000, (4096, 1, 16))


def with_reknit() -> None:
    job = reknit.init(save_frozen=False, checkpoint_every=1)
    model, rows = load()
    job.track(model=model, optimizer=(optimizer := make_optimizer(model)))
    job.shard(model)
    on_stand_in = "fake_cuda" in sys.modules
    steps = job.steps(
        rows[:, 0], micro_batch_size=1, global_batch_size=SETTINGS.workers, max_steps=2 if on_stand_in else 99
    )
    for step in steps:
        for tokens in step:
            step.backward(model(tokens, labels=tokens).loss)
        optimizer.step()
        _trace.append(step.number, step.world_size, SETTINGS.workers, time.monotonic())
    if job.is_lead:
        model.save_pretrained(Path(SETTINGS.folder, "adapter"))
    Path(SETTINGS.folder, f"peak-{os.getpid()}").write_text(str(sys.modules["fake_cuda"].state.peak))


def with_fsdp2() -> None:
    _, device = start_rank()
    model, rows = load()
    mesh = dist.init_device_mesh(device.type, (SETTINGS.workers,))
    llama = model.get_base_model()
    for module in (*llama.model.layers, llama.model.embed_tokens, llama.lm_head, model):
        fully_shard(module, mesh=mesh)
    optimizer, folder = make_optimizer(model), Path(SETTINGS.folder)
    for step in itertools.count(with_fsdp.resume(model, optimizer, folder) + 1):
        optimizer.zero_grad()
        tokens = rows[step * SETTINGS.workers + dist.get_rank()].to(device)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        _trace.append(step, SETTINGS.workers, SETTINGS.workers, time.monotonic())
        with_fsdp.save(model, optimizer, step, folder)


if __name__ == "__main__":
    with_reknit() if reknit.coordinates() else with_fsdp2()
