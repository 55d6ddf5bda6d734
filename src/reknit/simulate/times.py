"""Turns the times of a trace into seconds."""

import math
import re
from datetime import datetime, timedelta, timezone
from fractions import Fraction

import dateutil.parser

from reknit.simulate.rows import DATE, LineError, Row, Table, stem_of, unit_of

SECONDS_PER_UNIT = {
    "ns": Fraction(1, 10**9),
    "us": Fraction(1, 10**6),
    "ms": Fraction(1, 1000),
    "s": Fraction(1),
    "min": Fraction(60),
    "h": Fraction(3600),
    "d": Fraction(86400),
}

_CLOCK = re.compile(r"(\d{1,9}):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
_THOUSANDS_SEPARATORS = {".": r"[,\s'\u2019]", ",": r"[.\s'\u2019]"}  # By decimal mark.
_FIELD_ORDERS = (("year", "month", "day"), ("day", "month", "year"), ("month", "day", "year"))
_CLOCK_WITH_DASHES = re.compile(r"T\d\d-\d\d-| \d\d?-\d\d")
"""dateutil would take the minutes of 10-15-00 for a time zone."""
_SERIAL_DAYS = (36526, 54789)
"""The years 2000 to 2049, as a spreadsheet stores dates: in days since 1900."""


def read_times(table: Table, unit: str | None) -> list[float]:
    """Each row's time. The first row says whether they are dates, clock times or numbers; none may go back."""
    rows = table.rows
    if DATE.match(rows[0].time):
        times = _dates(rows)
    elif _CLOCK.fullmatch(rows[0].time):
        times = [_clock(row) for row in rows]
    else:
        marks = _decimal_marks(table)
        amounts = [_amount(row, marks) for row in rows]
        if not (unit or unit_of(rows[0].heading)) and _may_be_serials(amounts, stem_of(rows[0].heading)):
            raise LineError(
                rows[0].line,
                f"time {rows[0].time} is ambiguous: it could be seconds, or a spreadsheet's date in days. "
                "Give --time-unit s or --time-unit d (with `reknit run`, --chaos-time-unit).",
            )
        times = [_in_seconds(row, amount, unit) for row, amount in zip(rows, amounts, strict=True)]
    for index, row in enumerate(rows[1:]):
        if times[index + 1] < times[index]:
            raise LineError(row.line, f"time {row.time} is before the {rows[index].time} above. Sort the rows by time.")
    return times


def _dates(rows: list[Row]) -> list[float]:
    """Try each order of day, month and year. All the orders that fit every row must give the same times."""
    readings, errors = [], []
    for order in _FIELD_ORDERS:
        try:
            readings.append(_seconds_since_first(rows, order))
        except LineError as error:
            errors.append(error)
    if not readings:
        raise max(errors, key=lambda error: error.line)
    for row, *times in zip(rows, *readings, strict=True):
        if len(set(times)) > 1:
            problem = "is ambiguous: no row shows which number is the day and which the month or year"
            raise LineError(row.line, f"the date {row.time} {problem}. Write dates like 2025-01-31.")
    return readings[0]


def _seconds_since_first(rows: list[Row], order: tuple[str, ...]) -> list[float]:
    moments: list[datetime] = []
    for row in rows:
        if (moment := _date(row.time, order)) is None:
            like = "the one above" if moments else "2025-01-31 14:05:00"
            raise LineError(row.line, f"time {row.time!r} is not a date with a year, month and day, like {like}")
        moments.append(moment)
        if (moment.tzinfo is None) != (moments[0].tzinfo is None):
            raise LineError(row.line, "only some dates have a time zone. Give it on all or on none.")
        if moment.tzname() != moments[0].tzname():
            raise LineError(row.line, "the time zone changes, and its name is ambiguous. Write offsets like +01:00.")
    return [(moment - moments[0]).total_seconds() for moment in moments]


def _date(text: str, order: tuple[str, ...]) -> datetime | None:
    # dateutil would read GMT+1 as one hour behind GMT, as POSIX does.
    text = re.sub(r"(UTC|GMT)(?=[-+])|_", " ", text.upper())
    if not (match := DATE.match(text)) or _CLOCK_WITH_DASHES.match(text, match.end()):
        return None
    numbers = dict(zip(order, map(int, re.findall(r"\d+", match["numbers"] or "")), strict=False))
    first = next(iter(numbers), None)
    try:
        moment = dateutil.parser.parse(
            text, default=datetime.min, dayfirst=first == "day", yearfirst=first == "year", tzinfos=_time_zone
        )
    except (ValueError, ArithmeticError):
        return None
    # dateutil takes a missing year from the default, and swaps fields that do not fit the order it was given.
    is_in_order = all(getattr(moment, field) % 100 == number % 100 for field, number in numbers.items())
    return moment if is_in_order and moment.year != datetime.min.year else None


def _time_zone(name: str | None, offset_s: int | None) -> timezone | None:
    """A name such as CST has several meanings. It is kept as a label, which must be the same in every row."""
    if offset_s is not None:
        return timezone(timedelta(seconds=offset_s), "")
    return timezone(timedelta(), name) if name else None


def _may_be_serials(amounts: list[float], heading: str) -> bool:
    """Whole numbers are taken for seconds, unless their heading suggests dates."""
    if heading in ("elapsed", "t") or not all(_SERIAL_DAYS[0] <= amount < _SERIAL_DAYS[1] for amount in amounts):
        return False
    return heading not in ("", "time") or not all(amount.is_integer() for amount in amounts)


def _clock(row: Row) -> float:
    if not (match := _CLOCK.fullmatch(row.time)):
        raise LineError(row.line, f"time {row.time!r} is not H:MM:SS, as the first row's is")
    return int(match[1]) * 3600 + int(match[2]) * 60 + float(match[3].replace(",", "."))


def _decimal_marks(table: Table) -> str:
    """The characters that may be the decimal mark. One time such as 0,5 or 1,200,000 settles it for the file."""
    for row in table.rows:
        marks = [mark for mark in ".," if _number(row.time, mark) is not None]
        if len(marks) == 1:
            return marks[0]
    return "." if table.point_is_decimal and not any("," in row.time for row in table.rows) else ".,"


def _amount(row: Row, marks: str) -> float:
    readings = sorted({number for mark in marks if (number := _number(row.time, mark)) is not None})
    if not readings:
        raise LineError(
            row.line,
            f"cannot read the time {row.time!r}. Write every time in one way: "
            "as a number of at least 0, as H:MM:SS, or as a date like 2025-01-31 14:05:00.",
        )
    if len(readings) > 1:
        raise LineError(
            row.line,
            f"time {row.time} could be {readings[0]:g} or {readings[1]:g}. "
            "Write it without a thousands separator, or with other than three decimals.",
        )
    return readings[0]


def _number(text: str, mark: str) -> float | None:
    """What `text` means where `mark` is the decimal mark, if anything."""
    separator = _THOUSANDS_SEPARATORS[mark]
    whole = rf"[1-9]\d{{0,2}}(?:{separator}\d{{3}})+|\d*"
    if not re.fullmatch(rf"\+?(?=[{mark}]?\d)(?:{whole})(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?", text):
        return None
    return float(re.sub(separator, "", text).replace(mark, "."))


def _in_seconds(row: Row, amount: float, unit: str | None) -> float:
    named = unit_of(row.heading)
    if unit and named and unit != named:
        raise LineError(row.line, f"the heading says that times are in {named}, but --time-unit says {unit}")
    scale = SECONDS_PER_UNIT[unit or named or "s"]
    seconds = amount * scale.numerator / scale.denominator
    if not math.isfinite(seconds):
        raise LineError(row.line, f"time {row.time} is too large")
    return seconds
