"""Helpers around the operating system. Nothing here imports torch."""
