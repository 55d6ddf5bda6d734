"""Every view says where a step's time goes, and names a slow worker."""

import io

import pytest
from rich.console import Console
from support.logs import Story
from unit.observe.test_views import scrape

from reknit.core.events import Kind, PaceRow
from reknit.observe.live import panel
from reknit.observe.log import RunLog
from reknit.observe.report.page import render_report
from reknit.observe.state import JobState, ProgressLines
from reknit.observe.status import describe, read_status

BREAKDOWN = "1.0 s a step: data 10%, compute 60%, waiting 10%, communication 20%; slow: worker 1"


@pytest.fixture
def story():
    story = Story().start(host="elsewhere").launch(2).train(20)
    rows = [PaceRow(0, 4, 0.15, False, 0.1, 0.5, 0.2, 0.2), PaceRow(1, 1, 0.8, True, 0.1, 0.7, 0.0, 0.2)]
    story.tell(Kind.PACE, step=20, paces=rows)
    return story.train(100)


def state_of(events):
    state = JobState()
    for event in events:
        state.apply(event)
    return state


def test_the_console(story):
    console = Console(file=io.StringIO(), width=120)
    console.print(panel(state_of(story.events), story.now))
    assert BREAKDOWN in console.file.getvalue() and "1 active 1 x 800 ms" in console.file.getvalue()
    assert list(filter(None, map(ProgressLines().event, story.events)))[-1].endswith(BREAKDOWN)


def test_status_and_report(story, tmp_path):
    story.write(tmp_path)
    status, job = read_status(tmp_path)
    status.state = "running"
    shown = describe(status, job)
    assert f"step time   {BREAKDOWN}" in shown
    assert shown.partition("\n1 ")[2].splitlines()[0].split()[-6:] == ["1", "800", "ms,", "slow", "0.0", "ms"]
    page = render_report(tmp_path)
    assert '1<span class="tag">slow</span></td><td>1</td><td>800 ms</td>' in page and "waiting <b>100 ms</b>" in page


def test_prometheus(story):
    values = scrape(story.events)
    names = ["share 1", "pace_seconds 1", "slow 1", "slow 0", "step_seconds waiting 0", "step_seconds communication 1"]
    assert [values[f"reknit_worker_{name}"] for name in names] == [1, 0.8, 1, 0, 0.2, 0.2]


def test_what_every_node_has_logged_is_read_once(story, tmp_path):
    story.tell(Kind.JOIN_DELAY, step=120, worker=1, seconds=7.0)
    for node in "ab":
        story.write(tmp_path, f"events.{node}.jsonl")
    assert [event.kind for event in RunLog(tmp_path)].count(Kind.PACE) == 1
    assert read_status(tmp_path)[0].seconds_lost == 7.0


def test_a_wait_that_a_recovery_has_counted_is_not_counted_again():
    story = Story().start().launch(2).train(5)
    story.decide(Kind.WORKER_LOST, worker=1)
    story.tell(Kind.RECOVERED, step=6, seconds=9.0, phases={"transfer": 1.0, "redo": 8.0})
    story.tell(Kind.JOIN_DELAY, step=8, worker=2, seconds=7.0)
    story.tell(Kind.RECOVERED, step=20, seconds=2.5, phases={"transfer": 2.0, "redo": 0.5})
    story.tell(Kind.JOIN_DELAY, step=22, worker=3, seconds=4.0)
    assert state_of(story.events).lost_s == 9.0 + 2.0 + 4.0
