"""Messages over sockets between the processes of one machine."""

import socket
from typing import Any

import msgspec

from reknit.core.messages import FromWorker, ToWorker

_DECODER: msgspec.json.Decoder[FromWorker] = msgspec.json.Decoder(FromWorker)
_LENGTH_BYTES = 4


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.ended = False
        self.problem: str | None = None
        """Why it ended, if the other side spoke nonsense."""
        self.unsent = bytearray()
        self._received = bytearray()

    def receive(self) -> list[FromWorker]:
        """All that has arrived, so that a dead worker's last words are not missed."""
        try:
            while data := self.socket.recv(1 << 16):
                self._received += data
            self.ended = True
        except BlockingIOError:
            pass
        except OSError:
            self.ended = True
        *lines, self._received = self._received.split(b"\n")
        messages = []
        try:
            for line in lines:
                messages.append(_DECODER.decode(line))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            self.ended, self.problem = True, str(error)
        return messages

    def send(self, message: ToWorker) -> None:
        self.unsent += msgspec.json.encode(message) + b"\n"
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()  # The worker is dead, and the guard will say how.


class Frames:
    """A message that is cut short by a timeout is completed by the next `receive`."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._buffer = bytearray()

    def send(self, message: object, timeout_s: float | None = None) -> None:
        payload = msgspec.msgpack.encode(message)
        self._link.settimeout(timeout_s)
        self._link.sendall(len(payload).to_bytes(_LENGTH_BYTES) + payload)

    def receive(self, timeout_s: float | None = None) -> Any:
        self._link.settimeout(timeout_s)
        self._fill(_LENGTH_BYTES)
        end = _LENGTH_BYTES + int.from_bytes(self._buffer[:_LENGTH_BYTES])
        self._fill(end)
        payload, self._buffer = self._buffer[_LENGTH_BYTES:end], self._buffer[end:]
        return msgspec.msgpack.decode(payload)

    def close(self) -> None:
        self._link.close()

    def _fill(self, size: int) -> None:
        while len(self._buffer) < size:
            if not (chunk := self._link.recv(1 << 16)):
                raise ConnectionResetError("the other process has exited")
            self._buffer += chunk
