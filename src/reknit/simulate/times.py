"""Turns the times of a trace into seconds."""

import math
import re
from datetime import UTC, datetime
from fractions import Fraction

from reknit.simulate.rows import LineError, Row, Table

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
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def read_times(table: Table, unit: str | None) -> list[float]:
    """Each row's time. The first row says whether they are dates, clock times or numbers; none may go back."""
    rows = table.rows
    if _DATE.match(rows[0].time):
        times = _dates(rows)
    elif _CLOCK.fullmatch(rows[0].time):
        times = [_clock(row) for row in rows]
    else:
        marks = _decimal_marks(table)
        times = [_in_seconds(row, _amount(row, marks), unit) for row in rows]
    for index, row in enumerate(rows[1:]):
        if times[index + 1] < times[index]:
            raise LineError(row.line, f"time {row.time} is before the {rows[index].time} above. Sort the rows by time.")
    return times


def _dates(rows: list[Row]) -> list[float]:
    moments: list[datetime] = []
    for row in rows:
        try:
            moments.append(datetime.fromisoformat(re.sub(r" (?=\d:)", " 0", row.time.upper())))
        except ValueError:
            raise LineError(row.line, f"time {row.time!r} is not a date like 2025-01-31 14:05:00") from None
        if (moments[-1].tzinfo is None) != (moments[0].tzinfo is None):
            raise LineError(row.line, "only some dates have a time zone. Give it on all or on none.")
    moments = [moment.replace(tzinfo=moment.tzinfo or UTC) for moment in moments]
    return [(moment - moments[0]).total_seconds() for moment in moments]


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
    if unit and row.unit and unit != row.unit:
        raise LineError(row.line, f"the heading says that times are in {row.unit}, but --time-unit says {unit}")
    scale = SECONDS_PER_UNIT[unit or row.unit or "s"]
    seconds = amount * scale.numerator / scale.denominator
    if not math.isfinite(seconds):
        raise LineError(row.line, f"time {row.time} is too large")
    return seconds
