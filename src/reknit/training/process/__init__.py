"""This worker as a process: its supervisor, its signals, its device and its exit."""
