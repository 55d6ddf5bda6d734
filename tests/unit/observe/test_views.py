import io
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


def test_prometheus_can_scrape_the_job():
    with closing(MetricsServer("127.0.0.1", 0)) as metrics:
        events = story_with_a_failure().events
        for event in [*events, events[-1]]:
            metrics.event(event)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        page = direct.open(f"http://127.0.0.1:{metrics.port}/metrics").read().decode()
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    values = {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}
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


def test_metrics_that_cannot_be_served_say_why(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UsageError, match="already in use"):
        MetricsServer(*taken.getsockname())
    with pytest.raises(UsageError, match="between 0 and 65535"):
        MetricsServer("127.0.0.1", 70000)
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(UsageError, match=r"reknit\[metrics\]"):
        MetricsServer("127.0.0.1", 0)
