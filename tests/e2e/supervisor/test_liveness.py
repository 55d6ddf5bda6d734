"""The supervisor's side of a job that heals. The workers have a real client and no torch, and never train."""

import os
import pty
import signal
import sys
import textwrap
import time
from contextlib import suppress
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import psutil
from support.connected import connected
from support.launching import REKNIT_RUN, until
from support.servers import free_port

from reknit.core.messages import StoreEntries
from reknit.core.record import WorkerSpec
from reknit.masking import Masker
from reknit.supervisor.worker import Worker


def test_a_frozen_worker_is_killed_and_replaced(launch):
    job = launch("--nproc-per-node 2 --heartbeat-timeout 1", connected("idle()"))
    survivor, frozen = job.ready(2)
    os.kill(frozen, signal.SIGSTOP)
    job.marks("ready2")
    (lost,) = until(lambda: job.events("worker_lost"))
    assert (lost["worker"], lost["pid"], lost["cause"], lost["step"]) == (1, frozen, "frozen", 5)
    assert lost["seconds"] >= 1
    assert (psutil.pid_exists(survivor), psutil.pid_exists(frozen)) == (True, False)


def test_a_worker_that_is_slow_to_shut_down_has_not_hung(launch):
    slow = "import atexit\natexit.register(time.sleep, 2.5)\n"
    job = launch("--step-timeout 1", slow + connected(""))
    assert job.wait() == 0 and not job.events("worker_stuck")


def test_a_late_write_to_an_earlier_groups_store_does_not_replace_the_present_one(tmp_path):
    worker = Worker(0, WorkerSpec("a", 0, 0, 1, is_initial=True), tmp_path, None, SimpleNamespace(now=0), Masker())
    for generation in (4, 5, 4):
        worker.handle(StoreEntries(generation, {"key": b"%d" % generation}))
    assert worker.view.entries == StoreEntries(5, {"key": b"5"})


def test_a_worker_frozen_before_it_says_hello_is_replaced_too(launch):
    source = """
        if os.environ["REKNIT_WORKER"] == "1":
            os.kill(os.getpid(), signal.SIGSTOP)
        """
    job = launch("--nproc-per-node 2 --heartbeat-timeout 1", textwrap.dedent(source) + connected("idle()"))
    job.marks("ready2")
    assert [(event["worker"], event["cause"]) for event in job.events("worker_lost")] == [(1, "frozen")]


def test_a_killed_worker_counts_as_lost_before_it_is_reaped_but_keeps_its_device_until_then(launch):
    job = launch("--nproc-per-node 2 --heartbeat-timeout 1h", connected("idle()"))
    victim = psutil.Process(job.ready(2)[1])
    guard = victim.parent()
    guard.suspend()
    until(lambda: guard.status() == psutil.STATUS_STOPPED)
    victim.kill()
    (lost,) = until(lambda: job.events("worker_lost"))
    assert (lost["worker"], lost["cause"], lost["status"], lost["step"]) == (1, "killed", 137, 5)
    assert "perhaps out of memory" in lost["message"]
    guard.resume()
    job.marks("ready2")
    until(lambda: len(job.events("worker_started")) == 3)
    comings_and_goings = [event["kind"] for event in job.events() if event["kind"].endswith(("_started", "_exited"))]
    assert comings_and_goings[-2:] == ["worker_exited", "worker_started"]


def test_a_wrapper_does_not_hide_that_its_script_has_vanished(launch):
    script = launch.script(connected("os.kill(os.getpid(), signal.SIGTERM)"))
    job = launch.start(
        *REKNIT_RUN, "--max-restarts=0", "--no-python", "sh", "-c", '"$0" "$1" | cat', sys.executable, script
    )
    assert job.wait() == 1
    assert "behind a wrapper that exited with status 0" in job.stderr


def test_a_call_that_holds_the_gil_is_not_a_freeze(launch):
    source = """
        import re
        signal.signal(signal.SIGALRM, lambda *_: idle())
        signal.alarm(2)
        re.match(r"(a+)+$", "a" * 60 + "b")
        """
    job = launch("--heartbeat-timeout 0.6", connected(source))
    job.ready(1)
    assert job.events("worker_lost") == []


def test_nobody_is_evicted_after_a_suspension(launch):
    job = launch("--heartbeat-timeout 1", connected("signal.signal(signal.SIGUSR2, lambda *_: mark('alive')); idle()"))
    processes = [psutil.Process(pid) for pid in (job.process.pid, *job.ready(1))]
    job.signal(signal.SIGTSTP)
    until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in processes))
    time.sleep(1.5)  # The fault itself: longer than the heartbeat timeout.
    job.signal(signal.SIGCONT)
    job.signal(signal.SIGUSR2)
    job.marks("alive")
    assert job.events("worker_lost") == []


def test_a_stuck_worker_has_its_stack_shown_and_is_replaced(launch):
    source = """
        def wait_for_ever():
            idle()
        if WORKER != 1:
            wait_for("ready1")
            client.publish_position(Position(waiting=True))
        wait_for_ever()
        """
    job = launch("--nproc-per-node 2 --step-timeout 0.5", connected(source))
    until(lambda: len(job.events("worker_started")) > 2)
    lost = job.events("worker_lost")[0]
    assert (lost["worker"], lost["cause"]) == (1, "stuck")
    assert lost["seconds"] >= 0.5
    assert "in wait_for_ever" in lost["detail"]
    until(lambda: "in wait_for_ever" in job.stderr)


def test_a_crash_counts_at_once_though_the_process_lingers(launch):
    job = launch("--max-restarts 0", connected("import atexit; atexit.register(idle); raise ValueError('bad sample')"))
    assert job.wait() == 1
    kinds = [event["kind"] for event in job.events()]
    assert kinds.index("worker_lost") < kinds.index("worker_exited")
    assert job.stderr.count("Traceback") == 1
    assert "raised ValueError: bad sample at script.py:" in job.stderr
    assert job.stderr.endswith("ValueError: bad sample\n")


def test_sigusr1_stops_the_job_and_spares_the_workers_children(launch):
    source = """
        child = subprocess.Popen(["sleep", "1000"])
        def handle(*_):
            time.sleep(0.1)
            mark("child", child.poll())
            os._exit(0)
        signal.signal(signal.SIGUSR1, handle)
        idle()
        """
    job = launch("", connected(source))
    job.ready(1)
    job.signal(signal.SIGUSR1)
    assert job.wait() == 138
    assert job.marks("child") == ["None"]


def test_an_invalid_message_on_the_control_socket_costs_only_that_connection(launch):
    source = """
        import socket
        from reknit.core.messages import WORKER_PROTOCOL
        hello = {"type": "hello", "protocol": WORKER_PROTOCOL, "job": os.environ["REKNIT_JOB"], "worker": 0, "pid": 1}
        for line in "[", '{"type": "goodbye"}', json.dumps(hello | {"job": "0"}), json.dumps(hello | {"worker": 9}):
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(os.environ["REKNIT_CONTROL"])
                connection.sendall(line.encode() + b"\\n")
                assert connection.recv(1) == b""
        """
    assert len(launch("", source).succeed().events("warning")) == 4


def test_on_a_terminal_the_live_view_carries_the_output_and_the_result_comes_last(launch):
    ours, theirs = pty.openpty()
    source = connected("print('from the script'); raise ValueError('bad sample')")
    job = launch("--max-restarts 0", source, stdout=theirs, stderr=theirs, env={"TERM": "xterm", "LC_ALL": "C.UTF-8"})
    os.close(theirs)
    screen = b""
    with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux ends a pty with EIO.
        while data := terminal.read(4096):
            screen += data
    assert job.wait() == 1
    assert screen.count(b"from the script\r\n") == 1
    assert "─────" in screen.decode()
    assert screen.endswith(b"ValueError: bad sample\r\n")


def test_a_prompt_shows_under_the_live_view(launch):
    ours, theirs = pty.openpty()
    job = launch("", connected("input('name? ')"), stdin=theirs, stdout=theirs, stderr=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    screen = b""
    with os.fdopen(ours, "r+b", buffering=0) as terminal:
        while b"name? " not in screen:
            screen += terminal.read(4096)
        terminal.write(b"ada\n")
        with suppress(OSError):
            terminal.read()
    job.succeed()


def test_quiet_leaves_only_the_result_while_metrics_see_everything(launch):
    port = free_port()
    job = launch(f"--nproc-per-node 2 --quiet --metrics-port {port}", connected("idle()"))
    os.kill(job.ready(2)[1], signal.SIGKILL)
    job.marks("ready2")
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as response:
        assert b'reknit_workers_lost_total{cause="killed"} 1.0' in response.read()
    job.signal(signal.SIGTERM)
    assert job.wait() == 143
    assert job.stderr == "reknit: stopped by SIGTERM\n"
