"""What `reknit run --heal` does with launchers, child processes, other loops and sharding settings."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from support.jobs import fault
from support.launching import REKNIT_RUN, ROOT, SCRIPTS

soak = pytest.mark.soak
BIN = Path(sys.executable).parent
TRAINER = """
    import torch, transformers
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(1, 1) for _ in range(2))
        def forward(self, x):
            return {"loss": self.layers[1](self.layers[0](x / 9)).square().mean()}
    torch.manual_seed(0)
    settings = json.loads(os.environ.get("SETTINGS", "{}"))
    args = transformers.TrainingArguments("out", max_steps=4, report_to=[], save_strategy="no", **settings)
    rows = [{"x": torch.tensor([float(at)])} for at in range(64)]
    trainer = transformers.Trainer(Model(), args, train_dataset=rows)
    {before}
    trainer.train()
    {after}
"""
OWN_LOOP = """
    import torch
    weight = torch.nn.Parameter(torch.ones(1))
    {before}
    mark("updated")
"""


def start(launch, flags, *program, faults=(), **env):
    path = os.pathsep.join(map(str, [ROOT / "tests/support/from_outside", SCRIPTS]))
    env |= {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "HF_HUB_OFFLINE": "1", "HF_HOME": str(launch.folder)}
    env |= {"PYTHONPATH": path, "FAULTS": json.dumps(faults)}
    return launch.start(*REKNIT_RUN, "--run-dir=run", *flags.split(), *program, env=env)


def script(launch, template=TRAINER, before="", after=""):
    return launch.script(template.replace("{before}", before).replace("{after}", after))


@pytest.mark.parametrize(
    "launcher",
    [
        "--no-python torchrun --nproc-per-node 2",
        pytest.param("-m torch.distributed.run --standalone", marks=soak),
        "--no-python accelerate launch --num_processes 2",
        pytest.param("--no-python accelerate launch --multi_gpu --num_processes 2", marks=soak),
        pytest.param("-m accelerate.commands.launch", marks=soak),
    ],
)
def test_a_launcher_becomes_its_program(launch, launcher):
    program = launch.script("import torch; print('pid', os.getpid(), sys.argv[1:], os.environ['REKNIT_HEAL_PID'])")
    job = start(launch, f"--heal --nproc-per-node 2 {launcher}", program, "--lr", "a b")
    assert job.wait() == 1 and "had nothing to heal" in job.stderr
    pids = [each["pid"] for each in job.events("worker_started")]
    assert sorted(re.findall(r"pid (.*)", job.stdout)) == sorted(f"{pid} ['--lr', 'a b'] {pid}" for pid in pids)


def test_a_launcher_of_another_size_is_refused_with_a_command_that_works(launch):
    job = start(launch, "--heal --no-python torchrun --nproc-per-node 2", launch.script("mark(f'ran{RANK}')"))
    assert job.wait() == 1 and not list(launch.folder.glob("ran*"))
    start(launch, re.search(r"Launch with `reknit run (.*?)`", job.stderr)[1]).wait()
    assert len(list(launch.folder.glob("ran*"))) == 2


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("weight.sum().backward()", "calls backward"),
        ("torch.optim.SGD([weight]).step()", "a step of SGD"),
        ("torch.distributed.init_process_group('gloo')", "process group"),
        ("torch.multiprocessing.spawn(print)", "its own workers"),
        ("import axolotl", "cannot heal Axolotl"),
    ],
)
def test_training_that_would_not_be_shared_is_refused(launch, code, words):
    (launch.folder / "axolotl.py").touch()
    job = start(launch, "--heal --step-timeout 100", script(launch, OWN_LOOP, code))
    assert job.wait() == 1 and words in job.stderr and not job.warnings
    assert not (launch.folder / "updated").exists()


def test_a_wrapper_passes_the_hook_on_and_the_program_does_not(launch):
    child = "import sys, torch; torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]).step()"
    child += "; assert 'reknit.autoheal' not in sys.modules"
    line = f"subprocess.run([sys.executable, '-c', {child!r}], check=True); mark('child'); weight.sum().backward()"
    script(launch, OWN_LOOP, line)
    wrapper = launch.script("sys.exit(subprocess.run([sys.executable, 'script.py']).returncode)", "wrapper.py")
    job = start(launch, "--heal", wrapper)
    assert job.wait() == 1 and "calls backward" in job.stderr and (launch.folder / "child").exists()


@pytest.mark.parametrize(
    "before",
    [
        "transformers.Trainer._inner_training_loop = lambda *_, **__: mark('updated')",
        pytest.param("trainer.train = lambda: (trainer.create_optimizer().step(), mark('updated'))", marks=soak),
    ],
)
def test_a_rewritten_trainer_is_refused(launch, before):
    job = start(launch, "--heal", script(launch, before=before))
    assert job.wait() == 1 and not (launch.folder / "updated").exists()
    assert re.search("leave out --heal.*must then resume from its own checkpoint", job.stderr)


def test_zero_3_heals_sharded_and_a_program_that_kept_its_rank_still_saves(launch):
    zero = {"zero_optimization": {"stage": 3, "overlap_comm": True}, "gradient_clipping": "auto"}
    save = "if rank == 0: torch.save(trainer.model.state_dict(), os.environ['RESULT'])"
    program = script(launch, before="rank = int(os.environ['RANK'])", after=save)
    flags = "--start-method forkserver --preload transformers.trainer --heal-conf exact=true"
    faults = [fault("kill", "in step", 2, lead=True)]
    settings = json.dumps({"deepspeed": zero})
    job = start(launch, f"{flags} --nproc-per-node 2", program, faults=faults, SETTINGS=settings, RESULT="a").succeed()
    assert job.stderr.count('in place of DeepSpeed\'s ZeRO stage 3, the job trains with shard="model"') == 1
    assert job.events("sharded") and len(job.events("worker_lost")) == 1 and not job.warnings
    start(launch, f"{flags},reference_world_size=2 --run-dir=b", program, RESULT="c").succeed()
    torch.testing.assert_close(*(torch.load(launch.folder / name, weights_only=True) for name in "ac"), rtol=0, atol=0)


@soak
@pytest.mark.parametrize(
    ("flags", "outcome"),
    [
        ("--use_deepspeed --zero_stage 2", 'shard="optimizer"'),
        ("--use_fsdp", 'in place of FSDP, the job trains with shard="model"'),
        ("--use_deepspeed --offload_optimizer_device cpu", "offloads state"),
    ],
)
def test_accelerates_sharding_settings_carry_over(launch, flags, outcome):
    job = start(launch, f"--heal --no-python accelerate launch {flags}", script(launch))
    assert job.wait() == ("offload" in flags) and outcome in job.stderr, job.stderr


def test_lightnings_strategies_are_replaced_or_refused(launch):
    program = """
        import lightning as L, reknit
        from lightning.pytorch.strategies import *
        for make in [
            lambda: "auto",
            lambda: "ddp_spawn",
            lambda: DDPStrategy(find_unused_parameters=True),
            lambda: "deepspeed_stage_2",
            lambda: DeepSpeedStrategy(config={"zero_optimization": {"stage": 3}}),
            lambda: "fsdp",
            lambda: FSDPStrategy(sharding_strategy="NO_SHARD"),
            lambda: "deepspeed_stage_3_offload",
            lambda: FSDPStrategy(cpu_offload=True),
            lambda: DDPStrategy(ddp_comm_hook=print),
            lambda: SingleDeviceStrategy(),
        ]:
            try:
                trainer = L.Trainer(strategy=make(), devices=8, num_nodes=2)
                print("got", trainer.strategy.strategy_name, trainer.world_size, trainer.strategy._connection.shard)
            except reknit.UsageError as error:
                print("got", error)
    """
    job = start(launch, "--heal-conf reference_world_size=3", launch.script(program)).succeed()
    found = re.findall(r"got (.*)", job.stdout)
    assert found[:7] == [f"reknit 3 {each}" for each in (None, None, None, "optimizer", "model", "model", None)]
    for message, words in zip(found[7:], ["offloads", "offloads", "ddp_comm_hook", "SingleDevice"], strict=True):
        assert words in message


@pytest.mark.parametrize(("line", "hints"), [("from transformers import Trainer", 1), ("import transformers", 0)])
def test_a_program_that_could_heal_is_told_so_once_when_it_restarts(launch, line, hints):
    job = launch("--max-restarts 2", f"sys.exit(3)\n{line}")
    assert job.wait() == 3 and job.stderr.count("reknit run --heal") == hints
