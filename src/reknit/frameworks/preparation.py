"""Lets one worker prepare the data while the others wait. A barrier could not, since a replacement comes alone."""

import fcntl
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reknit.coordinates import coordinates

_calls = itertools.count()


@contextmanager
def one_goes_first(shared_folder: Path | None = None) -> Iterator[bool]:
    """Gives True to one worker of this machine, or of those that share the folder. The rest enter when it has left.

    If that one is lost or raises, another takes its place. Workers tell such blocks apart by their order.
    """
    if (given := coordinates()) is None:
        yield True
        return
    folder = shared_folder or Path(given.control).parent
    with (folder / f".prepared-{given.job}-{next(_calls)}").open("a+b", buffering=0) as file:
        fcntl.lockf(file, fcntl.LOCK_EX)  # Unlike `flock`'s, this lock does not live on in a forked child.
        if not file.seek(0, 2):
            yield True
            file.write(b"done")
            return
    yield False
