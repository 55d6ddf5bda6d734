import os
import pty
import signal
import socket
import subprocess
from collections import Counter
from pathlib import Path

import psutil
from support.launching import REKNIT_RUN, until

BOTH_STREAMS = "print('out', RANK); print('err', RANK, file=sys.stderr)"
FLOOD = """
    mark("ready0", os.getpid())
    for _ in range(1000):
        os.write(1, {chunk})
    mark("done")
    wait_for("go")
    """


def peak_memory(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def test_lines_stay_whole_and_are_tagged(launch):
    source = """
        for index in range(200):
            for _ in range(3):
                os.write(1, str(RANK).encode() * (30000 if index == 7 else 10))
            os.write(1, b"\\n")
        os.write(1, b"no newline")
        """
    lines = Counter(launch("--nproc-per-node 3", source).succeed().stdout.split("\n"))
    expected = Counter([""])
    for rank in "012":
        expected.update({f"[{rank}] {rank * 30}": 199, f"[{rank}] {rank * 90000}": 1, f"[{rank}] no newline": 1})
    assert lines == expected


def test_one_workers_bytes_pass_unchanged(launch):
    job = launch("", "os.write(1, b'\\xff\\xfe\\r\\n\\n\\x00a\\rb')").succeed()
    assert job.stdout.encode(errors="surrogateescape") == b"\xff\xfe\r\n\n\x00a\rb"


def test_a_progress_bar_shows_before_its_line_ends_and_other_lines_do_not_run_into_it(launch):
    source = """
        if RANK == 0:
            os.write(2, b"\\r10%")
            wait_for("go")
        else:
            wait_for("speak")
            os.write(2, b"hello\\n")
        """
    job = launch("--nproc-per-node 2", source)
    until(lambda: job.stderr == "\r[0] 10%")
    (launch.folder / "speak").touch()
    until(lambda: "hello" in job.stderr)
    (launch.folder / "go").touch()
    assert job.succeed().stderr == "\r[0] 10%\n[1] hello\n"


def test_a_prompt_is_shown_and_stdin_reaches_the_worker(launch):
    job = launch("", "print(input('name? '))", stdin=subprocess.PIPE)
    until(lambda: job.stdout == "name? ")
    job.process.communicate(b"ada\n")
    assert job.succeed().stdout == "name? ada\n"


def test_100_mb_to_a_slow_reader_all_arrive_and_do_not_bloat_the_supervisor(launch):
    job = launch("", FLOOD.format(chunk="b'x' * 100_000"), stdout=subprocess.PIPE)
    job.ready(1)
    received = 0
    while received < 100_000_000:
        data = job.process.stdout.read1(8192)
        assert data, job.stderr
        received += len(data)
    assert received == 100_000_000
    assert peak_memory(job.process.pid) < 40e6
    (launch.folder / "go").touch()
    job.succeed()


def test_a_stalled_reader_holds_up_the_worker_but_not_the_supervisor(launch):
    job = launch("", FLOOD.format(chunk="b'line\\n' * 20_000"), stdout=subprocess.PIPE)
    worker = psutil.Process(job.ready(1)[0])
    until(lambda: worker.io_counters().write_chars > 1 << 20)
    job.signal(signal.SIGTERM)
    assert job.wait() == 143
    assert not (launch.folder / "done").exists()
    assert job.stderr.endswith("stopped by SIGTERM\n")


def test_a_closed_pipe_does_not_end_the_job(launch):
    job = launch("", FLOOD.format(chunk="b'line\\n' * 2_000"), stdout=subprocess.PIPE)
    job.process.stdout.close()
    job.process.stdout = None
    (launch.folder / "go").touch()
    assert job.succeed().stderr == ""


def test_output_to_a_full_disk_gets_one_warning_and_the_job_goes_on(launch):
    with Path("/dev/full").open("wb") as full:
        job = launch("", "print('a'); wait_for('go'); print('b')", stdout=full)
    until(lambda: job.stderr)
    (launch.folder / "go").touch()
    assert job.succeed().stderr == "reknit: warning: output is being lost: No space left on device\n"


def test_closed_standard_streams_are_survived(launch):
    script = launch.script(BOTH_STREAMS + "; sys.exit(6)")
    assert launch.start("sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *REKNIT_RUN, script).wait() == 6


def test_redirects_tee_and_filters_use_torchruns_layout(launch):
    flags = "--nproc-per-node 3 --log-dir logs -r 0:3 -t 1:1,2:3 --local-ranks-filter 0,1 --rdzv-id a/b"
    job = launch(f"{flags} --duplicate-stdout-filters x,out", BOTH_STREAMS).succeed()
    assert (job.stdout, job.stderr) == ("[1] out 1\n", "[1] err 1\n")
    (attempt,) = launch.folder.glob("logs/a-b_*/attempt_0")
    assert {str(file.relative_to(attempt)): file.read_text() for file in attempt.rglob("*.log")} == {
        "0/stdout.log": "out 0\n",
        "0/stderr.log": "err 0\n",
        "1/stdout.log": "out 1\n",
        "2/stdout.log": "out 2\n",
        "2/stderr.log": "err 2\n",
        "filtered_stdout.log": "[1] out 1\n",
    }


def test_a_hidden_ranks_traceback_is_still_printed_last(launch):
    job = launch("--nproc-per-node 2 --local-ranks-filter 0", "assert RANK == 0, 'hidden'")
    assert job.wait() == 1
    assert job.stderr.endswith("AssertionError: hidden\n")


def test_torchruns_prefix_template_sets_the_tag(launch):
    env = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${role_name}\\${local_rank}:"}
    assert launch("", "print('a\\rb')", env=env).succeed().stdout == "default\\0:a\rdefault\\0:b\n"
    job = launch("--log-line-prefix-template ${hostname}:", "print('a')", env=env)
    assert job.succeed().stdout == f"{socket.gethostname()}:a\n"


def test_a_terminal_that_hangs_up_does_not_end_the_job(launch):
    ours, theirs = pty.openpty()
    job = launch("", "print('first'); wait_for('go'); print('second')", stdout=theirs, stderr=theirs)
    os.close(theirs)
    assert os.read(ours, 5) == b"first"
    os.close(ours)
    (launch.folder / "go").touch()
    job.succeed()
