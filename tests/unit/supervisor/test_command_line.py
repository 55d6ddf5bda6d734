import os
from argparse import ArgumentTypeError
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reknit.cli import flags, main
from reknit.cli.run import CommandLine, _launch
from reknit.errors import UsageError
from reknit.supervisor.devices import DevicePlan, plan_devices
from reknit.supervisor.process.program import Program


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "train.py").touch()
    return tmp_path


def parse(line):
    return _launch(CommandLine().parse([*line.split(), "train.py"]))


@pytest.mark.parametrize("line", ["--nproc-per-node 3", "--nproc_per_node=3", "--nproc 3", "--nproc_per=3 --"])
def test_spellings(folder, line):
    assert parse(line).devices.size == 3


def test_a_prefix_that_torchrun_accepts_keeps_its_meaning(folder):
    assert parse("--max 2").settings.max_restarts == 2
    assert parse("-r3 -t=0:1").logs.tee == {0: 1}


def test_pet_variables_are_defaults(folder, monkeypatch):
    monkeypatch.setenv("PET_NPROC_PER_NODE", "5")
    monkeypatch.setenv("PET_MODULE", "1")
    assert (parse("").devices.size, parse("").program.kind, parse("--nproc 2").devices.size) == (5, "module", 2)
    monkeypatch.setenv("PET_MAX_RESTARTS", "many")
    with pytest.raises(UsageError, match="PET_MAX_RESTARTS"):
        parse("")


def test_rendezvous_flags(folder):
    launch = parse("--nnodes 2:4 --rdzv-backend c10d --rdzv-endpoint a:1 --rdzv-conf join_timeout=9,is_host=0")
    assert (launch.settings.min_nodes, launch.settings.max_nodes, launch.settings.join_timeout_s) == (2, 4, 9)
    assert (launch.store.backend, launch.store.conf, launch.store.node_rank) == ("c10d", {"is_host": "0"}, None)
    store = parse("--nnodes 2 --node-rank 1 --master-addr ::1").store
    assert (store.backend, store.endpoint, store.node_rank) == ("static", "[::1]:29500", 1)
    assert parse("--rdzv-backend c10d --rdzv-endpoint localhost:0").one_machine


@given(st.lists(st.sampled_from(["--", "-m", "--help", "--nproc", "--r", "-r3", "${local_rank}", ""]) | st.text()))
def test_all_after_the_script_is_the_scripts(arguments):
    options = CommandLine().parse(["--nproc", "2", "train.py", *arguments])
    assert (options.nproc_per_node, options.module, options.arguments) == ("2", False, tuple(arguments))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--nprocs 2 train.py", "unknown flag --nprocs"),
        ("--rdzv x train.py", "could be"),
        ("--nproc-per-node", "expected one argument"),
        ("--nproc 2", "name a script"),
        ("missing.py", "missing.py does not exist"),
        ("--no-python ./train.py", "not an executable"),
        ("--nproc 0 train.py", "--nproc-per-node"),
        ("--nproc gpu train.py", "no GPU is visible"),
        ("--nproc xpu train.py", "xpu"),
        ("--run-dir= train.py", "--run-dir"),
        ("--run-dir s3://bucket/run train.py", "checkpoint_dir"),
        ("--timeout 0 train.py", "--timeout: must be positive"),
        ("--timeout -1 train.py", "--timeout: must be positive"),
        ("--timeout nan train.py", "not a duration"),
        ("--devices= train.py", "empty"),
        ("--devices 0 train.py", "device 0 does not exist"),
        ("--lead-rank 2 --nproc 2 train.py", "outside a world of 2"),
        ("--min-workers 3 --nproc 2 train.py", "--min-workers"),
        ("--nnodes 3:2 train.py", "--nnodes"),
        ("--nnodes 2 --node-rank 2 train.py", "--node-rank"),
        ("--nnodes 2 --standalone train.py", "--standalone"),
        ("--rdzv-conf colour=red train.py", "colour"),
        ("--numa-binding node train.py", "--numa-binding is not supported"),
        ("--logs-specs mine train.py", "--logs-specs is not supported"),
        ("--event-log-handler console train.py", "--event-log-handler is not supported"),
        ("--start-method fork train.py", "--start-method fork is not supported"),
        ("--preload numpy train.py", "--preload needs"),
        ("--start-method forkserver --no-python true", "--no-python"),
        ("-m --no-python train", "--no-python"),
        ("--backend nccl train.py", "needs a GPU"),
        ("--signals-to-handle SIGKILL train.py", "SIGKILL"),
        ("--run-dir train.py/run train.py", "--run-dir"),
        ("--log-dir train.py train.py", "log folder"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(folder, capfd, line, words):
    assert main(["run", *line.split()]) == 2
    (message,) = capfd.readouterr().err.splitlines()
    assert words in message


@pytest.mark.parametrize(("text", "seconds"), [("10", 10), ("0.5", 0.5), ("500ms", 0.5), ("10m", 600), ("2h", 7200)])
def test_durations(text, seconds):
    assert flags.duration(text) == seconds


@given(st.text("0123456789:,=.-emshSIGTERM ²"))
def test_value_parsers_raise_nothing_but_their_own_error(text):
    for parser in (
        flags.duration,
        flags.port,
        flags.node_range,
        flags.ranks,
        flags.streams,
        flags.options,
        flags.signals,
    ):
        with suppress(ArgumentTypeError):
            assert parser(text) == parser(text)


def test_a_doubled_comma_is_a_comma():
    assert flags.texts("a,,b,c") == ["a,b", "c"]


@pytest.mark.parametrize(
    ("visible", "workers", "devices", "plan"),
    [
        ("3,MIG-a,-1,4", "gpu", None, DevicePlan(2, ("3", "MIG-a"))),
        ("3,7", "auto", None, DevicePlan(2, ("3", "7"))),
        ("3,7", None, None, DevicePlan(1, ("3", "7"))),
        ("3,7,GPU-b", None, ["GPU-b", "0"], DevicePlan(2, ("GPU-b", "3"), chosen=True)),
        ("3,7", None, ["cpu"] * 3, DevicePlan(3)),
        ("", "auto", None, DevicePlan(len(os.sched_getaffinity(0)))),
    ],
)
def test_device_plans(monkeypatch, visible, workers, devices, plan):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert plan_devices(workers, devices) == plan


@pytest.mark.parametrize("devices", [["3"], ["GPU-z"], ["2", "GPU-b"], ["0", ""], ["-1"], ["0", "cpu"]])
def test_the_schedulers_devices_are_never_widened_or_repeated(monkeypatch, devices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,7,GPU-b")
    with pytest.raises(UsageError):
        plan_devices(None, devices)


def test_gpus_are_counted_by_nvidia_smi_and_mig_slices_are_not(folder, monkeypatch):
    (folder / "nvidia-smi").write_text("#!/bin/sh\nprintf 'GPU 0: A\\n  MIG 1g Device 0: B\\nGPU 1: A\\n'\n")
    (folder / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert plan_devices("gpu", None) == DevicePlan(2, ("0", "1"))


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_workers_share_a_gpu_only_on_request(folder, monkeypatch, backend):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    (folder / "train.py").write_text("import reknit\nreknit.init()")
    with pytest.raises(UsageError, match="--backend gloo or nccl"):
        parse("--nproc 2")
    assert parse(f"--nproc 2 --backend {backend}").devices.gpu_index(1) == 0
    assert [parse(f"--backend {backend} {flag}").capacity > 1 for flag in ("", "--max-workers 2")] == [False, True]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import reknit\njob = reknit.init(seed=0)", True),
        ("import reknit as rk\ndef main():\n rk.init()", True),
        ("from reknit import init as begin\nbegin()", True),
        ("import reknit.core\nreknit.init()", True),
        ("import reknit, wandb\nwandb.init()  # reknit.init()", False),
        ("from wandb import init\ninit()", False),
        ("import reknit\nreknit.init(", False),
        ("\0", False),
    ],
)
def test_a_call_of_init_is_found_without_running_anything(folder, source, expected):
    (folder / "package").mkdir()
    (folder / "package/__init__.py").write_text("raise SystemExit")
    (folder / "package/__main__.py").write_text(source)
    programs = [("script", "package/__main__.py"), ("script", "package"), ("module", "package")]
    assert [Program(*program).calls_init() for program in programs] == [expected] * 3


@pytest.mark.parametrize("first", ["train.py", "--nproc-per-node"])
def test_a_launch_that_lacks_the_word_run_is_told_so(capsys, first):
    assert main([first, "2"]) == 2
    assert f"write `reknit run {first} ...`" in capsys.readouterr().err
