import json
import os
import subprocess
import sys
import time

import pytest
from support.logs import Story

from reknit.cli import main
from reknit.core.events import Outcome
from reknit.observe.log import identity


@pytest.fixture
def status(tmp_path, capsys):
    def read():
        assert main(["status", str(tmp_path), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return read


def test_a_job_is_running_until_its_supervisor_dies(tmp_path, status):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as supervisor:
        story = Story().start(pid=supervisor.pid, process=identity(supervisor.pid))
        story.total_steps = 10
        story.launch(3).train(4).lose(0).write(tmp_path)
        live = status()
        supervisor.kill()
        os.waitid(os.P_PID, supervisor.pid, os.WEXITED | os.WNOWAIT)
        assert status()["state"] == "crashed", "a zombie is not running"
    assert (live["state"], live["step"], live["world_size"], live["version"]) == ("running", 4, 2, 2)
    assert (live["seconds_left"], live["samples_per_second"], live["faults"]) == (3.0, 64.0, 1)
    assert live["seconds_stalled"] > 86400, "the story is set in the past"
    assert live["workers"][0] == {"id": 1, "rank": 0, "node": "n0", "pid": 101, "state": "active", "is_lead": True}
    crashed = status()
    assert (crashed["state"], crashed["step"]) == ("crashed", 4)
    assert {worker["state"] for worker in crashed["workers"]} == {"removed"}


def test_another_process_with_the_same_pid_is_not_the_supervisor(tmp_path, status):
    Story().start(pid=os.getpid(), process=identity(1)).write(tmp_path)
    assert status()["state"] == "crashed"


@pytest.mark.parametrize(("silence_s", "state"), [(1, "running"), (3600, "unknown")])
def test_a_supervisor_on_another_machine_is_never_called_crashed(tmp_path, status, silence_s, state):
    Story(now=time.time() - silence_s).start(host="elsewhere").write(tmp_path)
    assert status()["state"] == state


def test_a_command_finds_its_supervisor_or_says_where_it_is(tmp_path, capsys):
    Story().start(host="elsewhere").write(tmp_path)
    assert main(["stop", str(tmp_path)]) == 2
    assert "run this on elsewhere" in capsys.readouterr().err
    Story().start(node="here", pid=os.getpid(), process=identity(os.getpid())).write(tmp_path)
    assert main(["stop", str(tmp_path), "--node", "other"]) == 2
    assert "nodes on this machine are here" in capsys.readouterr().err


def test_a_job_outlives_one_of_its_nodes(tmp_path, status):
    Story().start(node="a", pid=os.getpid(), process=identity(os.getpid())).write(tmp_path, "events.a.jsonl")
    Story().start(node="b").end(Outcome.STOPPED, 143).write(tmp_path, "events.b.jsonl")
    assert status()["state"] == "running"


def test_a_launch_has_started_with_its_first_node(tmp_path, status):
    first = Story().start(node="a").launch(2).train(9)
    first.write(tmp_path, "events.a.jsonl")
    late = Story(now=first.now).start(node="b")
    late.seq = first.seq
    late.launch(2).train(3).write(tmp_path, "events.b.jsonl")
    assert status()["started"] == first.events[0].time

    again = Story("b2", late.now + 99).start(node="a").launch(1).train(1)
    again.write(tmp_path, "events.a.jsonl")
    assert status()["started"] == again.events[0].time


@pytest.mark.parametrize("outcome", Outcome)
def test_a_resumed_run_shows_its_last_launch(tmp_path, status, outcome):
    first = Story().start().launch(2).train(9)
    first.write(tmp_path)
    Story("b2", first.now + 99).start().launch(1).resume(5).train(2).end(outcome, 3, "why").write(tmp_path)
    assert [status()[key] for key in ("state", "step", "exit_status", "reason")] == [outcome, 7, 3, "why"]


def test_a_resume_that_passes_through_a_finished_loop_shows_the_later_one(tmp_path, status):
    first = Story().start().launch(2).train(9, metrics=lambda step: {"old": 1.0}).next_loop(8).train(6)
    first.write(tmp_path)
    second = Story("b2", first.now).start().launch(2).resume(9).next_loop(8, resume=3)
    second.train(1, metrics=lambda step: {"auc": 0.5, "nan": None}).write(tmp_path)
    expected = {"loop": 2, "step": 4, "total_steps": 8, "learning_rate": 0.1, "metrics": {"auc": 0.5, "nan": None}}
    assert expected.items() <= status().items()


def test_the_text_lists_some_metrics_and_the_json_all(tmp_path, status, capsys):
    metrics = {"a\x1b[2J\nb": 0.25} | {f"norm/{layer}": 1.0 for layer in range(300)}
    Story().start().launch(2).train(1, metrics=lambda step: metrics).write(tmp_path)
    assert status()["metrics"] == metrics
    assert main(["status", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert "\nmetrics     learning rate 0.1\n            a\N{REPLACEMENT CHARACTER}[2J b 0.25\n" in shown
    assert " norm/13 1\n            and 286 more, which --json lists\n" in shown


def test_the_text_gives_the_cause_and_obeys_no_escape(tmp_path, capsys):
    Story().start().launch(2).end(Outcome.FAILED, 1, "bad \x1b[2J sample", "Traceback\n\x1b]0;x\x07").write(tmp_path)
    assert main(["status", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert "failed, exit status 1" in shown
    assert "sample" in shown
    assert "\nTraceback\n" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_is_no_traceback(tmp_path, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "reknit", "status", Story().start().write(tmp_path)]
    ended = subprocess.run(
        command, stdout=writer, stderr=subprocess.PIPE, env=os.environ | {"PYTHONUNBUFFERED": unbuffered}
    )
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")


def test_an_empty_log_is_one_line(tmp_path, capsys):
    (tmp_path / "events.jsonl").touch()
    assert main(["status", str(tmp_path)]) == 2
    assert capsys.readouterr().err.count("\n") == 1
