"""Carries the workers' output, and reknit's own messages, to the terminal and the log files."""
