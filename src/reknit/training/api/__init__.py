"""The public API of a worker."""
