"""With this folder on `PYTHONPATH`, torchrun's workers never free their process group, so that they always end.

A thread of Gloo's takes the GIL to free a collective's tensors, a moment after the collective has returned. If DDP is
the last to hold the group, it waits for that thread with the GIL held, and hangs. If the interpreter is shutting down,
the thread aborts the process.
"""

import atexit
import os
import sys

if "RANK" in os.environ:
    _status = 0

    def _exit_and_remember(status=None):  # An exit handler is not told the status.
        global _status
        _status = status if isinstance(status, int) else int(status is not None)
        raise SystemExit(status)

    sys.exit = _exit_and_remember

    @atexit.register  # Before torch's handlers, so that it runs after them.
    def _exit_without_freeing():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1 if hasattr(sys, "last_value") else _status)

    import torch.distributed as dist

    _groups = []
    _init_process_group = dist.init_process_group

    def _init_and_keep(*arguments, **options):
        _init_process_group(*arguments, **options)
        _groups.append(dist.group.WORLD)

    dist.init_process_group = _init_and_keep
