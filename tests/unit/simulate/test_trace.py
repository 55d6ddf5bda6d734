import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reknit.core import Fail, Join, Leave
from reknit.errors import UsageError
from reknit.simulate.trace import TimedEvent, read_trace

PLAIN = "0,join,a\n1.5,add,0\n60,leave,a\n1200,remove,0\n"
EXPECTED = [(0, Join(1), "a"), (1.5, Join(0), "0"), (60, Leave(1), "a"), (1200, Fail(0), "0")]

SAME_TRACE = {
    "plain": PLAIN,
    "bom and crlf": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "utf-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "code page": ("Übersicht\n" + PLAIN).encode("cp1252"),
    "spaces": PLAIN.replace(",", "  "),
    "letter case": PLAIN.replace("leave,a", " LEAVE , A "),
    "semicolons": "sep=;\nTrace: join, leave, fail\nZeit;Ereignis;Knoten\n" + PLAIN.replace(",", ";").replace(".", ","),
    "titles": "Spot trace,,\nExported,2025-01-31,by us\n,,\ntime,event,worker\n" + PLAIN.replace("\n", "\n\n,,\n"),
    "comments": '# a "join, and more\n' + PLAIN + "# end\n",
    "empty first column": "".join(f",{row}\n" for row in PLAIN.split()),
    "repeated header": "time,event,worker\n" + PLAIN.replace("60,", "time,event,worker\n60,"),
    "columns by name": "id,Node Name,Action,Time (ms)\n1,a,join,0\n2,0,add,1500\n3,a,leave,60000\n4,0,fail,1.2E+06\n",
    "units row": "time,event,worker\n(min),,\n0,join,a\n0.025,add,0\n1,leave,a\n20,fail,0\n",
    "header as a comment": "# time_ms,event,worker\n0,join,a # new\n1500,add,0\n60000,leave,a\n1200000,fail,0\n",
    "foreign header with a unit": "Zeit (min),Ereignis,Knoten\n0,join,a\n0.025,add,0\n1,leave,a\n20,fail,0\n",
    "micro sign": "Time (\u00b5s),event,worker\n0,join,a\n1.5e6,add,0\n6e7,leave,a\n1.2e9,fail,0\n",
    "title with a year": "2025,Spot trace,\ntime,event,worker\n" + PLAIN,
    "machine type": "time,event,node type,id\n" + re.sub(r",(\w)\n", r",p3,\1\n", PLAIN),
    "date and time apart": "Date,Time,Event,Worker\n2025-01-31,23:59:00,join,a\n2025-01-31,23:59:01.5,add,0\n"
    "2025-02-01,0:00:00,leave,a\n2025-02-01,0:19:00,fail,0\n",
    "ruled lines": "time,event,worker\n----,-----,------\n" + PLAIN + "====\n",
    "formatted numbers": '0,join,a\n1.50,add,0.0\n60.00,leave,a\n"1,200.00",remove,0\n',
    "clock": "0:00:00,join,a\n0:00:01.5,add,0\n0:01:00,leave,a\n0:20:00,fail,0\n",
    "dates": "2025-01-31T23:59Z,join,a\n2025-01-31 23:59:01.5Z,add,0\n2025-02-01T01:00+01:00,leave,a\n"
    "2025-02-01T00:19Z,fail,0\n",
    "json lines": '{"time": 0, "event": "join", "worker": "a", "zone": {"id": 1}}\n\n'
    '{"Worker": 0, "Event": "ADD", "Time": "1.5"}\n{"time_min": 1, "event": "leave", "workerId": "A"}\n'
    '{"time": 1200, "event": "fail", "worker": "0"}',
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "trace"

    def read(content, unit=None):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path, unit)

    return read


@pytest.mark.parametrize("form", SAME_TRACE)
def test_every_form_gives_the_same_events(read, form):
    assert [(timed.time_s, timed.event, timed.name) for timed in read(SAME_TRACE[form])] == EXPECTED


def test_lines_count_from_the_top_of_the_file(read):
    assert read('"A title\nof two lines"\n\n60000,add,node1\n', "ms") == [TimedEvent(4, 60, Join(0), "node1")]


@pytest.mark.parametrize(
    ("content", "times"),
    [
        ("1.200,join,1\n", [1.2]),
        ("1.200;join;1\n1.200.000;join;2\n", [1200, 1_200_000]),
        ("0,5;join;1\n1,200;join;2\n", [0.5, 1.2]),
    ],
)
def test_the_file_settles_what_a_separator_means(read, content, times):
    assert [timed.time_s for timed in read(content)] == times


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0,jion,1\n1,join,2\n", "line 1: the event 'jion'"),
        ("soon,join,1\n1,join,2\n", "line 1: cannot read the time 'soon'"),
        ("worker,event,time\na,jion,0\nb,join,1\n", "line 2: the event 'jion'"),
        ("0;join;1\n1,join,2\n2,join,3\n", "line 1: expected 3 values, found 1"),
        ("0,join,1\n1,join\n", "line 2: the worker is missing"),
        ("0,join,1\n1,join,2,3\n", "line 2: more values than columns"),
        ("0,join,1,2\n", "line 1: expected 3 values, found 4"),
        ("0,join,1\nTotal,1\n", "line 2: the event '1'"),
        ("5,join,1\n4,join,2\n", "line 2: time 4 is before"),
        ("-1,join,1\n", "line 1: cannot read the time"),
        ("1e999,join,1\n", "line 1: time 1e999 is too large"),
        ("0;join;1\n1.200;join;2\n", "line 2: time 1.200 could be 1.2 or 1200"),
        ('"1,200",join,1\n', "line 1: time 1,200 could be"),
        ("1:30,join,1\n", "line 1: cannot read the time"),
        ("01/02/2025,join,1\n", "line 1: cannot read the time"),
        ("2025-01-31T00:00Z,join,1\n2025-01-31T01:00,join,2\n", "line 2: only some dates have a time zone"),
        ("0,join,4.19E+11\n", "line 1: the worker '4.19E"),
        ("0,join,#REF!\n", "line 1: the worker '#REF!'"),
        ("0,join,0-7\n", "line 1: the worker '0-7'"),
        ("0,join,1;\n", "line 1: the worker '1;'"),
        ("0s,joined,a\n1,join,b\n", "line 1: the event 'joined'"),
        ("Time (weeks),event,worker\n0,join,1\n", "line 2: the unit 'weeks'"),
        ("time,event,node,rank\n0,join,a,0\n", "line 2: both a machine and a rank"),
        ("0,join,-1\n", "line 1: the worker '-1'"),
        ("0,join,\x1b[2Ja\n", "line 1: the worker"),
        ('0,join,"a\n1,join,b\n', "line 1: a quotation mark"),
        ("worker,event,when\n1,join,0\n", "line 2: cannot tell which column is the time"),
        ("time,event,worker,worker\n0,join,1,2\n", "line 1: more than one column"),
        ('{"time": 0, "event": "join"}', 'line 1: "worker" is missing'),
        ('{"time": 0, "event": "join", "worker": true}', 'line 1: "worker"'),
        ('{"time": 0, "event": "join", "worker": 1}\n{"time": 1', "line 2: expected one JSON object"),
        ('[{"time": 0, "event": "join", "worker": 1}]', "line 1: expected one JSON object"),
        ("time,event,worker\n", "holds no events"),
        (b"PK\x03\x04\x00", "not a text file"),
    ],
)
def test_anything_unclear_is_refused_with_its_line(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


def test_the_heading_and_the_option_must_agree_on_the_unit(read):
    with pytest.raises(UsageError, match="in ms, but --time-unit says s"):
        read("time_ms,event,worker\n5,join,1\n", "s")


@given(st.integers(0, len(PLAIN)), st.text('\n\r",;{}#.:-e0 \t', max_size=4), st.integers(0, 3))
def test_a_damaged_trace_is_read_in_order_or_refused(read, at, noise, cut):
    try:
        times = [timed.time_s for timed in read(PLAIN[:at] + noise + PLAIN[at + cut :])]
    except UsageError as error:
        assert "line" in str(error) or "no events" in str(error)
    else:
        assert times == sorted(times)
