"""Whatever dies, nothing of the job is left, and nothing else is touched."""

import os
import signal
import stat
import sys
from pathlib import Path

import psutil
import pytest
from support.launching import REKNIT_RUN, until

# A child in the worker's group, one in a session of its own, and a daemon whose parent is gone. All ignore SIGTERM.
HAS_DESCENDANTS = """
    def descend(name, *, detach, orphan):
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if detach:
                os.setsid()
            if orphan and os.fork():
                os._exit(0)
            mark(f"{name}{RANK}", os.getpid())
            time.sleep(1000)
        if orphan:
            os.waitpid(child, 0)
        wait_for(f"{name}{RANK}")
    descend("child", detach=False, orphan=False)
    descend("detached", detach=True, orphan=False)
    descend("daemon", detach=True, orphan=True)
    mark("control", os.environ["REKNIT_CONTROL"])
    mark(f"ready{RANK}", os.getpid())
    wait_for(f"go{RANK}")
    """


def descendants(job, rank):
    return [psutil.Process(int(pid)) for pid in job.marks(f"child{rank}", f"detached{rank}", f"daemon{rank}")]


@pytest.mark.parametrize(
    ("victim", "start_method", "status"),
    [("supervisor", "spawn", -9), ("supervisor", "forkserver", -9), ("guard", "spawn", 75), ("worker", "spawn", 137)],
)
def test_sigkill_leaves_nothing(launch, victim, start_method, status):
    bystander = launch.start("sleep", "1000")
    job = launch(f"--nproc-per-node 2 --start-method {start_method}", HAS_DESCENDANTS)
    worker = psutil.Process(job.ready(2)[0])
    folder = Path(*job.marks("control")).parent
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert len(job.processes()) == 10
    os.kill({"supervisor": job.process.pid, "guard": worker.ppid(), "worker": worker.pid}[victim], signal.SIGKILL)
    if victim == "supervisor":
        until(lambda: not job.processes())
    assert job.wait() == status
    assert not folder.exists()
    assert bystander.process.poll() is None


def test_a_dead_workers_descendants_go_at_once_and_a_living_ones_stay(launch):
    job = launch("--nproc-per-node 2", HAS_DESCENDANTS)
    job.ready(2)
    doomed, spared = descendants(job, 0), descendants(job, 1)
    (launch.folder / "go0").touch()
    until(lambda: not any(process.is_running() for process in doomed))
    assert all(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in spared)
    (launch.folder / "go1").touch()
    job.succeed()


@pytest.mark.soak
def test_a_fork_server_that_is_still_importing_dies_with_the_supervisor(launch):
    launch.script("idle()", "slow.py")
    job = launch("--start-method forkserver --preload slow", "pass")
    job.marks("ready-1")
    job.signal(signal.SIGKILL)
    until(lambda: not job.processes())


def test_a_child_that_the_supervisor_inherited_is_not_touched(launch):
    script = launch.script("idle()")
    job = launch.start("sh", "-c", 'sleep 1000 & echo $! > inherited; exec "$@"', "sh", *REKNIT_RUN, script)
    psutil.Process(job.ready(1)[0]).parent().kill()
    assert job.process.wait(60) == 75
    assert [process.pid for process in job.processes()] == [int(*job.marks("inherited"))]


def test_the_supervisor_is_small_has_no_torch_and_listens_on_no_port(launch):
    job = launch("--nproc-per-node 2", "idle()")
    worker = psutil.Process(job.ready(2)[0])
    for process in (psutil.Process(job.process.pid), worker.parent()):
        assert process.memory_info().rss < 40e6
        assert not [area.path for area in process.memory_maps() if "torch" in area.path or "numpy" in area.path]
        assert not [each for each in process.net_connections("inet") if each.status != psutil.CONN_CLOSE]


def test_a_deep_temporary_folder_does_not_break_the_socket(launch):
    deep = launch.folder / ("d" * 120)
    deep.mkdir()
    source = "import socket; socket.socket(socket.AF_UNIX).connect(os.environ['REKNIT_CONTROL'])"
    assert launch("", source, env={"TMPDIR": str(deep)}).succeed().stderr == ""


def test_a_worker_cannot_launch_a_job(launch):
    job = launch("", f"sys.exit(subprocess.call([{sys.executable!r}, '-m', 'reknit', 'run', '--no-python', 'true']))")
    assert job.wait() == 2
    assert "is a worker of a running job" in job.stderr


def test_a_failure_to_reap_is_reported_beside_the_first_cause(launch):
    """No process can be made to outlast SIGKILL on demand, so a stopped guard stands in for one that does."""
    launch.script(
        """
        from reknit.cli import main
        from reknit.system import linux
        from reknit.supervisor import worker
        worker.REAP_TIMEOUT_S = 0.1
        end_descendants = linux.end_descendants
        linux.end_descendants = lambda *arguments: end_descendants(*arguments) | {4711}
        sys.exit(main(["run", "--shutdown-timeout=0", "script.py"]))
        """,
        "patched.py",
    )
    launch.script("idle()")
    job = launch.start(sys.executable, "patched.py")
    psutil.Process(job.ready(1)[0]).parent().suspend()
    job.signal(signal.SIGTERM)
    assert job.wait() == 143
    assert "does not die of SIGKILL" in job.stderr
    assert job.stderr.endswith("reknit: stopped by SIGTERM (and SIGKILL has not ended pid 4711)\n")
