import re
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reknit.core import Fail, Join, Leave
from reknit.errors import UsageError
from reknit.simulate import rows, trace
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
        ("03/04/2026,join,1\n04/04/2026,join,2\n", "line 2: the date 04/04/2026 is ambiguous"),
        ("14/03/26,join,1\n15/03/26,join,2\n", "line 2: the date 15/03/26 is ambiguous"),
        ("13/03/2026,join,1\n03/14/2026,join,2\n", "line 2: time '03/14/2026' is not a date"),
        ("2026-03-01,join,1\n2026-13-03,join,2\n", "line 2: time '2026-13-03' is not a date"),
        ("1 Mar 2026 10:00,join,1\n11:00,join,2\n", "line 2: time '11:00' is not a date"),
        ("Mar 1 10:00:00,join,1\n", "line 1: time 'Mar 1 10:00:00' is not a date with a year"),
        ("March 2026 10:00,join,1\n", "line 1: cannot read the time"),
        ("2026-03-01 10-15-00,join,1\n", "line 1: time '2026-03-01 10-15-00' is not a date"),
        ("1 Mar 2026 10:00,jion,1\n2 Mar 2026 10:00,join,2\n", "line 1: the event 'jion'"),
        ("1 Mar 2026 10:00 CET,join,1\n1 Apr 2026 10:00 CEST,join,2\n", "line 2: the time zone changes"),
        ("timestamp,event,worker\n46082.4166666667,join,1\n46115.5,join,2\n", "line 2: .* ambiguous.*--time-unit d"),
        ("date,event,worker\n46082,join,1\n", "line 2: time 46082 is ambiguous"),
        ("46082,4375;join;1\n", "line 1: time 46082,4375 is ambiguous"),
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


@pytest.mark.parametrize(
    ("first", "second", "seconds"),
    [
        ("2026/03/01 10:00:00", "2026/03/02 10:00:01", 86401),
        ("1 Mar 2026 10:00:00", "2 Mar 2026 10:00:01", 86401),
        ("March 1st, 2026 11:00 AM", "March 1st, 2026 1:00 PM", 7200),
        ("01-Mar-26 10:00", "02-Mar-26 10:00", 86400),
        ("03/04/2026", "13/04/2026", 10 * 86400),
        ("03/04/2026", "03/14/2026", 10 * 86400),
        ("3/4/26 10:00", "3/14/26 10:00", 10 * 86400),
        ("03.04.2026 10:00", "03.04.2026 11:00", 3600),
        ("20260301T100000Z", "20260301T120000+0100", 3600),
        ("2026-03-01_10:00", "2026-03-01_10:01", 60),
        ("Sun Mar  1 10:00:00 CET 2026", "Sun Mar  1 10:00:05 CET 2026", 5),
        ("Sun Mar 29 2026 01:00:00 GMT+0100", "Sun Mar 29 2026 03:00:00 GMT+0200", 3600),
    ],
)
def test_dates_count_from_the_first(read, first, second, seconds):
    assert [timed.time_s for timed in read(f'"{first}",join,1\n"{second}",join,2\n')] == [0, seconds]


MOMENTS = st.lists(st.datetimes(datetime(2001, 1, 1), datetime(2040, 1, 1)), min_size=1, max_size=3).map(sorted)
CLEAR_DATES = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%B %d, %Y", "%a, %d %b %Y", "%d-%b-%y", "%Y-%b-%d"]
UNCLEAR_DATES = ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m-%d-%Y", "%d/%m/%y", "%m/%d/%y", "%y-%m-%d"]


@pytest.mark.parametrize("date", CLEAR_DATES + UNCLEAR_DATES)
@given(moments=MOMENTS, clock=st.sampled_from(["%H:%M:%S.%f", "%I:%M:%S.%f %p"]))
def test_a_date_is_read_correctly_or_called_ambiguous(read, date, moments, clock):
    try:
        events = read("".join(f"{moment:{date} {clock}};join;1\n" for moment in moments))
    except UsageError as error:
        assert date in UNCLEAR_DATES and "is ambiguous" in str(error)
    else:
        assert [timed.time_s for timed in events] == [(moment - moments[0]).total_seconds() for moment in moments]


@given(st.sampled_from(["2026-03-01", "1 Mar 2026", "3/1/26"]), st.text(" :.,+-/019TZPMhe", max_size=14))
def test_a_damaged_date_is_read_or_refused_with_its_line(read, date, noise):
    try:
        assert read(f"{date}{noise};join;1\n")[0].time_s == 0
    except UsageError as error:
        assert "line 1: " in str(error)


@pytest.mark.parametrize(
    ("heading", "times", "unit", "seconds"),
    [
        ("timestamp", (46082.4166666667, 46115.5), "d", 794 * 3600),
        ("timestamp", (46082.5, 46115.5), "s", 33),
        ("timestamp_s", (46082.5, 46115.5), None, 33),
        ("elapsed", (46082.5, 46115.5), None, 33),
        ("time", (39600, 43200), None, 3600),
        ("timestamp", (0, 46082.5), None, 46082.5),
        ("timestamp", (1772359200.5, 1772362800.5), None, 3600),
    ],
)
def test_numbers_that_are_not_in_doubt_are_read(read, heading, times, unit, seconds):
    first, second = read(f"{heading},event,worker\n{times[0]},join,1\n{times[1]},join,2\n", unit)
    assert second.time_s - first.time_s == pytest.approx(seconds)


@given(
    st.tuples(st.text("abéüñøß", min_size=1), st.sampled_from(["latin-1", "cp1252"]))
    | st.tuples(st.text("aéœ节点ж€✅", min_size=1), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
)
def test_names_survive_the_encoding(read, case):
    name, encoding = case
    assert [timed.name for timed in read(f"# coding: latin-1\n0,join,{name}\n".encode(encoding))] == [name]


@pytest.mark.parametrize(("module", "limit"), [(trace, "_MAX_BYTES"), (rows, "_MAX_LINES")])
def test_a_trace_that_would_not_fit_in_memory_is_refused(read, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 3)
    with pytest.raises(UsageError, match="Replay a part of it"):
        read(PLAIN)


@given(st.integers(0, len(PLAIN)), st.text('\n\r",;{}#.:-e0 \t', max_size=4), st.integers(0, 3))
def test_a_damaged_trace_is_read_in_order_or_refused(read, at, noise, cut):
    try:
        times = [timed.time_s for timed in read(PLAIN[:at] + noise + PLAIN[at + cut :])]
    except UsageError as error:
        assert "line" in str(error) or "no events" in str(error)
    else:
        assert times == sorted(times)


def test_a_date_serial_beside_a_fraction_of_a_day_is_one_time(read):
    content = "Date,Time,Event,Node\n46095,0.375,join,a\n46096,0.5,join,b\n"
    with pytest.raises(UsageError, match="ambiguous"):
        read(content)
    first, second = read(content, "d")
    assert second.time_s - first.time_s == 27 * 3600
