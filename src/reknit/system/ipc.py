"""Messages between the processes of one machine. Each is sent over a socket as one line of JSON."""

import math
import select
import socket
from collections import deque
from pathlib import Path
from typing import Any

import msgspec

from reknit.system.lines import LineBuffer

_READ_BYTES = 1 << 16
_LONGEST_POLL_MS = 2**31 - 1


def listen(path: Path) -> socket.socket:
    """Return a listening socket that never blocks, and that only this user can connect to."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(0o600)
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


class Listener:
    """A listening socket that can be put back if its file is deleted, as by a cleaner of /tmp."""

    def __init__(self, path: Path) -> None:
        self.path, self.socket = path, listen(path)

    def reopen(self) -> None:
        old, self.socket = self.socket, listen(self.path)
        old.close()


class Channel:
    """A socket that never blocks, for the supervisor's loop. It receives messages of the type `kind`."""

    def __init__(self, connection: socket.socket, kind: Any, max_line_bytes: float = math.inf) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.ended = False
        self.problem: str | None = None
        """Why the channel ended, if the other side sent something invalid."""
        self.unsent = bytearray()
        self._decoder = msgspec.json.Decoder(kind)
        self._max_line_bytes = max_line_bytes
        self._buffer = LineBuffer()

    def receive(self) -> list[Any]:
        """Return every message that has arrived, so that a dead worker's final messages are not missed."""
        messages = []
        try:
            while data := self.socket.recv(_READ_BYTES):
                for line in self._buffer.feed(data):
                    messages.append(self._decoder.decode(line))
                if len(self._buffer) > self._max_line_bytes:
                    raise msgspec.DecodeError("the message is too long")
        except OSError as error:
            self.ended |= not isinstance(error, BlockingIOError)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            self.ended, self.problem = True, str(error)
        else:
            self.ended = True
        return messages

    def send(self, message: object) -> None:
        self.unsent += msgspec.json.encode(message) + b"\n"
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()  # The other process is gone. If it was a worker, the guard reports how it ended.


class Connection:
    """A socket that blocks, for a client that waits for each message."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._buffer = LineBuffer()
        self._lines: deque[bytes] = deque()
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def send(self, *messages: object) -> None:
        self.socket.sendall(msgspec.json.Encoder().encode_lines(messages))

    def receive(self, kind: Any, timeout_s: float | None = None) -> Any:
        """Return the next message. If a `TimeoutError` interrupts one, the next call completes it."""
        while not self._lines:
            if not self._poll.poll(None if timeout_s is None else min(timeout_s * 1000, _LONGEST_POLL_MS)):
                raise TimeoutError("timed out")
            if not (data := self.socket.recv(_READ_BYTES)):
                raise ConnectionResetError("the connection was closed")
            self._lines += self._buffer.feed(data)
        return msgspec.json.decode(self._lines.popleft(), type=kind)
