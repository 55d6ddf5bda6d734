"""Runs reknit and its peers in turn on the same work: `python -m bench --help`."""
