"""Reads a trace file into timed events."""

import itertools
import math
import os
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import charset_normalizer

from reknit.core.elastic import Change
from reknit.errors import UsageError
from reknit.simulate.rows import EVENTS, LineError, Row, read_table
from reknit.simulate.times import read_times

_MAX_BYTES = 256 << 20
_NO_GUESSING: dict[str, Any] = {"threshold": math.inf, "language_threshold": math.inf, "preemptive_behaviour": False}
"""A trace has too few words to guess its language from, so the first encoding that can decode it is taken."""
_PLACEHOLDERS = ("", "-", "n/a", "#n/a", "nan", "null", "none")
# Not taken for a name: a spreadsheet that saved long ids as 4.19E+11 may have merged two workers.
_OTHER_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?(e[-+]\d+)?")
_NOT_A_NAME = re.compile(r"#.*[!?]|.*[,;]|\d+-\d+")
"""A spreadsheet's error, a stray delimiter, or a range."""
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(frozen=True)
class TimedEvent:
    line: int
    time_s: float
    event: Change
    name: str
    """What the trace calls the worker, in lower case."""


def read_trace(path: str | os.PathLike[str], time_unit: str | None = None) -> list[TimedEvent]:
    """The events of a CSV or JSON Lines trace: at least one, in the file's order, which is also that of time.

    `time_unit` is a key of `SECONDS_PER_UNIT`; without it, times are in the unit that their heading names, or in
    seconds. A numbered worker keeps its number as its id. Named ones get the lowest free ids as they appear.
    Raises `UsageError`, with the line, for anything unreadable or ambiguous.
    """
    try:
        table = read_table(_read_text(Path(path)))
        if not table.rows:
            raise UsageError(f"{path} holds no events. A trace has rows of time, event and worker, like `0,join,1`.")
        kinds = [_kind(row) for row in table.rows]
        workers = [_worker(row) for row in table.rows]
        times = read_times(table, time_unit)
    except LineError as error:
        raise UsageError(f"{path}, {error}") from None
    ids = _assign_ids(workers)
    return [
        TimedEvent(row.line, time_s, kind(ids[worker]), str(worker))
        for row, time_s, kind, worker in zip(table.rows, times, kinds, workers, strict=True)
    ]


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the trace {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise UsageError(f"{path} is too large: a trace may have {_MAX_BYTES >> 20} MiB. Replay a part of it.")
    # Latin-1 stands in for every Windows code page: names only have to stay distinct, and it keeps bytes distinct.
    decoded = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16", "latin_1"], **_NO_GUESSING).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise UsageError(f"{path} is not a text file. Unpack it, or save it as CSV in UTF-8.")
    # Files joined with `cat` have byte-order marks in the middle too, and DOS tools end a file with Ctrl-Z.
    return re.sub("[\ufeff\u200b]", "", text).removesuffix("\x1a")


def _kind(row: Row) -> type[Change]:
    try:
        return EVENTS[row.event.casefold()]
    except KeyError:
        raise LineError(row.line, f"the event {row.event!r} is not one of {', '.join(EVENTS)}") from None


def _worker(row: Row) -> int | str:
    name = " ".join(unicodedata.normalize("NFC", row.worker).lower().split())
    if name in _PLACEHOLDERS:
        raise LineError(row.line, "the worker is missing")
    if (whole := re.fullmatch(r"\+?(\d{1,20})(?:[.,]00?)?", name)) and int(whole[1]) < 2**64:
        return int(whole[1])
    if _OTHER_NUMBER.fullmatch(name) or _NOT_A_NAME.fullmatch(name) or _UNPRINTABLE.search(name):
        raise LineError(row.line, f"the worker {row.worker!r} is neither a name nor a whole number from 0 to 2**64 - 1")
    return name


def _assign_ids(workers: list[int | str]) -> dict[int | str, int]:
    numbered = {worker for worker in workers if isinstance(worker, int)}
    free = (number for number in itertools.count() if number not in numbered)
    return {worker: worker if isinstance(worker, int) else next(free) for worker in dict.fromkeys(workers)}
