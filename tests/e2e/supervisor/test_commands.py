"""Real jobs, controlled and disturbed as a user would."""

import json
import os
import signal
import socket
import stat
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from support.launching import SCRIPTS, until
from support.servers import free_port

import reknit
from reknit.cli import main

TRAINEE = SCRIPTS / "steered.py"
QUICK = "--start-method forkserver --run-dir run"


@pytest.fixture
def ask(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        returned = main(command.split())
        shown = capsys.readouterr()
        assert returned == status, shown
        assert (shown.out + shown.err).count("\n") == 1
        return json.loads(shown.out) if "--json" in command else shown.out + shown.err

    return run


def wait_for(job, kind, count=1):
    until(lambda: len(job.events(kind)) >= count or job.process.poll() is not None)
    assert len(job.events(kind)) >= count, job.stderr
    return job.events(kind)


@pytest.fixture(scope="module")
def history():
    """The weights after each step of an undisturbed run, which the tests share."""
    return []


@pytest.fixture
def assert_equals_undisturbed(launch, history):
    def compare(step):
        if step > len(history):
            launch.start(sys.executable, TRAINEE, step + 300).succeed()
            history[:] = torch.load(launch.folder / "history.pt", weights_only=True)
        weights = reknit.load_checkpoint(launch.folder / "run/checkpoints")["model"]
        torch.testing.assert_close(weights, history[step - 1], rtol=0, atol=0)

    return compare


def test_scale_drain_and_stop_lose_no_work(launch, ask, assert_equals_undisturbed):
    job = launch(f"{QUICK} --nproc-per-node 2 --min-workers 2 --max-workers 4 --lead-rank 1", TRAINEE)
    wait_for(job, "job_started")

    def members():
        status = ask("status run --json")
        assert {worker["state"] for worker in status["workers"]} == {"active"}
        assert status["world_size"] == len(status["workers"])
        return {worker["id"]: worker["pid"] for worker in status["workers"]}

    assert "has 4 workers" in ask("scale run 4")  # Asked before any worker has reached reknit.init.
    four = members()
    assert "--max-workers" in ask("scale run 5", status=2)
    assert "--min-workers" in ask("scale run 1", status=2)
    assert "no worker 9" in ask("drain run 9", status=2)
    assert members() == four

    ask("drain run 0")
    assert members() == {worker: four[worker] for worker in (1, 2, 3)}
    ask("scale run 4")  # This needs the drained slot or a new one.
    assert list(members()) == [1, 2, 3, 4]
    ask("scale run 2")
    assert members()[1] == four[1], "the lead stays"
    assert "--min-workers" in ask("drain run 1", status=2)
    assert ask("status run --json")["faults"] == 0

    (launch.folder / "hold").touch()
    overtaken = launch.start(sys.executable, "-m", "reknit", "scale", "run", 4)
    wait_for(job, "command", 5)
    ask("scale run 2")
    assert (overtaken.wait(), "took its place" in overtaken.stderr) == (1, True)
    (launch.folder / "hold").rename(launch.folder / "break")
    assert "was retired" in ask("scale run 3", status=1)
    (launch.folder / "break").unlink()
    assert "has 3 workers" in ask("scale run 3")

    assert "has stopped" in ask("stop run")
    status = ask("status run --json")
    job.succeed()
    assert (status["state"], status["exit_status"]) == ("stopped", 0)
    assert "is not running: it has stopped" in ask("scale run 3", status=2)
    assert_equals_undisturbed(status["step"])


def test_any_node_controls_the_whole_job(launch, ask):
    port = free_port()
    flags = f"{QUICK} --nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --local-addr 127.0.0.1"
    nodes = [launch(f"{flags} --node-name {name}", TRAINEE) for name in "ab"]
    until(lambda: any(roster["world_size"] == 2 for roster in nodes[0].events("roster")))
    assert "a, b: name one with --node" in ask("scale run 2", status=2)
    assert "has 3 workers" in ask("scale run 2 --node b")
    (on_a,) = [worker["id"] for worker in ask("status run --json")["workers"] if worker["node"] == "a"]
    assert "has 2 workers" in ask(f"drain run {on_a} --node b")
    ask("stop run --node a")
    for node in nodes:
        node.succeed()
    status = ask("status run --json")
    assert (status["state"], [worker["node"] for worker in status["workers"]]) == ("stopped", ["b", "b"])
    assert status["checkpoint"]


def test_a_plain_script_cannot_be_controlled_and_a_dead_supervisor_shows(launch, ask):
    deep = Path(*["deep" * 10] * 5)
    job = launch(f"--run-dir {deep} --chaos kill", "idle()")
    job.ready(1)
    for command in (f"scale {deep} 2", f"drain {deep} 0", f"stop {deep}"):
        assert "has not called reknit.init" in ask(command, status=2)
    assert "unless the script calls reknit.init" in job.events("warning")[0]["message"]

    control = Path(job.events("job_started")[0]["start"]["control"])
    assert [stat.S_IMODE(path.stat().st_mode) for path in (control, control.parent)] == [0o600, 0o700]
    with socket.socket(socket.AF_UNIX) as silent:
        silent.connect(str(control))
        for junk in (b"\n", b'{"type":"scale","workers":"many"}\n', b"\xff" * 4097):
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(str(control))
                connection.sendall(junk)
                assert json.loads(connection.recv(4096))["result"] == "refused"
    job.signal(signal.SIGSTOP)
    os.waitpid(job.process.pid, os.WUNTRACED)
    assert "not done after 0.01 s" in ask(f"stop {deep} --timeout 10ms", status=1)
    assert ask(f"status {deep} --json")["state"] == "running"

    job.process.kill()
    job.process.wait()
    assert ask(f"status {deep} --json")["state"] == "crashed"
    assert "it has crashed" in ask(f"stop {deep}", status=2)


@pytest.mark.soak
def test_random_faults_at_any_pace_leave_the_result_alone(launch, ask, assert_equals_undisturbed):
    chaos = "--chaos kill,freeze,term --chaos-every 1ms --chaos-seed 1 --heartbeat-timeout 2"
    job = launch(f"{QUICK} --nproc-per-node 2 {chaos}", TRAINEE)

    def has_seen_all():
        causes = {event["cause"] for event in job.events("worker_lost")}
        return causes == {"killed", "frozen"} and job.events("worker_left") and len(job.events("chaos")) > 6

    until(lambda: has_seen_all() or job.process.poll() is not None)
    ask("stop run")
    job.succeed()
    steps = [fault["step"] for fault in job.events("chaos") if "worker" in fault]
    assert steps == sorted(set(steps))
    assert job.events("resumed") == job.events("slot_retired") == []
    assert "out of memory" not in job.stderr
    assert_equals_undisturbed(ask("status run --json")["step"])


def test_a_trace_that_loses_every_machine_spares_one_worker(launch, ask, assert_equals_undisturbed):
    rows = [f"0,add,m{machine}" for machine in range(6)] + [f"100000,remove,m{machine}" for machine in range(6)]
    (launch.folder / "trace.csv").write_text("\n".join([*rows, "300000,add,m6", "300000,add,m7"]))
    job = launch(f"{QUICK} --nproc-per-node 3 --chaos-trace trace.csv --chaos-time-unit ms --chaos-speed 200", TRAINEE)
    wait_for(job, "worker_joined")
    wait_for(job, "worker_lost", 3)  # The one that was spared goes once another holds the state.
    ask("stop run")
    job.succeed()
    assert "replaying 5m 00s of trace in 1.5 s" in job.stderr
    assert len(job.events("worker_added")) == 1
    assert job.events("resumed") == []
    assert_equals_undisturbed(ask("status run --json")["step"])


def test_a_terminal_gets_the_live_view(launch, ask):
    master, slave = os.openpty()
    script = """
        import reknit, torch
        job = reknit.init()
        job.track(model=(model := torch.nn.Linear(1, 1)))
        print("[first] step")
        for step in job.steps(torch.ones(4, 1), global_batch_size=1, micro_batch_size=1, max_steps=10**9):
            for x in step:
                step.backward(model(x).mean())
                step.record(accuracy=0.25, ratio=float("inf"))
    """
    job = launch("--run-dir run", script, stdout=slave, stderr=slave, env={"TERM": "xterm", "NO_COLOR": "1"})
    os.close(slave)
    screen = bytearray()

    def watch():
        with suppress(OSError), os.fdopen(master, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                screen.extend(data)

    (watcher := threading.Thread(target=watch)).start()
    until(lambda: b"samples/s" in screen or job.process.poll() is not None)
    ask("stop run")
    job.succeed()
    watcher.join()
    assert b"[first] step" in screen
    assert "◆ 0" in screen.decode()
    assert "accuracy 0.25  ·  ratio not finite" in screen.decode()
    assert screen.endswith(b"reknit: the job was stopped by `reknit stop`\r\n")


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("scale many", "invalid int"),
        ("scale -1", "negative"),
        ("drain", "required"),
        ("stop --timeout never", "not a duration"),
        ("stop", "there is no run"),
        (f"run --chaos kill,melt {TRAINEE}", "'melt' is not one of"),
        (f"run --chaos-every 5 {TRAINEE}", "--chaos-every needs --chaos"),
        (f"run --chaos kill --chaos-trace t {TRAINEE}", "cannot go with"),
        (f"run --chaos-trace t {TRAINEE}", "cannot read the trace"),
        (f"run --chaos-trace t --chaos-speed nan {TRAINEE}", "not a positive factor"),
        (f"run --chaos-trace t --chaos-time-unit weeks {TRAINEE}", "must be one of"),
    ],
)
def test_a_mistake_gets_one_line(ask, command, reason):
    assert reason in ask(command, status=2)


SHORT = """
    import reknit
    job = reknit.init()
    for step in job.steps(range(4), global_batch_size=2, micro_batch_size=1, max_steps=3):
        list(step)
        if step.number == 2 and "hang" in sys.argv:
            idle()
    mark("exporting")
    wait_for("go")
"""


def test_a_stop_does_not_cut_short_the_code_after_the_loop(launch, ask):
    job = launch(QUICK, SHORT)
    job.marks("exporting")
    assert "training is complete" in ask("stop run", 2)
    (launch.folder / "go").touch()
    job.succeed()


def test_a_stop_that_could_not_save_says_so(launch):
    job = launch(f"{QUICK} --shutdown-timeout 0.2", SHORT, "hang")
    job.ready(1)
    wait_for(job, "steps")
    job.signal(signal.SIGTERM)
    assert job.wait() == 143
    assert job.stderr.endswith("no step was saved\nreknit: stopped by SIGTERM\n")


def test_a_stop_in_a_folder_of_reknits_choosing_says_how_to_resume(launch, ask):
    job = launch("--start-method forkserver --chaos kill", TRAINEE)
    wait_for(job, "steps")
    ask("stop")
    assert f"to resume, add --run-dir {next(launch.folder.glob('reknit-runs/*'))}\n" in job.succeed().stderr
    assert "chaos: 0 faults injected" in job.stderr


def test_without_a_folder_a_command_means_the_live_job_and_does_not_guess_between_two(launch, ask):
    first = launch("", "mark('first'); idle()")
    first.marks("first")
    launch.start(sys.executable, "-m", "reknit", "run", "--no-python", "true").succeed()
    assert ask("status --json")["state"] == "running"
    second = launch.start(sys.executable, "-m", "reknit", "run", "--no-python", "sleep", "600")
    until(lambda: len(second.events("worker_started")) == 3)
    assert ask("status --json")["command"] == ["sleep", "600"]
    assert "several jobs are running" in ask("stop", 2)
