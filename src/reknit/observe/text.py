"""How figures and users' text are written for a person."""

import re
import shlex
import time

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LONGEST_NAME = 40


def duration(seconds: float) -> str:
    """Two or three significant figures: `43 ms`, `4.2 s`, `12m 05s`, `3h 20m`, `2d 04h`."""
    if seconds < 0.00995:
        return f"{max(seconds, 0) * 1000:.1f} ms"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {whole_seconds:02}s"


def clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))


def date(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def command(words: list[str]) -> str:
    """Without the interpreter's folder, which would crowd out the script."""
    return shlex.join([word.rpartition("/")[2] for word in words[:1]] + words[1:])


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"


def value(number: float | None) -> str:
    """A loss or a metric, which the log gives as None where it is not finite."""
    return "not finite" if number is None else f"{number:.4g}"


def short(name: str, length: int = _LONGEST_NAME) -> str:
    """A user's name for something, on one line. Long names tend to differ in their ends, so that part is kept."""
    name = one_line(name)
    return name if len(name) <= length else f"…{name[1 - length :]}"


def printable(text: str) -> str:
    """Without the characters that a terminal would obey, other than tabs and line ends."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))
