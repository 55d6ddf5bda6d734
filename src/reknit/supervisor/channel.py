"""One worker's connection to the control socket: lines of JSON, read and written without ever waiting."""

import socket

import msgspec

from reknit.core.messages import FromWorker, ToWorker

_DECODER: msgspec.json.Decoder[FromWorker] = msgspec.json.Decoder(FromWorker)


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
