"""Traces of workers that come and go, for `reknit simulate` and `reknit run --chaos-trace`."""

from reknit.traces.reader import TimedEvent, read_trace
from reknit.traces.times import SECONDS_PER_UNIT

__all__ = ["SECONDS_PER_UNIT", "TimedEvent", "read_trace"]
