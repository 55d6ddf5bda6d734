"""Finds and interprets the traceback in a worker's stderr, so that a failing job prints only its first cause, once."""

import json
import re
from pathlib import Path

from reknit.core.peer_errors import is_surely_a_peers
from reknit.supervisor.process import as_main
from reknit.system import sources

_HOLD_S = 3.0
"""If a worker is still alive this long after a traceback, that was only logged, so it is shown."""
_EXIT_HOLD_S = 20.0
"""The same wait for a traceback that reaches the top of the script, since a large process is slow to exit."""

_HEADER = b"Traceback (most recent call last):"
_START = re.compile(rb"(?:\[rank\d+\]: )?(?:  \+ Exception Group )?" + re.escape(_HEADER))
_UNPARSED = re.compile(rb'  File "[^\n]*", line \d+\n')
"""How a syntax error in the script itself begins, with no header."""
_FROM_THE_TOP = re.compile(re.escape(_HEADER) + rb"\n.*, in (?:<module>|_run_module_as_main)\n")
_MAX_HELD_BYTES = 256 << 10
_MAX_DETAIL = 6000
_MAX_SUMMARY = 330
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
_GROUP_PREFIX = re.compile(r"^  [+|] (?:Exception Group )?", re.MULTILINE)
_LAST = re.compile(r"^Traceback \(most recent call last\):\n?((?:[ \n].*\n?)*)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+)', re.MULTILINE)


class TracebackFilter:
    """Holds back a stream from the first line of a traceback on."""

    def __init__(self) -> None:
        self.enabled = True
        self.since: float | None = None
        """When the traceback that is held, or was the last thing shown, began."""
        self.held = b""
        self._shown = b""

    def filter(self, lines: bytes, now: float) -> bytes:
        """Returns the part of `lines` that can be shown now."""
        passed = b""
        if not self.held:
            self.forget()
            start = (_START.search(lines) if _HEADER in lines else _UNPARSED.match(lines)) if self.enabled else None
            if start is None:
                return lines
            passed, lines, self.since = lines[: start.start()], lines[start.start() :], now
        self.held += lines
        return passed + self.release() if len(self.held) > _MAX_HELD_BYTES else passed

    def is_due(self, now: float) -> bool:
        if self.since is None or now - self.since <= _HOLD_S:
            return False
        return now - self.since > _EXIT_HOLD_S or not self.is_from_the_top

    def release(self) -> bytes:
        held, self.held = self.held, b""
        self._shown = held or self._shown
        return held

    def forget(self) -> None:
        """Call this when the worker prints something else, which means that the earlier traceback was not fatal."""
        if not self.held:
            self.since, self._shown = None, b""

    @property
    def is_from_the_top(self) -> bool:
        text = self.held or self._shown
        return bool(_FROM_THE_TOP.search(text) or _UNPARSED.match(text))

    @property
    def traceback(self) -> str | None:
        text = self.held or self._shown
        text = _HEADER + b"\n" + text if _UNPARSED.match(text) else text
        return _RANK_PREFIX.sub("", text.decode(errors="replace")).rstrip() or None


def recorded(error_file: Path) -> str | None:
    """The traceback that torch's `@record` wrote."""
    try:
        traceback = json.loads(error_file.read_bytes())["message"]["extraInfo"]["py_callstack"]
        return str(traceback).encode(errors="replace").decode().rstrip() or None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def summarise(traceback: str) -> str:
    """Name the error and the last line of the user's own code, as in `ValueError: bad sample at train.py:42`."""
    frames, error = _last_error(traceback)
    line = re.sub(r"^(\S+:)\s+", r"\1 ", error).partition("\n")[0].strip() or "an exception"
    line = line if len(line) <= _MAX_SUMMARY else f"{line[:_MAX_SUMMARY]}..."
    return f"{line} at {place}" if (place := _own_place(frames)) else line


def is_secondary(traceback: str) -> bool:
    """Whether this is what `torch.distributed` raises when a peer dies."""
    return is_surely_a_peers(_last_error(traceback)[1][:1000])


def is_side_effect(traceback: str) -> bool:
    """Whether it says only that a peer has gone, or that the worker was interrupted."""
    return is_secondary(traceback) or summarise(traceback).startswith("KeyboardInterrupt")


def is_unfinished(traceback: str) -> bool:
    """Whether it stops before it names an error. Python writes it in pieces, between which a signal can come."""
    return not _last_error(traceback)[1].strip()


def signature(traceback: str) -> str:
    """Identify an error by its type and location. The message is left out, because it can differ between ranks."""
    frames, error = _last_error(traceback)
    return f"{_type_of(error)} {_FRAME.findall(frames)[-1:]}"


def own_signature(traceback: str) -> str:
    """The same, by the last line of the user's own code. Many mistakes end on the same line of a library."""
    frames, error = _last_error(traceback)
    return f"{_type_of(error)} at {_own_place(frames)}"


def without_launcher(stack: str) -> str:
    """Remove reknit's frames above the script. They come last, because a stack dump lists the newest call first."""
    return stack.partition(f'\n  File "{as_main.__file__}"')[0]


def shorten(detail: str) -> str:
    """Cut the middle, since the record that carries a detail has a size limit."""
    if len(detail) <= _MAX_DETAIL:
        return detail
    head = _MAX_DETAIL // 3
    return f"{detail[:head]}\n  [... cut: the event log has it all ...]\n{detail[head - _MAX_DETAIL :]}"


def _type_of(error: str) -> str:
    return re.split(r"[^A-Za-z0-9_.]", error, maxsplit=1)[0]


def _own_place(frames: str) -> str | None:
    places = _FRAME.findall(frames)
    own = [place for place in places if not sources.is_installed(place[0])] or places
    return f"{Path(own[-1][0]).name}:{own[-1][1]}" if own else None


def _last_error(traceback: str) -> tuple[str, str]:
    """The frames of the exception that ended the script, and all that follows them."""
    text = _GROUP_PREFIX.sub("", traceback)
    matches = list(_LAST.finditer(text))
    # Errors during the interpreter's shutdown are printed in the same form, but did not end the script.
    fatal = [match for match in matches if "Exception ignored" not in text[: match.start()]] or matches
    return (fatal[-1][1], text[fatal[-1].end() :]) if fatal else ("", text)
