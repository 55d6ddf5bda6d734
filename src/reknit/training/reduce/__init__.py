"""Combines the members' gradients and buffers within a step."""
