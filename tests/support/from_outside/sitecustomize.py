"""With this folder on `PYTHONPATH`, the faults of `scripts/faults.py` strike a program that knows nothing of them."""

import contextlib
import functools
import os

from reknit.training import failpoints

_FOLDER = os.getcwd()  # noqa: PTH109 (Hydra leaves it.)


@functools.cache
def _faults():
    from faults import Faults

    import reknit
    from reknit.frameworks.connection import latest_connection

    return Faults(reknit.Job(latest_connection().worker))


def _before_a_step_is_summed(point, _):
    if point is failpoints.Failpoint.REDUCE:
        _faults().step = _faults().job._worker.member.step + 1
        with contextlib.chdir(_FOLDER):
            _faults().at("in step")


failpoints.handlers.append(_before_a_step_is_summed)
