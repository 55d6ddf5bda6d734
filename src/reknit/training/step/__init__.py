"""What happens within a training step. Begin with `runner`."""
