import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.logs import Story

from reknit.core.events import LOG_FORMAT, Kind
from reknit.errors import UsageError
from reknit.observe.log import RunLog, find_run


def test_a_log_cut_at_any_byte_gives_its_whole_lines(tmp_path):
    story = Story().start(command=["é.py"]).launch(1).train(1).end()
    log = story.write(tmp_path) / "events.jsonl"
    whole = log.read_bytes()
    for size in range(len(whole)):
        log.write_bytes(whole[:size])
        assert list(RunLog(tmp_path)) == story.events[: whole[: size + 1].count(b"\n")]


@given(
    junk=st.binary() | st.sampled_from([b'{"kind":"from_the_future"}', b"[]", b'{"kind":"warning","message":"\xff"}'])
)
def test_a_line_that_cannot_be_read_is_skipped(tmp_path_factory, junk):
    run = Story().start().write(tmp_path_factory.mktemp("run"))
    with (run / "events.jsonl").open("ab") as log:
        log.write(junk + b"\n")
    Story().end().write(run)
    assert [event.kind for event in RunLog(run)] == [Kind.JOB_STARTED, Kind.JOB_ENDED]


def test_a_newer_format_is_refused_even_if_its_first_line_has_changed(tmp_path):
    Story().start(format=LOG_FORMAT + 1).write(tmp_path / "same")
    (tmp_path / "events.jsonl").write_text('{"kind":"began","start":{"format":9}}\n')
    for run in (tmp_path / "same", tmp_path):
        with pytest.raises(UsageError, match="upgrade reknit"):
            list(RunLog(run))


def test_the_logs_of_several_nodes_merge_with_each_decision_once(tmp_path):
    Story().start(node="a").launch(2).write(tmp_path, "events.a.jsonl")
    Story(now=Story().now + 0.0005).start(node="b").launch(2).write(tmp_path, "events.b.jsonl")
    events = list(RunLog(tmp_path))
    assert [event.seq for event in events if event.seq] == [1, 2]
    assert [event.node for event in events if event.start] == ["a", "b"]
    assert events == sorted(events, key=lambda event: event.time)


@given(batches=st.lists(st.integers(1, 7), min_size=2, max_size=4), unflushed=st.integers(0, 3), lag_s=st.floats(0, 2))
def test_no_step_is_missed_when_the_node_whose_steps_are_read_dies(tmp_path_factory, batches, unflushed, lag_s):
    run = tmp_path_factory.mktemp("run")
    for node, batch in enumerate(batches):
        story = Story(now=Story().now + (lag_s if node else 0)).start().launch(4)
        last = 100 if node else 100 - unflushed
        while story.step < last:
            story.train(min(batch, last - story.step))
        if node:
            story.lose(0)
            for _ in range(50):
                story.train(1)
        story.write(run, f"events.{node}.jsonl")
    numbers = [row.number for event in RunLog(run) for row in event.steps or ()]
    assert set(numbers) == set(range(1, 151))
    assert len(numbers) < 150 + 50 * len(batches), "most copies are passed over"


@given(batches=st.lists(st.integers(1, 7), min_size=2, max_size=3), lag_s=st.floats(0, 2))
def test_no_step_of_a_further_loop_is_missed_when_a_node_has_members_only_in_one(tmp_path_factory, batches, lag_s):
    run = tmp_path_factory.mktemp("run")
    for node, batch in enumerate(batches):
        story = Story(now=Story().now + (lag_s if node else 0)).start().launch(4)
        for loop, last in ((1, 60), (2, 40 if node else 0)):
            if loop == 2:
                story.next_loop().delay_steps()
            while story.step < last:
                story.train(min(batch, last - story.step))
        story.write(run, f"events.{node}.jsonl")
    found = {(event.loop, row.number) for event in RunLog(run) for row in event.steps or ()}
    assert found == {(1, step) for step in range(1, 61)} | {(2, step) for step in range(1, 41)}


def test_the_default_run_is_the_one_written_to_last(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, written in (("a", 2), ("b", 3), ("c", 1)):
        os.utime(Story().start().write(tmp_path / "reknit-runs" / name) / "events.jsonl", (written, written))
    (tmp_path / "reknit-runs" / "empty").mkdir()
    assert find_run(None).name == find_run(tmp_path).name == find_run(tmp_path / "reknit-runs").name == "b"
    assert find_run(tmp_path / "reknit-runs" / "c").name == "c"


@pytest.mark.parametrize(
    ("name", "reason"),
    [(None, "there is no run"), ("missing", "No such file"), ("file", "Not a directory"), (".", "no events.jsonl")],
)
def test_a_folder_without_a_run_says_why(tmp_path, monkeypatch, name, reason):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=reason):
        find_run(name and tmp_path / name)
