"""The rules that decide what the job does next. `rules` runs all of them, and is the place to start."""
