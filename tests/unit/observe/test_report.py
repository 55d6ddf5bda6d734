import itertools
import math
import re
import time
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from support.logs import Story, large

from reknit.cli import main
from reknit.core.events import Kind, Outcome
from reknit.observe.log import RunLog
from reknit.observe.report.chart import downsample, pack
from reknit.observe.report.history import History
from reknit.observe.report.page import loops_of, render_report, time_budget
from reknit.observe.status import read_status


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def history_of(events):
    history = History()
    for event in events:
        history.apply(event)
    return history, *history.finish()


def test_the_page_is_self_contained_and_users_text_stays_text(tmp_path):
    odd = "<script>$\\x$ {{ 1 }} 节"
    story = Story().start(command=["python", odd]).launch(3, lambda worker: f"{worker}<img>$\\x$节").train(5)
    story.lose(0, f"raised {odd}", f"Traceback {odd}").add(3).train(5).end(Outcome.FAILED, 1, odd, odd)
    assert main(["report", str(story.write(tmp_path))]) == 0
    page = Page((tmp_path / "report.html").read_text())
    assert not page.tags & {"script", "img", "link"}
    assert "#incident-1" in page.links
    assert all(link.startswith("#") for link in page.links)
    for expected in (f"raised {odd}", f"Traceback {odd}", "1<img>$\\x$节 · worker 1", "600 ms", "detect 100 ms"):
        assert expected in page.text


def test_a_real_log_of_format_1_stays_readable():
    """A killed lead, a killed supervisor, a resume from step 10 and an exception."""
    run = Path(__file__).parents[2] / "support/formats/event-log/1"
    assert len(list(RunLog(run))) == (run / "events.jsonl").read_text().count("\n")
    status, _ = read_status(run)
    assert (status.state, status.step, status.world_size, status.faults) == ("finished", 30, 3, 2)
    history, steps, void = history_of(RunLog(run))
    assert (list(steps.number), list(void.number)) == (list(range(1, 31)), list(range(11, 16)))
    assert [incident.recovery.step for incident in history.incidents] == [4, 22]
    assert "\nValueError: a bad sample" in Page(render_report(run)).text


def test_time_is_accounted_for():
    history, steps, void = history_of(Story().start().launch(2).train(10).lose(1).add(2).train(10).end().events)
    budget = time_budget(history, steps, void)
    assert (budget["committed"], budget["faults"], budget["regrouping"]) == pytest.approx((9.9, 0.6, 0.05))
    assert sum(budget.values()) == pytest.approx(history.now)


def test_steps_that_are_missing_from_the_log_still_count():
    story = Story().start().launch(2).train(4).train(2)
    story.events.pop()
    assert time_budget(*history_of(story.train(4).events))["committed"] == pytest.approx(5)


def test_a_resume_voids_later_steps_and_its_wait_is_cut_out():
    first = Story().start().launch(2).train(10)
    second = Story("b2", first.now + 86400).start().launch(2).resume(6).train(6).end()
    history, steps, void = history_of(first.events + second.events)
    assert list(steps.number) == list(range(1, 13))
    assert list(void.number) == [7, 8, 9, 10]
    assert history.now == pytest.approx(8, abs=0.1)
    assert list(steps.time) == sorted(steps.time)
    assert [span.id for span in history.spans] == [0, 1, 0, 1]


def test_a_launch_voids_everything_only_once_it_trains_from_nothing():
    first = Story().start().launch(2).train(10)
    second = Story("b2", first.now).start().launch(2)
    assert len(history_of(first.events + second.events)[1].number) == 10
    assert list(history_of(first.events + second.train(2).events)[1].number) == [1, 2]


def test_a_launch_that_failed_before_it_resumed_voids_nothing():
    first = Story().start().launch(2).train(4)
    failed, third = Story("b2", first.now).start().launch(2), Story("c3", first.now + 9).start().launch(2)
    _, steps, void = history_of(first.events + failed.events + third.resume(4).train(1).events)
    assert (list(steps.number), list(void.number)) == ([1, 2, 3, 4, 5], [])


@pytest.mark.parametrize(
    ("relaunch", "counted", "undone"),
    [
        (lambda story: story.resume(3), [11, 12, 13, 21, 22, 31], []),
        (lambda story: story.resume(3).next_loop(resume=2).next_loop(resume=1), [11, 12, 13, 21, 22, 31], []),
        (lambda story: story.resume(3).next_loop(resume=1).train(1), [11, 12, 13, 21, 22], [22, 31]),
        (lambda story: story.resume(3).next_loop(), [11, 12, 13], [21, 22, 31]),
        (lambda story: story.resume(1).train(1), [11, 12], [12, 13, 21, 22, 31]),
        (lambda story: story.resume(2).train(1).next_loop().train(1).delay_steps(), [11, 12, 13, 21], [13, 21, 22, 31]),
        (lambda story: story.train(1), [11], [11, 12, 13, 21, 22, 31]),
    ],
    ids=["passing", "passed", "back in loop 2", "loop 2 anew", "back in loop 1", "on into loop 2", "from nothing"],
)
def test_later_loops_are_void_only_once_an_earlier_one_trains_again(relaunch, counted, undone):
    """A step is written as two digits: its loop and its number."""
    first = Story().start().launch(2).train(2).train(1).next_loop().delay_steps().train(2).next_loop().train(1)
    second = relaunch(Story("b2", first.now).start().launch(2))
    _, steps, void = history_of(first.events + second.events)
    assert (list(10 * steps.loop + steps.number), list(10 * void.loop + void.number)) == (counted, undone)


def test_each_loop_is_summed_up_and_its_time_accounted_for(tmp_path):
    story = Story().start().launch(2).train(10).next_loop().train(1, seconds=2).delay_steps().train(3, seconds=2).end()
    history, steps, void = history_of(story.events)
    assert loops_of(steps) == [(1, 10, 320, 5, 0.1), (2, 4, 128, 8, 0.25)]
    assert time_budget(history, steps, void)["committed"] == 13
    text = " ".join(Page(render_report(story.write(tmp_path))).text.split())
    assert "Steps14 in 2 loops, 448 samples" in text


def test_a_replacement_is_marked_where_it_first_joined():
    story = Story().start().launch(1).add(1).train(10).next_loop()
    story.decide(Kind.WORKER_JOINED, worker=1)
    assert history_of(story.events)[0].spans[1].joined < 1


def test_a_metric_keeps_the_steps_that_have_it_apart_from_void_ones():
    def every_other(step):
        return {} if step % 2 else {"auc": None if step == 2 else float(step)}

    story = Story().start().launch(2).train(8, metrics=every_other).resume(5).train(1, metrics=every_other)
    history, steps, _ = history_of(story.events)
    counted, void = history.metrics["auc"]
    np.testing.assert_equal((counted.value, void.value), ([math.nan, 4, 6], [6, 8]))
    assert list(counted.time) == list(steps.time[1::2])


@pytest.mark.filterwarnings("error")
def test_any_metrics_make_a_page_in_which_their_names_stay_text(tmp_path):
    odd = ["_hidden", "$\\x$ {{ 1 }}", "</svg><script>节", ""]

    def metrics(step):
        hard = {"never finite": None, "huge": 1e308 * (-1) ** step, "wide": 10.0 ** (step % 600 - 291)}
        return dict.fromkeys(odd, 1.0) | hard | {f"norm/{layer}": layer + 0.5 for layer in range(300 * (step == 1))}

    page = Page(render_report(Story().start().launch(1).train(1000, metrics=metrics).write(tmp_path)))
    assert "script" not in page.tags
    for name in [*odd[:3], "never finite", "norm/4"]:
        assert len(re.findall(re.escape(name) + r"\s", page.text + " ")) == 2, "above its plot, and in the list"
    for expected in ("no finite value", "the first 12", "307 metrics", "norm/299 299.5"):
        assert expected in page.text


def test_what_two_nodes_both_logged_counts_once(tmp_path):
    for node in "ab":
        Story().start(node=node).launch(3).train(5).lose(2).train(5).write(tmp_path, f"events.{node}.jsonl")
    history, steps, void = history_of(RunLog(tmp_path))
    assert (len(steps.number), len(void.number), len(history.spans), len(history.incidents)) == (10, 0, 3, 1)
    assert history.regrouping_s == 0


def test_failures_before_one_recovery_are_one_incident():
    story = Story().start().launch(4).train(1)
    story.decide(Kind.WORKER_LOST, worker=3)
    story.tell(Kind.CHAOS, worker=2)
    history, *_ = history_of(story.lose(2).train(1).lose(1).events)
    assert [(len(incident.failures), incident.injected) for incident in history.incidents] == [(2, True), (1, False)]


def test_the_failure_of_a_joiner_is_not_charged_for_the_next_join():
    story = Story().start().launch(2).train(1)
    story.workers[2] = ("n0", "pending")
    story.roster().decide(Kind.WORKER_LOST, worker=2)
    del story.workers[2]
    history, *_ = history_of(story.train(1).add(3).events)
    assert [(incident.recovery, incident.continuation) for incident in history.incidents] == [(None, "carried on")]


def test_replacements_in_a_large_world_share_lanes_without_overlap():
    history, *_ = history_of(large(workers=256, steps=1000, faults=20).events)
    lanes = pack(history.spans)
    assert (len(lanes), sum(map(len, lanes))) == (256, 276)
    assert [lane[0].node for lane in lanes[::8]] == [f"gpu-{node}" for node in range(32)]
    for lane in lanes:
        assert all(a.intervals[-1].end <= b.intervals[0].start for a, b in itertools.pairwise(lane))


def test_one_spike_in_a_million_steps_shows():
    values = np.ones(1_000_000)
    values[123_456], values[7] = 50, math.nan
    _, low, mean, high = downsample(np.arange(1e6), values, 1e6)
    assert len(mean) < 1000
    assert (low.min(), high.max()) == (1, 50)


@pytest.mark.parametrize(
    "story",
    [
        Story().start(),
        Story().start().launch(2).end(),
        Story().start().launch(1).train(1, seconds=0),
        Story().start().launch(1).train(2000, loss=lambda step: None),
        Story().start().launch(1).train(2000, loss=lambda step: -float(step)),
    ],
    ids=["just started", "a script without steps", "one instant step", "no finite loss", "a negative loss"],
)
@pytest.mark.filterwarnings("error")
def test_a_thin_log_still_makes_a_page(tmp_path, story):
    assert "World size" in Page(render_report(story.write(tmp_path))).text


@pytest.mark.parametrize(("output", "reason"), [("missing/page.html", "cannot write"), ("events.jsonl", "event log")])
def test_a_bad_output_is_one_line_and_harms_nothing(tmp_path, capsys, output, reason):
    story = Story().start()
    assert main(["report", str(story.write(tmp_path)), "-o", str(tmp_path / output)]) == 2
    assert reason in capsys.readouterr().err
    assert list(RunLog(tmp_path)) == story.events


@pytest.mark.soak
@pytest.mark.parametrize(("logs", "metrics"), [(1, 0), (32, 0), (1, 4)])
def test_a_million_steps_on_256_workers(tmp_path, logs, metrics):
    def recorded(step):
        return {f"metric {number}": math.sin(step / 10**number) for number in range(metrics)}

    large(workers=256, steps=1_000_000, faults=200, batch=1, metrics=recorded).write(tmp_path)
    for node in range(1, logs):
        (tmp_path / f"events.{node}.jsonl").hardlink_to(tmp_path / "events.jsonl")
    seconds = {}
    for command in ("report", "status"):
        began = time.process_time()
        assert main([command, str(tmp_path)]) == 0
        seconds[command] = round(time.process_time() - began, 1)
    sizes = {name: (tmp_path / name).stat().st_size for name in ("events.jsonl", "report.html")}
    print(f"logs: {logs}, metrics: {metrics}, processor seconds: {seconds}, bytes: {sizes}")
    assert "32,000,000 samples" in (tmp_path / "report.html").read_text()
    assert sizes["report.html"] < 1 << 20
