"""The supervisor's stdout and stderr. Threads write to them, so a slow, stalled or closed one never blocks the loop."""

import errno
import os
import select
import threading
from collections import deque
from collections.abc import Callable

STDOUT, STDERR = 1, 2
_BACKLOG_BYTES = 1 << 20
_BYTES_PER_PIECE = 128
"""The memory that Python needs for each queued piece, in addition to its bytes."""


class Console:
    def __init__(self) -> None:
        for descriptor in (0, STDOUT, STDERR):
            try:
                os.fstat(descriptor)
            except OSError:  # If it stayed closed, the next socket would get its number.
                os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
        self.write_error: str | None = None
        """Why output was first dropped, here or on its way to a log file."""
        stdout = _OutputFile(STDOUT, self.note_write_error)
        stderr = stdout if os.path.sameopenfile(STDOUT, STDERR) else _OutputFile(STDERR, self.note_write_error)
        self._files = {STDOUT: stdout, STDERR: stderr}
        self.diverted: Callable[[bytes], None] | None = None
        """The live view's `output` method, while the view controls the terminal. It takes whole lines."""

    def is_terminal(self, descriptor: int) -> bool:
        return self._files[descriptor].is_terminal

    def is_congested(self, descriptor: int) -> bool:
        return self._files[descriptor].backlog > _BACKLOG_BYTES

    def continues(self, descriptor: int, writer: object) -> bool:
        """Whether the last thing written is an unfinished line of `writer`'s."""
        return self._files[descriptor].unfinished_by is writer

    def write(self, descriptor: int, data: bytes, writer: object) -> None:
        if self.diverted:
            for line in data.removesuffix(b"\n").split(b"\n"):
                self.diverted(line)
            return
        file = self._files[descriptor]
        redraws = file.is_terminal and b"\r" in data and not data.endswith(b"\n") and file.shows_bar
        if file.unfinished_by not in (None, writer):
            data = (b"\r" if redraws else b"\n") + data
        file.unfinished_by = None if data.endswith(b"\n") else writer
        file.shows_bar = b"\r" in data.rpartition(b"\n")[2]
        file.put(descriptor, data)

    def print(self, text: str) -> None:
        self.write(STDERR, text.rstrip("\n").encode(errors="replace") + b"\n", self)

    def note_write_error(self, error: OSError) -> None:
        """Remember an error such as a full disk, for a warning. A reader that has gone away needs no warning."""
        if error.errno not in (errno.EPIPE, errno.ECONNRESET, errno.EIO):
            self.write_error = self.write_error or error.strerror

    def flush(self, timeout_s: float) -> bool:
        """Wait for the queued output, and return whether all of it has been written or dropped."""
        return all(file.flush(timeout_s) for file in self._files.values())

    def close(self) -> None:
        for file in self._files.values():
            file.close()


class _OutputFile:
    """One open file, and the thread that writes to it."""

    def __init__(self, descriptor: int, on_error: Callable[[OSError], None]) -> None:
        self._on_error = on_error
        self.is_terminal = os.isatty(descriptor)
        self.unfinished_by: object = None
        self.shows_bar = False
        self.backlog = 0
        self._pieces: deque[tuple[int, bytes]] = deque()
        self._closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="reknit-output", daemon=True).start()

    def put(self, descriptor: int, data: bytes) -> None:
        with self._changed:
            self._pieces.append((descriptor, data))
            self.backlog += len(data) + _BYTES_PER_PIECE
            self._changed.notify_all()

    def flush(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self.backlog, timeout_s)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pieces or self._closed)
                if self._closed:
                    return
                descriptor, data = self._pieces.popleft()
            try:
                _write_all(descriptor, memoryview(data))
            except OSError as error:
                self._on_error(error)
            with self._changed:
                self.backlog -= len(data) + _BYTES_PER_PIECE
                self._changed.notify_all()


def _write_all(descriptor: int, data: memoryview) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # Another process that shares the file has made it non-blocking.
            select.select([], [descriptor], [])
