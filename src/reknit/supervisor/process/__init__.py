"""Starts workers, and makes sure that nothing they started outlives them."""
