"""Scripts that were written for torchrun, with real process groups."""

import json

import pytest
from support.launching import REKNIT_RUN, SCRIPTS, TORCHRUN, untagged


def test_ddp_and_fsdp2_print_what_they_print_under_torchrun(launch):
    theirs = launch.start(*TORCHRUN, "--standalone", "--nproc-per-node=2", SCRIPTS / "parallel.py").succeed()
    ours = launch("--standalone --nproc-per-node=2", SCRIPTS / "parallel.py").succeed()
    assert len(theirs.stdout.splitlines()) == 20
    assert untagged(ours.stdout) == sorted(theirs.stdout.splitlines())
    assert "reknit" not in ours.stderr


def test_workers_get_torchruns_variables(launch):
    script = launch.script("mark(sys.argv[1] + str(RANK), json.dumps(dict(os.environ)))")
    flags = ["--nproc_per_node", "2", "--role", "trainer", "--max_restarts", "3", "--rdzv_id", "a"]
    flags += ["--rdzv_backend", "c10d", "--rdzv_endpoint", "127.0.0.1:0"]
    job = launch.start(*TORCHRUN, *flags, script, "theirs").succeed()
    launch.start(*REKNIT_RUN, *flags, script, "ours").succeed()
    own_values = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_USE_AGENT_STORE", "TEST_JOB"}
    for rank in (0, 1):
        theirs, ours = map(json.loads, job.marks(f"theirs{rank}", f"ours{rank}"))
        assert theirs.keys() <= ours.keys()
        assert {name for name in theirs if theirs[name] != ours[name]} <= own_values
        assert (ours["MASTER_ADDR"], ours["TORCHELASTIC_USE_AGENT_STORE"]) == ("127.0.0.1", "False")


def test_every_flag_of_torchrun_is_known():
    from torch.distributed.run import get_args_parser

    from reknit.cli.run import CommandLine

    flags = [flag for action in get_args_parser()._actions for flag in action.option_strings]
    assert len(flags) > 40
    assert [CommandLine()._resolve(flag) for flag in flags] == [flag.replace("_", "-") for flag in flags]


def test_restarts_work_every_time_on_gloo_and_the_first_cause_is_printed_once(launch):
    job = launch(
        "--nproc-per-node 3 --max-restarts 4 --start-method forkserver",
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.ones(1)
        dist.all_reduce(total)
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        print(attempt, total.item(), os.environ["MASTER_PORT"])
        dist.barrier()
        if RANK == 1:
            if attempt % 2:
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("bad sample")
        dist.all_reduce(total)
        """,
    )
    assert job.wait() == 1
    rows = [line.split() for line in untagged(job.stdout)]
    assert [row[:2] for row in rows] == [[str(attempt), "3.0"] for attempt in range(5) for _ in range(3)]
    assert all(rows[index][2] != rows[index + 3][2] for index in range(12))
    assert [event["cause"] for event in job.events("worker_lost")] == ["raised", "killed"] * 2 + ["raised"]
    assert job.stderr.count("Traceback") == 1
    assert job.stderr.splitlines()[-1] == "ValueError: bad sample"
    assert "by peer" not in job.stderr
    assert all("rank 1 " in event["message"] for event in job.events("worker_lost"))


def test_a_forked_worker_looks_like_a_fresh_interpreter(launch):
    (launch.folder / "shared.py").write_text("import os\nIMPORTER = os.getpid()\n")
    source = """
        import atexit, gc, random, numpy, torch, shared
        FILE = __file__
        def at_exit():
            main = sys.modules["__main__"]
            handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
            facts = [__name__, FILE, main.at_exit is at_exit, sys.argv, sys.path, repr(handlers), gc.isenabled()]
            facts += [sorted(os.listdir("/proc/self/fd")), os.getsid(0) == os.getpid(), os.environ["OMP_NUM_THREADS"]]
            numbers = [random.random(), numpy.random.rand(), torch.rand(1).item()]
            mark(f"facts{RANK}", json.dumps([facts, numbers, shared.IMPORTER == os.getpid()]))
        sys.stdout.reconfigure(encoding="utf-8")
        atexit.register(at_exit)
        """
    job = launch("--nproc-per-node 1", source, "-x", env={"OMP_NUM_THREADS": "1"}).succeed()
    fresh = json.loads(*job.marks("facts0"))
    job = launch("--nproc-per-node 2 --start-method forkserver --preload shared,numpy.random", source, "-x").succeed()
    first, second = map(json.loads, job.marks("facts0", "facts1"))
    assert first[0] == second[0] == fresh[0]
    assert all(a != b for a, b in zip(first[1], second[1], strict=True))
    assert (fresh[2], first[2]) == (True, False)


def test_a_preload_that_asks_for_a_gpu_does_not_start_the_driver(launch):
    launch.script("import torch; ASKS_NVML = torch.cuda._nvml_based_avail()", "asking.py")
    source = "import asking, torch; print(asking.ASKS_NVML, torch.cuda._nvml_based_avail())"
    job = launch("--start-method forkserver --preload asking", source, env={"PYTORCH_NVML_BASED_CUDA_CHECK": None})
    assert job.succeed().stdout.split()[-2:] == ["True", "False"]


@pytest.mark.soak
def test_a_forked_module_fails_with_only_its_own_frames(launch):
    launch.script("raise KeyError(__spec__.name)", "trainer.py")
    job = launch.start(*REKNIT_RUN, "--start-method", "forkserver", "-m", "trainer")
    assert job.wait() == 1
    assert job.stderr.splitlines()[-1] == "KeyError: 'trainer'"
    assert job.stderr.count('  File "') == 1


@pytest.mark.soak
def test_a_preload_that_fails_is_one_line(launch):
    job = launch("--start-method forkserver --preload missing", "")
    assert job.wait() == 2
    assert (
        job.stderr == "reknit: the fork server cannot import missing: ModuleNotFoundError: No module named 'missing'\n"
    )
