"""Finds the time, event and worker of each row in the text of a CSV or JSON Lines trace."""

import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from reknit.core.elastic import Change, Fail, Join, Leave
from reknit.errors import UsageError

EVENTS: dict[str, type[Change]] = {"join": Join, "add": Join, "leave": Leave, "fail": Fail, "remove": Fail}

_UNIT_HEADINGS = ("seconds", "second", "milliseconds", "ms", "minutes", "minute", "hours", "hour", "days")
# The headings for each field, best first: next to a column `worker`, a column `id` is something else.
_HEADINGS = {
    "time": ("time", "timestamp", "t", "ts", "elapsed", "date", *_UNIT_HEADINGS),
    "event": ("event", "action", "operation", "op", "type", "kind"),
    "worker": ("worker", "node", "host", "hostname", "instance", "machine", "member", "rank", "name", "id"),
}
_QUALIFIERS = ("id", "name", "in")
_UNITS = {
    "ns": ("ns", "nanoseconds"),
    "us": ("us", "\u03bcs", "usec", "microseconds"),
    "ms": ("ms", "msec", "millis", "milliseconds"),
    "s": ("s", "sec", "secs", "second", "seconds"),
    "min": ("min", "mins", "minute", "minutes"),
    "h": ("h", "hr", "hrs", "hour", "hours"),
    "d": ("d", "days"),
}
_UNIT_OF = {word: unit for unit, words in _UNITS.items() for word in words}
_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 1000
_MAX_LINES = 10_000_000

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+)?"
    r"(?:(?P<numbers>\d{1,4}(?P<mark>[-/.] ?)\d\d?(?P=mark)\d{1,4})(?!\d)|\d{8}(?=T)"
    rf"|\d{{1,4}}(?:st|nd|rd|th)?\W+{_MONTH}\W+\d+|{_MONTH}\W+\d\d?(?:st|nd|rd|th)?\W+\d+)",
    re.IGNORECASE,
)
"""The start of a time that has a day and a month. dateutil alone would make a date of almost any number."""


class LineError(UsageError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")
        self.line = line


@dataclass(frozen=True)
class Row:
    line: int
    time: str
    event: str
    worker: str
    heading: str
    """The heading of the time, or empty. It may name a unit, as `time_ms` does."""


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    point_is_decimal: bool
    """False where the file may come from a spreadsheet that writes one thousand as 1.000."""


def read_table(text: str) -> Table:
    lines = list(itertools.islice(io.StringIO(text, newline=None), _MAX_LINES + 1))
    if len(lines) > _MAX_LINES:
        raise LineError(len(lines), f"a trace may have {_MAX_LINES:,} lines. Replay a part of it.")
    if any(re.match(r"[\s\[]*\{", line) for line in lines):
        return Table(list(_json_rows(lines)), point_is_decimal=True)
    delimiter = _delimiter(lines)
    return Table(list(_csv_rows(lines, delimiter)), point_is_decimal=delimiter != ";")


def _json_rows(lines: list[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.lstrip().startswith(("#", "//")):
            continue
        try:
            # As pairs, so that a key given twice is noticed; numbers stay text, to be read as a CSV's are.
            pairs = json.loads(line, object_pairs_hook=tuple, parse_int=str, parse_float=str)
        except (ValueError, RecursionError):
            pairs = None
        if not isinstance(pairs, tuple):
            raise LineError(number, 'expected one JSON object a line, like {"time": 0, "event": "join", "worker": 1}')
        keys = [key for key, _ in pairs]
        columns = _named_columns(number, keys)
        for field in _HEADINGS:
            if field not in columns or not isinstance(pairs[columns[field]][1], str):
                raise LineError(number, f'"{field}" is missing, or is neither text nor a number')
        time, event, worker = (pairs[columns[field]][1].strip() for field in _HEADINGS)
        yield Row(number, time, event, worker, keys[columns["time"]])


def _delimiter(lines: list[str]) -> str:
    """The delimiter that most often separates an event's name. Titles and comments mislead `csv.Sniffer`."""
    sample = [line.casefold() for line in lines[:_SAMPLE_LINES]]

    def evidence(delimiter: str) -> int:
        rows = (line.split(delimiter) for line in sample if delimiter in line)
        return sum(any(cell.strip().strip("\"'") in EVENTS for cell in cells) for cells in rows)

    best = max(_DELIMITERS, key=evidence)
    if evidence(best):
        return best
    return " " if evidence(" ") else max(_DELIMITERS, key="".join(sample).count)


def _csv_rows(lines: list[str], delimiter: str) -> Iterator[Row]:
    """Skip titles. After a full header, or from the first row that looks like data, every row must be data."""
    header: list[str] = []
    stems: list[str] = []
    columns: dict[str, int] = {}
    for number, cells in _records(lines, delimiter):
        if not columns:
            named = _named_columns(number, header)
            if "time" in named and _is_unit(under_time := _cell(cells, named["time"])):
                header[named["time"]] += f" {under_time}"
                continue
            if len(named) < len(_HEADINGS) and not _looks_like_data(cells):
                # A header in another language may still name its unit.
                has_unit = not named and len(cells) >= len(_HEADINGS) and unit_of(cells[0])
                if has_unit or len(_named_columns(number, cells)) >= max(1, len(named)):
                    header = cells
                continue
            columns = _columns(number, header, cells)
            stems = [stem_of(heading) for heading in header]
        if cells == header:
            continue
        if any(cells[max(len(header), max(columns.values()) + 1) :]):
            raise LineError(number, "more values than columns. Name every column in a header row, or remove the extra.")
        time, event, worker = (_cell(cells, columns[field]) for field in _HEADINGS)
        if "date" in stems and stems.index("date") != columns["time"]:
            time = _with_date(_cell(cells, stems.index("date")), time)
        yield Row(number, time, event, worker, _cell(header, columns["time"]))


def _with_date(date: str, time: str) -> str:
    """Join a date to a time of day. A spreadsheet may write them as a number of days and a fraction of a day."""
    if re.match(r"\d\d?:", time):
        return f"{date} {time}"
    return date + time[1:] if re.fullmatch(r"\d{5} 0[.,]\d+", f"{date} {time}") else time


def _records(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row that is not blank, a ruled line or a comment, with the line that it starts on."""
    reader = csv.reader((_uncommented(line, delimiter) for line in lines), delimiter=delimiter, skipinitialspace=True)
    number = 1
    try:
        for record in reader:
            if any("\n" in cell and re.search(rf"\b({'|'.join(EVENTS)})\b", cell, re.I) for cell in record):
                raise LineError(number, "a quotation mark opens here and takes in the rows below")
            cells = [cell.strip().strip("'") for cell in record]
            if re.search(r"[^\W_]", "".join(cells)):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise LineError(number, f"this is not CSV ({error})") from None


def _uncommented(line: str, delimiter: str) -> str:
    """A header may be written as a comment, and a comment may follow the values."""
    if comment := re.match(r"\s*#(\s|$)", line):
        stems = [stem_of(cell) for cell in line[comment.end() :].split(delimiter)]
        is_header = len(stems) == len(_HEADINGS) and all(set(stems) & set(names) for names in _HEADINGS.values())
        return line[comment.end() :] if is_header else "\n"
    return re.sub(r'\s+#\s[^"\n]*$', "", line)


def _looks_like_data(cells: list[str]) -> bool:
    """A row with one bad value also counts, so that it is reported rather than skipped as a title."""
    values = [cell for cell in cells if cell]
    if len(values) < 2:
        return bool(re.match(rf"[\d.]+\W+({'|'.join(EVENTS)})\b", values[0], re.I))
    if len(values) == 2 and re.fullmatch(r"(19|20)\d\d", values[0]) and values[1].casefold() not in EVENTS:
        return False  # A title that opens with a year.
    starts_with_time = bool(re.fullmatch(r"[-+]?\.?\d[-+\d.,:TZeE ]*(m?s|min|h)?", values[0]))
    starts_with_date = len(values) > 2 and DATE.match(values[0]) is not None
    return starts_with_time or starts_with_date or sum(value.casefold() in EVENTS for value in values) == 1


def _columns(line: int, header: list[str], first: list[str]) -> dict[str, int]:
    """Where each field is: under its heading, or else in the order time, event, worker."""
    named = _named_columns(line, header)
    if len(named) == len(_HEADINGS):
        stems = [stem_of(heading) for heading in header]
        if "rank" in stems and stems[named["worker"]] not in ("rank", "worker"):
            raise LineError(line, "both a machine and a rank are given. Name the one that comes and goes `worker`.")
        return named
    used = [index for index, cell in enumerate(first) if cell]
    if len(used) != len(_HEADINGS):
        raise LineError(
            line, f"expected 3 values, found {len(used)}. Give time, event and worker, or name them in a header row."
        )
    unit = re.search(r"[(\[](.*)[)\]]", _cell(header, used[0]))
    if unit and len(named) > 1 and not unit_of(unit[1]) and unit[1].casefold() != "utc":
        raise LineError(line, f"the unit {unit[1]!r} is not one of {', '.join(_UNITS)}")
    in_order = dict(zip(_HEADINGS, used, strict=True))
    # One known word may be part of a title. Two make a header, and a header must not be overruled.
    if len(named) > 1 and not named.items() <= in_order.items():
        (missing,) = _HEADINGS.keys() - named.keys()
        raise LineError(line, f"cannot tell which column is the {missing}. Name it `{missing}` in the header row.")
    return in_order


def _named_columns(line: int, headings: Sequence[str]) -> dict[str, int]:
    stems = [stem_of(heading) for heading in headings]
    columns = {}
    for field, names in _HEADINGS.items():
        if name := next((name for name in names if name in stems), None):
            if stems.count(name) > 1:
                raise LineError(line, f"more than one column could be the {field}. Rename or remove the others.")
            columns[field] = stems.index(name)
    return columns


def stem_of(heading: str) -> str:
    """A heading without its unit or qualifier: `Time (ms)` is `time`, and `workerId` is `worker`."""
    first, *rest = _words(heading) or [""]
    qualifiers = (*_QUALIFIERS, "type") if first in _HEADINGS["event"] else _QUALIFIERS  # A `node type` is no node.
    return " ".join([first, *(word for word in rest if word not in _UNIT_OF and word not in qualifiers)])


@functools.lru_cache
def unit_of(heading: str) -> str | None:
    return next((_UNIT_OF[word] for word in _words(heading) if word in _UNIT_OF), None)


def _is_unit(cell: str) -> bool:
    return " ".join(_words(cell)) in _UNIT_OF


def _words(heading: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).casefold())


def _cell(cells: list[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""
