"""Tells a frozen worker from a busy one."""

import time

from reknit.system import linux

_LONGEST_PASS_S = 0.25


class Clock:
    """Monotonic seconds without the time the supervisor was suspended, so that workers do not seem frozen after it."""

    def __init__(self) -> None:
        self.now = 0.0
        self._read_at = time.monotonic()

    def advance(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self.now += min(self._read_at - before, _LONGEST_PASS_S)
        return self.now


class FreezeDetector:
    """Watches one worker, using the supervisor's `Clock`. Only silence while it was being watched counts."""

    def __init__(self) -> None:
        self._beat: float | None = None
        self._checked_at: float | None = None
        self._alive_at = self._busy_at = 0.0
        self._cpu_ticks: int | None = None

    def frozen_for(self, pid: int, beat: float | None, timeout_s: float, now: float) -> float | None:
        """Return how long the worker has been silent, if it is frozen. `beat` is None if it sends no heartbeats."""
        if self._checked_at is None:
            self._checked_at = self._alive_at = self._busy_at = now
        checked_at, self._checked_at = self._checked_at, now
        if beat != self._beat:
            # The age includes any suspension, but the beat cannot be older than the previous check, which missed it.
            age_s = time.monotonic() - beat if beat else 0.0
            self._beat, self._alive_at, self._cpu_ticks = beat, max(checked_at, now - age_s), None
        silent_s = now - self._alive_at
        if beat is not None and silent_s < timeout_s / 4:
            return None
        stat = linux.stat(pid)
        if beat is None:
            if stat is None or stat.state != "T":
                self._alive_at = now
                return None
        elif stat:
            # A C call that holds the GIL also stops the heartbeat, but then the process is using or waiting for a CPU.
            if stat.state == "R" or self._cpu_ticks not in (None, stat.cpu_ticks):
                self._busy_at = now
            self._cpu_ticks = stat.cpu_ticks
        return silent_s if silent_s > timeout_s and now - self._busy_at > timeout_s / 2 else None
