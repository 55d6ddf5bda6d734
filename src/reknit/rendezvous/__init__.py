"""The job's record, and the stores that keep it."""
