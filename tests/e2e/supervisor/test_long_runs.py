"""What befalls a job that is left alone: stalls, other hooks, edits, and folders that are cleaned under it."""

import fcntl
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.connected import connected
from support.launching import REKNIT_RUN, until

HOOKS = {
    "rich": "sys.excepthook = lambda *_: print('a pretty traceback'); fail()",
    "one that exits with 0": "sys.excepthook = lambda *_: sys.exit(0); fail()",
    "with a thread left": "sys.excepthook = print; threading.Timer(1000, print).start(); fail()",
    "hydra": "try: fail()\nexcept Exception: sys.exit(1)",
}


@pytest.mark.parametrize("hook", HOOKS)
def test_an_error_that_another_library_prints_is_still_the_first_cause(launch, hook):
    source = "import reknit, threading\ndef fail(): raise reknit.UsageError('the true cause')\n" + HOOKS[hook]
    job = launch("", connected(source))
    assert job.wait() == 1
    assert job.stderr.endswith("UsageError: the true cause\n") and len(job.events("worker_started")) == 1


def test_an_error_on_the_way_out_of_a_stopped_job_fails_it(launch):
    source = """
        from reknit.core.messages import Action
        mark("ready0", os.getpid())
        while client.directive.action is not Action.DISMISS:
            time.sleep(0.01)
        raise OSError("in a finally")
        """
    job = launch("--run-dir run", connected(source))
    job.ready(1)
    stop = launch.start(sys.executable, "-m", "reknit", "stop", "run")
    assert (job.wait(), stop.wait()) == (1, 1)
    assert "on its way out a worker raised OSError: in a finally" in job.stderr


def test_a_stall_is_shown_again_and_again_while_the_first_workers_start(launch):
    source = """
        def load_for_ever():
            client.publish_position(Position())
            idle()
        load_for_ever()
        """
    job = launch("--step-timeout 0.3", connected(source))
    until(lambda: job.stderr.count("in load_for_ever") >= 2)
    assert "has made no progress before the loop" in job.events("worker_stalled")[0]["message"]
    assert job.events("worker_lost") == []


def test_a_worker_that_waits_for_a_slow_reader_of_its_output_is_not_stuck(launch):
    source = """
        import threading
        def beat():
            while not Path("printing").exists():
                client.publish_position(Position(place=Place.STEP, moves=time.monotonic_ns()))
                time.sleep(0.01)
        threading.Thread(target=beat).start()
        threading.Timer(0.5, mark, ["printing"]).start()
        print(("x" * 1000 + "\\n") * 5000)
        os._exit(3)
        """
    reader, writer = os.pipe()
    job = launch("--step-timeout 1 --max-restarts 0", connected(source), stdout=writer)
    os.close(writer)
    job.marks("printing")
    time.sleep(2.5)  # The fault itself: longer than the step timeout.
    with os.fdopen(reader, "rb") as pipe:
        assert pipe.read().count(b"x") == 5_000_000
    assert job.wait() == 3


def test_a_guard_that_is_stopped_is_woken(launch):
    job = launch("--nproc-per-node 2 --heartbeat-timeout 1", connected("idle()"))
    victim = psutil.Process(job.ready(2)[1])
    victim.parent().suspend()
    victim.kill()
    job.marks("ready2")
    until(lambda: "the guard process was stopped" in job.stderr)


@pytest.mark.soak
def test_a_guard_that_hangs_ends_the_job(launch):
    source = "import os, time; os.register_at_fork(before=lambda: os.path.exists('ready0') and time.sleep(1000))"
    (launch.folder / "sitecustomize.py").write_text(source)
    flags = "--heartbeat-timeout 0.5 --shutdown-timeout 1"
    job = launch(flags, connected("idle()"), env={"PYTHONPATH": str(launch.folder)})
    os.kill(job.ready(1)[0], signal.SIGKILL)
    assert job.wait() == 75
    assert "has stopped answering" in job.stderr


@pytest.mark.parametrize("target", ["script.py", "-m script", "-m package", "package"])
def test_a_replacement_runs_the_text_that_the_job_was_launched_with(launch, target):
    source = """
        import inspect
        def loss(): return "old"
        facts = [loss(), inspect.getsource(loss), __name__, __file__, __package__ or "", sys.argv[1:], sys.path[0]]
        mark(f"facts{WORKER}", json.dumps(facts))
        idle()
        """
    (launch.folder / "package").mkdir()
    file = launch.folder / launch.script(
        connected(source), "package/__main__.py" if "package" in target else "script.py"
    )
    job = launch.start(*REKNIT_RUN, *target.split(), "--lr", "3")
    (pid,) = job.ready(1)
    file.write_text("half way through an ed(")
    os.kill(pid, signal.SIGKILL)
    first, second = job.marks("facts0", "facts1")
    assert second == first.replace("/./", "/")


def test_a_module_that_is_edited_between_its_import_and_the_first_look_is_known(launch):
    (launch.folder / "early.py").touch(), (launch.folder / "edited.py").touch()
    source = """
        import early, edited
        from reknit.system import sources
        time.sleep(0.05)
        Path("edited.py").write_text("RATE = 2")
        print(*sources.find_edited_since_start())
        """
    assert launch("", source).succeed().stdout == f"{launch.folder / 'edited.py'}\n"


def test_deleted_folders_are_made_again_and_let_no_second_job_in(launch):
    job = launch("--run-dir run", connected("idle()"))
    (pid,) = job.ready(1)
    until(lambda: job.events("worker_started"))
    private = Path(job.events("job_started")[0]["start"]["control"]).parent
    job.signal(signal.SIGSTOP)  # So that the second job is surely first.
    shutil.rmtree(launch.folder / "run"), shutil.rmtree(private)
    rival = launch.start(*REKNIT_RUN, "--run-dir", "run", "script.py")
    assert rival.wait() == 2 and "is in use by job" in rival.stderr
    job.signal(signal.SIGCONT)

    until(lambda: job.stderr.count("were deleted") == 2)
    os.kill(pid, signal.SIGKILL)
    job.marks("ready1")
    assert len(job.events("job_started")) == 1
    with (launch.folder / "run/.lock").open() as lock, pytest.raises(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert launch.start(sys.executable, "-m", "reknit", "drain", "run", "9").wait() == 2


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--rdzv-endpoint 127.0.0.1:1", "--rdzv-endpoint has no effect without --nnodes above 1"),
        (
            "--standalone --nnodes 1:4 --rdzv_backend c10d",
            "--rdzv-backend and --nnodes have no effect with --standalone",
        ),
        ("--rdzv-backend c10d --master-port 1234", "--master-port has no effect with --rdzv-backend c10d"),
        ("--run-path -m", "--module has no effect with --run-path"),
        ("--local-ranks-filter 5", "--local-ranks-filter hides all output"),
        ("--metrics-host ::1", "--metrics-host has no effect without --metrics-port"),
        ("--step-timeout 5", "--step-timeout has no effect without --heal, unless the script calls reknit.init"),
        ("--rdzv-backend c10d --rdzv-endpoint localhost:0 --nnodes 1", None),
    ],
)
def test_a_flag_with_no_effect_says_so(launch, flags, warning):
    lines = launch(flags, "pass").succeed().stderr.splitlines()
    assert [line.startswith(f"reknit: warning: {warning}") for line in lines] == [True] * bool(warning)
