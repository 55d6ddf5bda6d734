"""Messages between a supervisor and the child process that holds its TCPStore."""

import socket
from typing import Any

import msgspec

_LENGTH_BYTES = 4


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
