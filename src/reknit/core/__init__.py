"""The pure rules of reknit. Nothing here does I/O, reads a clock, starts a thread or imports torch."""
