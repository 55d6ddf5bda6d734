"""Traces of workers that come and go, for `reknit simulate` and `reknit run --chaos-trace`."""
