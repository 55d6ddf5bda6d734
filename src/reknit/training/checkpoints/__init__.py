"""Checkpoints: `schedule` says when one is due, `writer` writes it, `reader` finds it, and `resume` loads it.

`file_format` has the bytes of a file, and `folder` has the names. Both stand on a `storage`: a `directory` or a `bucket`.
Importing this package imports no torch.
"""
