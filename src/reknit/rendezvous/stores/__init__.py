"""The key-value stores that can hold a job. `base` has their common interface."""
