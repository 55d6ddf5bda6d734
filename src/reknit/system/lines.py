"""Splits a byte stream into lines. It has no imports, because the guard process uses it and must start quickly."""


class LineBuffer:
    def __init__(self) -> None:
        self._unfinished = bytearray()

    def __len__(self) -> int:
        """The number of bytes that are still waiting for the end of their line."""
        return len(self._unfinished)

    def feed(self, data: bytes) -> list[bytes]:
        """Return the lines that `data` completes, without their newlines."""
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = bytes(self._unfinished) + lines[0]
            self._unfinished.clear()
        self._unfinished += rest
        return lines
