"""How a job of a script that does not heal ends."""

import json
import socket

import pytest
from support.launching import REKNIT_RUN, until
from support.servers import free_port

SECONDARY_ERROR = 'raise RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1")'


def test_a_clean_run_prints_nothing_of_its_own_and_logs_its_course(launch):
    job = launch("--nproc-per-node 2", "pass").succeed()
    assert job.stdout == job.stderr == ""
    events = job.events()
    assert (events[0]["kind"], events[0]["start"]["format"], events[0]["pid"]) == ("job_started", 1, job.process.pid)
    assert (events[-1]["kind"], events[-1]["outcome"], events[-1]["status"]) == ("job_ended", "finished", 0)
    assert sorted((event["rank"], event["status"]) for event in job.events("worker_exited")) == [(0, 0), (1, 0)]
    assert [row["rank"] for row in job.events("roster")[-1]["workers"]] == [0, 1]


@pytest.mark.parametrize(
    ("failure", "status", "words"),
    [
        ("sys.exit(7)", 7, "exited with status 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "was killed by SIGKILL"),
        ("os.kill(os.getpid(), signal.SIGRTMIN + 1)", 163, "was killed by signal 35"),
    ],
)
def test_the_first_failure_ends_the_others_and_sets_the_status(launch, failure, status, words):
    job = launch("--nproc-per-node 3 --node-name b", f"if RANK == 2:\n wait_for('ready0', 'ready1'); {failure}\nidle()")
    assert job.wait() == status
    assert job.stderr == f"reknit: rank 2 (node b, pid {job.events('worker_lost')[0]['pid']}) {words}\n"


def test_an_error_on_every_rank_is_printed_once(launch):
    job = launch("--nproc-per-node 3", "print('before', file=sys.stderr)\n{}['key']")
    assert job.wait() == 1
    assert job.stderr.count("Traceback") == 1
    assert "raised KeyError: 'key' at script.py:" in job.stderr
    assert job.stderr.endswith("KeyError: 'key'\n")
    assert "] before\n" in job.stderr


def test_a_peer_that_exits_first_is_not_taken_for_the_cause(launch):
    job = launch(
        "--nproc-per-node 2",
        f"""
        import atexit
        if RANK == 1:
            atexit.register(idle)
            raise ValueError("the cause")
        wait_for("ready1")
        {SECONDARY_ERROR}
        """,
    )
    assert job.wait() == 1
    assert job.stderr.startswith("reknit: rank 1 ")
    assert job.stderr.endswith("ValueError: the cause\n")
    assert "by peer" not in job.stderr
    assert any("by peer" in event["detail"] for event in job.events("worker_exited"))


def test_a_traceback_that_was_only_logged_is_shown_and_not_blamed(launch):
    job = launch(
        "",
        """
        import traceback
        def attempt():
            try:
                1 / 0
            except ZeroDivisionError:
                traceback.print_exc()
        attempt()
        wait_for("seen")
        print("carrying on", file=sys.stderr)
        sys.exit(3)
        """,
    )
    until(lambda: "ZeroDivisionError" in job.stderr)
    (launch.folder / "seen").touch()
    assert job.wait() == 3
    assert job.stderr.endswith("exited with status 3\n")


LOGGED = """
    import traceback
    def attempt():
        try:
            1 / 0
        except ZeroDivisionError:
            traceback.print_exc()
"""


def test_a_traceback_just_before_an_exit_with_another_status_is_not_blamed(launch):
    job = launch("", LOGGED + "    attempt(); sys.exit(3)")
    assert job.wait() == 3
    assert job.stderr.count("ZeroDivisionError") == 1
    assert job.stderr.endswith("exited with status 3\n")


def test_what_a_peer_prints_as_it_is_stopped_is_not_folded_away(launch):
    source = """
    def save(*_):
        attempt()
        sys.exit("saved in an emergency")
    signal.signal(signal.SIGTERM, save)
    if RANK == 0:
        idle()
    wait_for("ready0")
    raise ValueError("the cause")
    """
    job = launch("--nproc-per-node 2", LOGGED + source)
    assert job.wait() == 1
    assert "saved in an emergency" in job.stderr
    assert job.stderr.endswith("ValueError: the cause\n")


def test_the_same_error_on_a_peer_that_is_being_stopped_is_folded_away(launch):
    source = """
        signal.signal(signal.SIGTERM, lambda *_: mark("stopped"))
        mark(f"ready{RANK}")
        wait_for("ready0", "stopped" if RANK == 0 else "ready1")
        raise ValueError(f"on rank {RANK}")
        """
    job = launch("--nproc-per-node 2", source)
    assert job.wait() == 1
    assert job.stderr.count("Traceback") == 1


@pytest.mark.parametrize(
    "whole",
    [
        ["Traceback (most recent call last):\n", '  File "a.py", line 1, in <module>\n', "KeyErr"],
        ['  File "a.py", line 1\n', "    def f(:\n", "SyntaxErr"],
    ],
)
@pytest.mark.parametrize("pieces", [1, 2, 3])
def test_a_traceback_that_the_supervisor_cuts_off_is_folded_away(launch, whole, pieces):
    source = f"""
        if RANK == 1:
            os.write(2, {"".join(whole[:pieces]).encode()!r})
            idle()
        wait_for("ready1")
        sys.exit(4)
        """
    job = launch("--nproc-per-node 2", source)
    assert (job.wait(), job.stderr.count("\n")) == (4, 1), job.stderr


def test_a_syntax_error_is_the_first_cause(launch):
    job = launch("--nproc-per-node 2", "def f(:")
    assert job.wait() == 1
    assert "raised SyntaxError: invalid syntax at script.py:" in job.stderr
    assert job.stderr.count("def f(:") == 1


def test_an_error_that_a_restart_got_past_is_printed_once(launch):
    job = launch("--quiet --max-restarts 2", "assert os.environ['TORCHELASTIC_RESTART_COUNT'] == '2'").succeed()
    assert job.stderr.count("Traceback") == 1


def test_an_error_file_stands_in_for_a_silenced_stderr(launch):
    job = launch(
        "",
        """
        from torch.distributed.elastic.multiprocessing.errors import record
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        @record
        def main():
            raise ValueError("recorded")
        main()
        """,
    )
    assert job.wait() == 1
    assert job.stderr.endswith("ValueError: recorded\n")


A_PEER_IGNORES_SIGTERM = """
    if RANK == 0:
        wait_for("ready1")
        sys.exit(5)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    mark("ready1", os.getpid())
    wait_for("go")
    """


def test_a_worker_that_ignores_sigterm_is_killed_after_the_shutdown_timeout(launch):
    job = launch("--nproc-per-node 2 --shutdown-timeout 200ms", A_PEER_IGNORES_SIGTERM)
    assert job.wait() == 5
    assert "outlasted --shutdown-timeout" in job.stderr
    assert job.stderr.endswith("exited with status 5\n")


def test_a_failed_job_says_whom_it_is_waiting_for(launch):
    job = launch("--nproc-per-node 2 --shutdown-timeout 1h", A_PEER_IGNORES_SIGTERM)
    until(lambda: job.stderr)
    (launch.folder / "go").touch()
    assert job.wait() == 5
    waiting, result = job.stderr.splitlines()
    assert waiting.startswith(f"reknit: warning: waiting for pid {job.marks('ready1')[0]} to exit")
    assert result.endswith("exited with status 5")


def test_timeout(launch):
    job = launch("--nproc-per-node 2 --timeout 0.5 --max-restarts 3", "idle()")
    assert job.wait() == 124
    assert job.stderr == "reknit: the job ran past its timeout of 0.5 s\n"


def test_a_failed_spawn_is_named(launch):
    (launch.folder / "broken").write_bytes(b"\x7fELF")
    (launch.folder / "broken").chmod(0o755)
    job = launch.start(*REKNIT_RUN, "--nproc-per-node=2", "--no-python", "./broken")
    assert job.wait() == 127
    assert job.stderr.endswith("could not be started (./broken: Exec format error)\n")


def test_a_restart_begins_only_once_the_old_world_is_reaped(launch):
    job = launch(
        "--nproc-per-node 2 --max-restarts 1 --shutdown-timeout 0.3",
        """
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
            sys.exit(os.path.exists("/proc/" + Path("ready1").read_text()))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if RANK == 1:
            idle()
        wait_for("ready1")
        sys.exit(9)
        """,
    ).succeed()
    assert len(job.events("worker_started")) == 4


def test_twenty_jobs_at_once_never_share_a_port_a_nonce_or_a_folder(launch):
    script = launch.script("""
        import socket
        server = socket.create_server(("", int(os.environ["MASTER_PORT"])))
        mark(sys.argv[1], json.dumps([os.environ["MASTER_PORT"], os.environ["REKNIT_JOB"]]))
        wait_for("go")
        """)
    jobs = [launch.start(*REKNIT_RUN, script, f"job{index}") for index in range(20)]
    ports, nonces = zip(*(json.loads(*job.marks(f"job{index}")) for index, job in enumerate(jobs)), strict=True)
    (launch.folder / "go").touch()
    assert [job.process.wait(60) for job in jobs] == [0] * 20
    assert len(set(ports)) == len(set(nonces)) == len(list(launch.folder.glob("reknit-runs/*"))) == 20


def test_a_master_port_is_honoured_or_refused(launch):
    with socket.create_server(("127.0.0.1", port := free_port())):
        job = launch(f"--master-port {port}", "print(os.environ['MASTER_PORT'])")
        assert job.wait() == 2
        assert f"--master-port {port}" in job.stderr
    assert launch(f"--master-port {port}", "print(os.environ['MASTER_PORT'])").succeed().stdout == f"{port}\n"


def test_a_run_folder_in_use_refuses_a_second_job_and_keeps_its_log_clean(launch):
    first = launch("--run-dir run", "mark('job', os.environ['REKNIT_JOB']); wait_for('go')")
    (nonce,) = first.marks("job")
    second = launch.start(*REKNIT_RUN, "--run-dir", "run", "script.py")
    assert second.wait() == 2
    assert f"in use by job {nonce} (host {socket.gethostname()}, pid {first.process.pid})" in second.stderr
    (launch.folder / "go").touch()
    assert len(first.succeed().events("job_started")) == 1


def test_a_torn_log_is_continued_on_a_new_line(launch):
    log = launch.folder / "run" / "events.jsonl"
    log.parent.mkdir()
    log.write_text('{"kind":"ste')
    launch("--run-dir run", "pass").succeed()
    torn, first = log.read_text().splitlines()[:2]
    assert (torn, json.loads(first)["kind"]) == ('{"kind":"ste', "job_started")


def test_two_nodes_form_one_world_and_share_the_first_cause(launch):
    flags = f"--nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()} --run-dir run"
    script = launch.script("""
        print(*(os.environ[name] for name in ("WORLD_SIZE", "GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))
        if RANK == 2:
            wait_for("ready0", "ready1")
            raise ValueError("far away")
        idle()
        """)
    nodes = [
        launch.start(*REKNIT_RUN, *flags.split(), "--node-rank", rank, "--node-name", name, "--nproc", size, script)
        for rank, name, size in [(1, "b", 2), (0, "a", 1)]
    ]
    assert [node.wait() for node in nodes] == [1, 1]
    assert [sorted(node.stdout.splitlines()) for node in nodes] == [["[1] 3 1 0 2", "[2] 3 1 1 2"], ["[0] 3 0 0 1"]]
    for node in nodes:
        assert "reknit: rank 2 (node b, " in node.stderr
        assert node.stderr.endswith("ValueError: far away\n")
    assert sorted(log.name for log in launch.folder.glob("run/events*")) == ["events.a.jsonl", "events.b.jsonl"]
