"""Checkpoints: `writer` writes them, and `reader` finds them. `rounds.saving` and `rounds.resume` drive those two,
and `core.debt` says when one is due.

`file_format` has the bytes of a file, and `folder` has the names. The files are in a `storage`, which is a `directory`
or a `bucket`. Importing this package imports no torch.
"""
