"""Carries a worker's stdout or stderr from its pipe to the console and the log files, in whole, tagged lines."""

import os
import re
import socket
import tempfile
from pathlib import Path
from string import Template
from typing import BinaryIO

from reknit.core.record import WorkerSpec
from reknit.errors import UsageError
from reknit.supervisor.config import LaunchConfig, Std
from reknit.supervisor.output.console import Console
from reknit.supervisor.output.tracebacks import TracebackFilter

_READ_BYTES = 1 << 16
_LONGEST_LINE_BYTES = 1 << 20
_UNFINISHED_S = 0.1
"""How long a prompt or a progress bar waits for the rest of its line."""
_PROMPT_S = 1.0
"""The same wait under the live view, which cannot continue a line once it has shown it."""
_REDRAW = re.compile(rb"\r(?![\r\n])")
_NAMES = {Std.OUT: "stdout", Std.ERR: "stderr"}


class Stream:
    def __init__(self, console: Console, std: Std, tag: bytes = b"") -> None:
        self.fd, write_end = os.pipe()
        self.write_end = os.fdopen(write_end, "wb", buffering=0)
        os.set_blocking(self.fd, False)
        self.ended = False
        self.shown = True
        self.traceback_filter = TracebackFilter()
        self.traceback_filter.enabled = std is Std.ERR
        self.file: BinaryIO | None = None
        self.duplicate: tuple[BinaryIO, list[bytes]] | None = None
        self._console, self._target, self._tag = console, int(std), tag
        self._unfinished = b""
        self._unfinished_since = 0.0

    @property
    def is_held_up(self) -> bool:
        """While the console is behind, the pipe fills and the worker waits, as it would without a supervisor."""
        return not self.ended and self.shown and self._console.is_congested(self._target)

    @property
    def wants_input(self) -> bool:
        return not (self.ended or self.is_held_up)

    def read(self, now: float) -> bool:
        """Read what is in the pipe, and return whether there was anything."""
        try:
            data = os.read(self.fd, _READ_BYTES)
        except BlockingIOError:
            return False
        self.ended = not data
        if self.file:
            self._append(self.file, data)
        lines, newline, rest = data.rpartition(b"\n")
        if newline or not self._unfinished:
            self._unfinished_since = now
        if newline:
            self._show(self.traceback_filter.filter(self._unfinished + lines + newline, now))
            self._unfinished = b""
        self._unfinished += rest
        if len(self._unfinished) > _LONGEST_LINE_BYTES:
            self._show_unfinished(now)
        return bool(data)

    def tick(self, now: float) -> None:
        """Show an unfinished line if someone may be waiting to see it."""
        if not self._unfinished or self.traceback_filter.held:
            return
        is_bar, waited_s = b"\r" in self._unfinished, now - self._unfinished_since
        if self._console.diverted:
            is_due = not is_bar and waited_s >= _PROMPT_S
        else:
            is_due = (not self._tag or is_bar or self._console.is_terminal(self._target)) and waited_s >= _UNFINISHED_S
        if is_due:
            self._show_unfinished(now)

    def release(self) -> None:
        self._show(self.traceback_filter.release())

    def drain(self, now: float) -> None:
        """Read what a dead worker left in the pipe, but no more than fits in it, since an orphan may keep writing."""
        for _ in range(_LONGEST_LINE_BYTES // _READ_BYTES):
            if not self.read(now):
                break
        if self._unfinished:
            self._unfinished += b"\n" if self._tag else b""
            self._show_unfinished(now)

    def close(self) -> None:
        os.close(self.fd)
        self.write_end.close()
        if self.file:
            self.file.close()
        if self.duplicate:
            self.duplicate[0].close()

    def _append(self, file: BinaryIO, data: bytes) -> None:
        try:
            file.write(data)
        except OSError as error:
            self._console.note_write_error(error)

    def _show_unfinished(self, now: float) -> None:
        unfinished, self._unfinished = self._unfinished, b""
        self._show(self.traceback_filter.filter(unfinished, now))

    def _show(self, data: bytes) -> None:
        if not data or not self.shown:
            return
        if self.duplicate:
            file, texts = self.duplicate
            lines = data.removesuffix(b"\n").split(b"\n")
            wanted = (line for line in lines if any(text in line for text in texts))
            self._append(file, b"".join(self._tag + line + b"\n" for line in wanted))
        if tag := self._tag:
            data = data[:-1].replace(b"\n", b"\n" + tag) + data[-1:]
            if b"\r" in data:
                data = _REDRAW.sub(lambda _: b"\r" + tag, data)
            if not self._console.continues(self._target, self) and not _REDRAW.match(data):
                data = tag + data
        self._console.write(self._target, data, self)


class Router:
    """Makes each worker's streams as the logging flags ask, with files in torchrun's layout."""

    def __init__(self, launch: LaunchConfig, run_dir: Path, console: Console) -> None:
        self._launch, self._logs, self._console = launch, launch.logs, console
        self._folder: Path | None = None
        logs = launch.logs
        if logs.folder != Path(os.devnull) and (logs.folder or logs.redirects or logs.tee or logs.duplicates):
            root = logs.folder or run_dir / "logs"
            try:
                root.mkdir(parents=True, exist_ok=True)
                prefix = re.sub(r"[^\w.-]", "-", launch.store.run_id)[:50]
                self._folder = Path(tempfile.mkdtemp(prefix=f"{prefix}_", dir=root)).absolute()
            except OSError as error:
                raise UsageError(f"cannot write to the log folder {root}: {error.strerror}") from None

    def folder(self, attempt: int, slot: int) -> Path | None:
        if self._folder is None:
            return None
        folder = self._folder / f"attempt_{attempt}" / str(slot)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def stream(self, std: Std, worker: int, spec: WorkerSpec, folder: Path | None) -> Stream:
        logs = self._logs
        redirected, teed = (std in _for_slot(choice, spec.slot) for choice in (logs.redirects, logs.tee))
        file = (folder / f"{_NAMES[std]}.log").open("ab", buffering=0) if folder and (redirected or teed) else None
        duplicate = None
        if folder and std in logs.duplicates:
            copies = (folder.parent / f"filtered_{_NAMES[std]}.log").open("ab", buffering=0)
            duplicate = copies, [os.fsencode(text) for text in logs.duplicates[std]]
        stream = Stream(self._console, std, os.fsencode(self._tag(worker, spec)))
        stream.file, stream.duplicate = file, duplicate
        stream.shown = (teed or not redirected) and (logs.shown_slots is None or spec.slot in logs.shown_slots)
        return stream

    def _tag(self, worker: int, spec: WorkerSpec) -> str:
        if (template := self._logs.tag_template) is not None:
            return Template(template).safe_substitute(
                role_name=self._launch.role, rank=spec.rank, local_rank=spec.slot, hostname=socket.gethostname()
            )
        # A joiner's rank changes, so it is known by the id that reknit's own messages use.
        return "" if spec.world_size == 1 else f"[{spec.rank if spec.is_initial else worker}] "


def _for_slot(choice: Std | dict[int, Std], slot: int) -> Std:
    return choice.get(slot, Std.NONE) if isinstance(choice, dict) else choice
