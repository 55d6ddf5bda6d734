"""Collectives among the members, which any thread can abort."""
