import json
import signal
import sys

import pytest

from reknit.errors import UsageError
from reknit.supervisor.supervise import supervise

PROGRAM = """
    import dataclasses
    from reknit.coordinates import coordinates
    from reknit.supervisor.supervise import JobFailed, supervise
    if here := coordinates():
        mark(f"at{{RANK}}", json.dumps([dataclasses.asdict(here), sys.argv, os.environ.get("CUDA_VISIBLE_DEVICES")]))
        {worker}
        sys.exit()
    own_child = subprocess.Popen(["sleep", "1000"])
    before = os.listdir("/proc/self/fd"), signal.getsignal(signal.SIGINT)
    try:
        report = supervise({arguments})
        outcome = []
    except JobFailed as error:
        report, outcome = error.report, [type(error).__name__, error.status, str(error)]
    finally:
        assert own_child.poll() is None
        own_child.kill()
        own_child.wait()
    assert before == (os.listdir("/proc/self/fd"), signal.getsignal(signal.SIGINT))
    print(json.dumps([report.job, report.elapsed.total_seconds(), list(report.exits.items()), *outcome]))
    """


def start(launch, arguments, worker="pass", **options):
    script = launch.script(PROGRAM.format(arguments=arguments, worker=worker))
    return launch.start(sys.executable, script, "--lr", "1", **options)


def test_the_program_may_change_folder_first(launch):
    (launch.folder / "sub").mkdir()
    start(launch, "devices=os.chdir('sub') or ['cpu']").succeed()
    assert (launch.folder / "sub" / "at0").exists()


def test_one_copy_runs_on_each_device(launch):
    job = start(launch, "devices=[2, 0], lead_rank=1", env={"CUDA_VISIBLE_DEVICES": "4,5,GPU-c"}).succeed()
    nonce, elapsed_s, exits = json.loads(job.stdout)
    assert exits == [[0, 0], [1, 0]]
    assert elapsed_s > 0
    for rank, (here, argv, visible) in enumerate(map(json.loads, job.marks("at0", "at1"))):
        assert (here["job"], here["rank"], here["world_size"], here["lead_rank"]) == (nonce, rank, 2, 1)
        assert (here["device"], visible, argv) == (f"cuda:{rank}", "GPU-c,4", ["script.py", "--lr", "1"])


def test_a_failure_is_raised_with_its_cause(launch):
    job = start(launch, "devices=['cpu'] * 2", "(wait_for('ready0'), 1 / 0) if RANK else idle()").succeed()
    _, _, exits, name, status, message = json.loads(job.stdout)
    assert (exits, name, status, job.stderr) == ([[0, 143], [1, 1]], "JobFailed", 1, "")
    assert message.startswith("rank 1 ")
    assert message.endswith("ZeroDivisionError: division by zero")


def test_a_timeout_has_its_own_error(launch):
    job = start(launch, "devices=['cpu'], timeout=0.3", "idle()").succeed()
    assert json.loads(job.stdout)[3:5] == ["JobTimedOut", 124]


def test_ctrl_c_reaches_the_caller_after_the_workers_are_reaped(launch):
    job = start(launch, "devices=['cpu']", "idle()")
    job.ready(1)
    job.signal(signal.SIGINT)
    assert job.wait() == -signal.SIGINT
    assert job.stderr.endswith("KeyboardInterrupt\n")


def test_a_worker_cannot_supervise(launch):
    job = start(launch, "devices=['cpu']", "supervise(devices=['cpu'])").succeed()
    assert "a worker cannot supervise" in json.loads(job.stdout)[-1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"devices": []}, "empty"),
        ({"devices": [1, 1]}, "twice"),
        ({"devices": "0,1"}, "must be a list"),
        ({"devices": [0, 1], "lead_rank": 2}, "outside a world of 2"),
        ({"devices": [0], "lead_rank": -1}, "outside a world of 1"),
        ({"devices": [0], "timeout": 0}, "positive"),
        ({"devices": [0], "timeout": float("nan")}, "positive"),
    ],
)
def test_bad_arguments(monkeypatch, arguments, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(sys, "argv", ["-c"])
    with pytest.raises(UsageError, match=words):
        supervise(**arguments)
