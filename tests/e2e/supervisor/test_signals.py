import os
import signal

import psutil
import pytest
from support.launching import REKNIT_RUN, until

COUNTS_SIGNALS = """
    def handle(number, frame):
        print(signal.Signals(number).name)
        mark(f"{signal.Signals(number).name}{RANK}")
    for name in "TERM", "INT", "HUP", "QUIT", "USR1", "USR2":
        signal.signal(signal.Signals["SIG" + name], handle)
    mark(f"ready{RANK}", os.getpid())
    wait_for("go")
    """


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT])
def test_a_stop_signal_is_passed_on_once_and_sets_the_status_though_workers_exit_0(launch, number):
    job = launch("--nproc-per-node 2", COUNTS_SIGNALS)
    job.ready(2)
    os.killpg(job.process.pid, number)  # As a terminal does.
    job.marks(f"{number.name}0", f"{number.name}1")
    job.signal(signal.SIGTERM)
    job.signal(signal.SIGUSR2)
    job.marks("SIGUSR20", "SIGUSR21")
    (launch.folder / "go").touch()
    assert job.wait() == 128 + number
    assert sorted(job.stdout.splitlines()) == [f"[{rank}] {name}" for rank in "01" for name in (number.name, "SIGUSR2")]
    assert job.stderr.endswith(f"reknit: stopped by {number.name}\n")


def test_ctrl_c_prints_no_tracebacks_and_starts_nothing_again(launch):
    job = launch("--nproc-per-node 2 --max-restarts 3", "idle()")
    job.ready(2)
    job.signal(signal.SIGINT)
    assert job.wait() == 130
    assert "Traceback" not in job.stderr
    assert len(job.events("worker_started")) == 2


def test_an_error_in_the_scripts_own_handler_is_shown(launch):
    job = launch("", "signal.signal(signal.SIGTERM, lambda *_: 1 / 0); idle()")
    job.ready(1)
    job.signal(signal.SIGTERM)
    assert job.wait() == 143
    assert "ZeroDivisionError" in job.stderr


def test_a_second_ctrl_c_forces(launch):
    job = launch("--shutdown-timeout 1h", COUNTS_SIGNALS)
    job.ready(1)
    job.signal(signal.SIGINT)
    job.marks("SIGINT0")
    job.signal(signal.SIGINT)
    assert job.wait() == 130
    assert job.events("worker_exited")[0]["status"] == 137


def test_the_shutdown_timeout_bounds_a_stop(launch):
    job = launch("--shutdown-timeout 0.2", COUNTS_SIGNALS)
    job.ready(1)
    job.signal(signal.SIGTERM)
    assert job.wait() == 143
    assert job.events("worker_exited")[0]["status"] == 137


def test_user_signals_are_passed_on_and_the_job_goes_on(launch):
    job = launch("", COUNTS_SIGNALS)
    job.ready(1)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        job.signal(number)
        job.marks(f"{number.name}0")
    (launch.folder / "go").touch()
    assert job.succeed().stdout == "SIGUSR1\nSIGUSR2\n"


def test_signals_to_handle_makes_a_stop_signal_of_another(launch):
    job = launch("--signals-to-handle SIGTERM,SIGUSR2", "idle()")
    job.ready(1)
    job.signal(signal.SIGUSR2)
    assert job.wait() == 128 + signal.SIGUSR2


def test_under_nohup_a_hangup_is_ignored_by_all(launch):
    script = launch.script("mark('ignored', signal.getsignal(signal.SIGHUP) == signal.SIG_IGN); idle()")
    job = launch.start("nohup", *REKNIT_RUN, script)
    assert job.marks("ignored") == ["True"]
    job.signal(signal.SIGHUP)
    job.signal(signal.SIGTERM)
    assert job.wait() == 143


def test_a_scheduler_that_signals_every_process_does_not_cut_the_grace_short(launch):
    source = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # It comes twice, the second at any moment.
        mark("ready0", os.getpid())
        signal.sigwait([signal.SIGTERM])
        mark("SIGTERM0")
        wait_for("go")
        """
    job = launch("", source)
    job.ready(1)
    for process in job.processes():
        process.send_signal(signal.SIGTERM)
    until(lambda: job.events("signal"))
    job.marks("SIGTERM0")
    (launch.folder / "go").touch()
    assert job.wait() == 143
    assert job.events("worker_exited")[0]["status"] == 0


def test_ctrl_z_suspends_the_workers_too(launch):
    job = launch("--nproc-per-node 2", COUNTS_SIGNALS)
    processes = [psutil.Process(pid) for pid in (job.process.pid, *job.ready(2))]
    job.signal(signal.SIGTSTP)
    until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in processes))
    (launch.folder / "go").touch()
    job.signal(signal.SIGCONT)
    job.succeed()


def test_an_executable_starts_with_no_signal_ignored_or_blocked_and_no_stray_file(launch):
    def probe(*prefix):
        return launch.start(*prefix, "sh", "-c", "ls /proc/self/fd; exec grep -E 'Sig(Ign|Blk)' /proc/self/status")

    assert probe(*REKNIT_RUN, "--no-python").succeed().stdout == probe().succeed().stdout
