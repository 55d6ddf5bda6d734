"""Checkpoints: `schedule` says when one is due, `writer` writes it, and `reader` finds it. `rounds.resume` loads it.

`file_format` has the bytes of a file, and `folder` has the names. The files are in a `storage`, which is a `directory`
or a `bucket`. Importing this package imports no torch.
"""
