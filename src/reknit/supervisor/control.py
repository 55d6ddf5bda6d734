"""The socket on which a supervisor takes commands. It never blocks."""

import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from reknit.core.commands import Answer, Command, Result
from reknit.core.record import Record, Verdict
from reknit.supervisor.steering import Steering, Task, last_answer

_LONGEST_COMMAND = 4096
_READ_TIMEOUT_S = 10.0
_MOST_CALLERS = 64


@dataclass
class _Caller:
    link: socket.socket
    since: float
    heard: bytes = b""
    command: Command | None = None
    task: Task | None = None


class ControlSocket:
    def __init__(self, path: Path, steering: Steering) -> None:
        """`path` lies in a folder that only the owner can enter."""
        self.path = path
        self.verdict: Verdict | None = None
        """How the job ended, for the commands that are still open at `close`."""
        self._steering = steering
        self._callers: list[_Caller] = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        path.chmod(0o600)
        self._listener.listen()
        self._listener.setblocking(False)

    def serve(self, record: Record | None, now: float) -> None:
        """Take new commands, and move the open ones on. A command stands even if its caller has hung up."""
        self._steering.record = record
        with suppress(OSError):  # Usually: nobody is calling.
            while len(self._callers) < _MOST_CALLERS:
                self._callers.append(_Caller(self._listener.accept()[0], now))
        for caller in list(self._callers):
            if caller.task is None:
                self._listen_to(caller, now)
            if caller.task is not None:
                try:
                    next(caller.task)
                except StopIteration as done:
                    self._answer(caller, done.value)

    def close(self) -> None:
        self._listener.close()
        for caller in list(self._callers):
            ended = Answer(Result.REFUSED, "the job has ended")
            self._answer(caller, last_answer(caller.command, self.verdict) if caller.command else ended)

    def _listen_to(self, caller: _Caller, now: float) -> None:
        try:
            more = caller.link.recv(_LONGEST_COMMAND, socket.MSG_DONTWAIT)
        except BlockingIOError:
            patient = now - caller.since < _READ_TIMEOUT_S
        except OSError:
            patient = False
        else:
            caller.heard += more
            patient = bool(more) and len(caller.heard) < _LONGEST_COMMAND
        if patient and not caller.heard.endswith(b"\n"):
            return
        try:
            caller.command = command = msgspec.json.decode(caller.heard, type=Command)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            self._answer(caller, Answer(Result.REFUSED, f"the supervisor does not know this command: {error}"))
        else:
            caller.task = self._steering.carry_out(command)

    def _answer(self, caller: _Caller, answer: Answer) -> None:
        self._callers.remove(caller)
        with caller.link, suppress(OSError):
            caller.link.send(msgspec.json.encode(answer) + b"\n", socket.MSG_DONTWAIT)
