import io
import math
import os
import re
import socket
import subprocess
import sys
import threading
import urllib.request
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from support.logs import Story

from reknit.cli import main
from reknit.core.events import Kind
from reknit.errors import UsageError
from reknit.observe import text
from reknit.observe.live import LiveView, panel
from reknit.observe.metrics import MetricsServer
from reknit.observe.state import JobState, ProgressLines


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def colour_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)


def story_with_a_failure(workers=3):
    story = Story().start()
    story.total_steps = 100
    return story.launch(workers).train(20).lose(0, "raised KeyError('[/bold] :smile:')").train(5)


def frame(story, now=None):
    state, console = JobState(), Console(width=80, file=io.StringIO())
    for event in story.events:
        state.apply(event)
    console.print(panel(state, now or story.now))
    return console.file.getvalue()


def shown(*lines):
    view = LiveView(terminal := Terminal())
    for event in story_with_a_failure().events:
        view.event(event)
    for line in lines:
        view.output(line)
    view.close()
    return terminal.getvalue()


def test_the_panel_shows_the_job_at_a_glance():
    screen = frame(story_with_a_failure())
    for expected in ("training", "step 25/100", "38 s left", "loss 0.04", "64 samples/s", "1 lead", "2 active"):
        assert expected in screen
    assert "1 fault (600 ms lost)" in screen
    assert "KeyError('[/bold] :smile:')" in screen


def test_the_panel_does_not_take_a_step_without_a_loss_for_one_that_has_diverged():
    assert "no finite loss" in frame(story_with_a_failure().train(1, loss=lambda step: None))


def test_the_panel_shows_the_latest_value_of_each_metric_as_text():
    story = story_with_a_failure().train(1, metrics=lambda step: {"rare": 7.0, "accuracy": 0.1})
    screen = frame(story.train(1, metrics=lambda step: {"accuracy": 0.25, "[/b]\x1b[2J\n:smile:": None}))
    expected = "learning rate 0.1 · rare 7 · accuracy 0.25 · [/b]\N{REPLACEMENT CHARACTER}[2J :smile: not finite"
    assert expected in " ".join(screen.split())


def test_hundreds_of_metrics_take_two_lines_of_the_panel():
    story = story_with_a_failure()
    lines = frame(story).count("\n")
    screen = frame(story.train(1, metrics=lambda step: {f"{'block.' * 50}{n}": n for n in range(300)}))
    assert screen.count("\n") == lines + 1
    assert "block.1 1  ·  298 more" in screen


def test_a_new_metric_name_in_every_step_takes_bounded_memory():
    story, state = Story().start().launch(1), JobState()
    for _ in range(30):
        story.train(100, metrics=lambda step: {"accuracy": step, f"loss of step {step}": 1.0})
    for event in story.events:
        state.apply(event)
        assert len(state.metrics) <= 1000
    assert (state.metrics["accuracy"], state.metrics["loss of step 3000"]) == (3000, 1.0)


def test_the_panel_follows_the_job_into_a_further_loop():
    story = story_with_a_failure().train(75, metrics=lambda step: {"perplexity": 9.0})
    story.tell(Kind.CHECKPOINT, step=100)
    story.tell(Kind.CHECKPOINT, step=7, name="best")
    assert "reknit finishing" in frame(story.release())
    screen = frame(story.next_loop(20).delay_steps(), story.now + 300)
    for expected in ("reknit training", "loop 2, step 0 ", "checkpoint at step 100 of loop 1"):
        assert expected in screen
    for gone in ("perplexity", "samples/s", "no step for"):
        assert gone not in screen
    screen = frame(story.train(5, seconds=2))
    for expected in ("loop 2, step 5/20 (25%)", "30 s left", "loss 0.2", "16 samples/s"):
        assert expected in screen


def test_a_job_that_loses_a_joiner_is_seen_to_train_on():
    story = story_with_a_failure()
    story.decide(Kind.WORKER_LOST, worker=9)
    assert "reknit recovering" in frame(story)
    assert "reknit training" in frame(story.train(1))


def test_the_panel_fits_a_small_screen_at_256_workers():
    screen = frame(story_with_a_failure(256))
    assert screen.count("●") + screen.count("◆") == 255
    assert screen.count("\n") <= 12


def test_the_panel_says_when_steps_have_stopped_coming():
    story = story_with_a_failure()
    assert "no step for 5m 00s" in frame(story, story.now + 300)


def test_output_keeps_its_colours_but_cannot_move_the_cursor():
    screen = shown(b"\x1b[31m[red]\x1b[0m\n", b"10%\r\x1b[5A100%\r\n", b"\xff\x1b]0;title\x07\x1bc\n")
    assert "\x1b[31m[red]" in screen
    assert "100%" in screen
    for gone in ("10%", "\x1b[5A", "title", "\x1bc"):
        assert gone not in screen


def test_a_fault_stays_in_the_scrollback():
    assert re.search(r"reknit: [0-9:]+ raised KeyError", shown())


def test_no_color(monkeypatch):
    assert "32m" in shown()
    monkeypatch.setenv("NO_COLOR", "1")
    screen = shown(b"\x1b[31mred\n")
    assert not any(colour in screen for colour in ("31m", "32m", "38;"))


def test_a_terminal_that_stalls_blocks_nobody_and_loses_only_old_lines():
    stalled, flowing = threading.Event(), threading.Event()

    class Stalling(Terminal):
        def write(self, data):
            stalled.set()
            flowing.wait()
            return super().write(data)

    view = LiveView(terminal := Stalling())
    stalled.wait()
    for number in range(20_000):
        view.output(b"%d %s\n" % (number, b"x" * 1000))
    flowing.set()
    view.close()
    screen = terminal.getvalue()
    assert len(screen) < 5 << 20
    assert "lines came too fast" in screen
    assert "19999 x" in screen


@pytest.mark.filterwarnings("error")
def test_a_terminal_that_hangs_up_is_no_error():
    master, slave = os.openpty()
    with os.fdopen(slave, "wb", buffering=0) as raw:
        view = LiveView(io.TextIOWrapper(raw, write_through=True))
        os.close(master)
        view.output(b"to nobody\n")
        view.close()


def test_progress_lines_come_once_an_interval():
    story = Story().start().launch(2)
    story.total_steps = 200
    for _ in range(130):
        story.train(1)
    lines = ProgressLines()
    assert [line for event in story.events if (line := lines.event(event))] == [
        "step 1/200 (0%), loss 1, 64 samples/s, 2 workers",
        "step 61/200 (30%), loss 0.01639, 64 samples/s, 2 workers, 1m 10s left",
        "step 121/200 (60%), loss 0.008264, 64 samples/s, 2 workers, 40 s left",
    ]


def test_each_loop_gets_a_progress_line_for_its_first_steps():
    story, lines = Story().start().launch(2).train(1).train(1).next_loop(4).delay_steps().train(1), ProgressLines()
    assert [line for event in story.events if (line := lines.event(event))] == [
        "step 1, loss 1, 64 samples/s, 2 workers",
        "loop 2, step 1/4 (25%), loss 1, 64 samples/s, 2 workers",
    ]


def test_what_a_supervisor_always_imports_is_light():
    code = "import sys, reknit.observe.state, reknit.observe.log, reknit.cli.observe; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"rich", "numpy", "matplotlib", "torch"} & set(loaded)


@pytest.mark.parametrize(
    ("seconds", "written"),
    [(0.0004, "0.4 ms"), (0.9999, "1.0 s"), (59.7, "1m 00s"), (3599.9, "1h 00m"), (90000, "1d 01h")],
)
def test_durations_round_into_the_next_unit(seconds, written):
    assert text.duration(seconds) == written


def scrape(events):
    with closing(MetricsServer("127.0.0.1", 0)) as metrics:
        for event in events:
            metrics.event(event)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        page = direct.open(f"http://127.0.0.1:{metrics._server.server_port}/metrics").read().decode()
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


def test_prometheus_can_scrape_the_job():
    events = story_with_a_failure().events
    values = scrape([*events, events[-1]])
    expected = {
        "reknit_step": 25,
        "reknit_samples_total": 800,
        "reknit_loss": 0.04,
        "reknit_world_size": 2,
        "reknit_workers active": 2,
        "reknit_workers_lost_total killed": 1,
        "reknit_workers_lost_total frozen": 0,
        "reknit_recovery_seconds_total detect": 0.1,
        "reknit_step_seconds_count": 25,
    }
    assert {name: values[name] for name in expected} == pytest.approx(expected)


def test_prometheus_gets_this_loops_metrics_under_any_name():
    odd = 'top-1 "é" \\ {x}\n'
    story = Story().start().launch(2).train(3, metrics=lambda step: {"of loop 1": 1.0})
    story.tell(Kind.CHECKPOINT, step=3)
    story.next_loop(10).train(2, metrics=lambda step: {odd: step / 4, "nan": None})
    values = scrape(story.events)
    assert {name for name in values if name.startswith("reknit_metric")} == {
        f"reknit_metric {odd}",
        "reknit_metric nan",
    }
    assert math.isnan(values["reknit_metric nan"])
    expected = {
        f"reknit_metric {odd}": 0.5,
        "reknit_learning_rate": 0.1,
        "reknit_loop": 2,
        "reknit_step": 2,
        "reknit_planned_steps": 10,
        "reknit_checkpoint_loop": 1,
        "reknit_checkpoint_step": 3,
        "reknit_step_seconds_count": 5,
    }
    assert {name: values[name] for name in expected} == expected


def test_metrics_that_cannot_be_served_say_why(monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UsageError, match="already in use"):
        MetricsServer(*taken.getsockname())
    assert main(["run", "--metrics-port", "70000", "train.py"]) == 2
    assert "70000 is not a port" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(UsageError, match=r"reknit\[metrics\]"):
        MetricsServer("127.0.0.1", 0)
