"""The values that `reknit run`'s flags take. Each parser raises `ArgumentTypeError` for anything else."""

import re
import signal
from argparse import ArgumentTypeError
from pathlib import Path

from reknit.supervisor.config import Std

_DURATION = re.compile(r"((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]{1,2})?)(ms|s|m|h|d)?")
_SECONDS = {"ms": 0.001, "s": 1, None: 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST_S = 1e9
_RESERVED_SIGNALS = ("SIGKILL", "SIGSTOP", "SIGCHLD", "SIGCONT", "SIGTSTP", "SIGPIPE", "SIGSEGV", "SIGBUS")


def duration_or_zero(text: str) -> float:
    if not (match := _DURATION.fullmatch(text.strip())):
        raise ArgumentTypeError(f"{text!r} is not a duration such as 10, 0.5, 500ms, 10s, 10m or 2h")
    return min(float(match[1]) * _SECONDS[match[2]], _LONGEST_S)


def duration(text: str) -> float:
    if text.startswith("-") or not (seconds := duration_or_zero(text)):
        raise ArgumentTypeError(f"must be positive, not {text}")
    return seconds


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise ArgumentTypeError(f"{text!r} is not a whole number from 0 to 999999999")
    return int(text)


def positive_count(text: str) -> int:
    if not (number := count(text)):
        raise ArgumentTypeError("must be at least 1")
    return number


def port(text: str) -> int:
    if (number := count(text)) > 65535:
        raise ArgumentTypeError(f"{text} is not a port: they end at 65535")
    return number


def name(text: str) -> str:
    if not (0 < len(text) <= 64 and text.isprintable()):
        raise ArgumentTypeError("must be 1 to 64 printable characters")
    return text


def command(text: str) -> str:
    if not text.strip():
        raise ArgumentTypeError("is empty, as from a shell variable that is not set")
    return text


def path(text: str) -> Path:
    if not text:
        raise ArgumentTypeError("is empty, as from a shell variable that is not set")
    if "://" in text:
        raise ArgumentTypeError(
            "must be on a disk. To save checkpoints to a URL, give it to reknit.init as checkpoint_dir"
        )
    return Path(text)


def node_range(text: str) -> tuple[int, int]:
    least, colon, most = text.partition(":")
    bounds = positive_count(least), positive_count(most if colon else least)
    if bounds[0] > bounds[1]:
        raise ArgumentTypeError(f"the minimum is above the maximum in {text}")
    return bounds


def ranks(text: str) -> frozenset[int] | None:
    return frozenset(map(count, text.split(","))) if text else None


def streams(text: str) -> Std | dict[int, Std]:
    if re.fullmatch(r"[0-3]", text):
        return Std(int(text))
    if not re.fullmatch(r"[0-9]{1,9}:[0-3](,[0-9]{1,9}:[0-3])*", text):
        raise ArgumentTypeError(f"{text!r} is not 0, 1 (stdout), 2 (stderr), 3 (both) or a list such as 0:3,1:2")
    return {int(pair[:-2]): Std(int(pair[-1])) for pair in text.split(",")}


def texts(text: str) -> list[str]:
    """A list in which a doubled comma stands for a comma."""
    return [item.replace(",,", ",") for item in re.findall(r"(?:,,|[^,])+", text)]


def options(text: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in text.split(",")] if text.strip() else []
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise ArgumentTypeError(f"{text!r} is not a list of KEY=VALUE")
    return {key.strip(): value.strip() for key, _, value in pairs}


def signals(text: str) -> tuple[signal.Signals, ...]:
    names = [item.strip() for item in text.split(",")]
    for item in names:
        if item not in signal.Signals.__members__ or item in _RESERVED_SIGNALS:
            raise ArgumentTypeError(f"{item!r} is not a signal that can stop the job, such as SIGTERM")
    return tuple(signal.Signals[item] for item in names)
