"""The files of one folder, on a disk or in a bucket.

A bucket cannot rename. There an empty file such as `NAME.writing` hides the file `NAME` until it is deleted.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO

WRITING = "writing"


class Storage:
    """Every method raises `OSError` if the disk or the store does. The methods that have a body are a bucket's."""

    location: str
    """The folder or URL as messages show it, without secrets."""
    is_remote = False
    """It is under a URL, and its files have no local path."""

    def __init__(self) -> None:
        self.on_progress: Callable[[], None] = lambda: None

    @property
    def is_bucket(self) -> bool:
        """Whether it cannot rename. A bucket may also be slow, and all nodes see the same one."""
        return True

    def sizes(self, timeout_s: float | None = None) -> dict[str, int]:
        """The size of every file, by its name. `timeout_s` shortens the wait for a URL."""
        raise NotImplementedError

    def open(self, name: str) -> BinaryIO:
        raise NotImplementedError

    def create(self, name: str, size: int = 0) -> contextlib.AbstractContextManager[BinaryIO]:
        """Write a file from start to end. `size` says roughly how large it will be."""
        raise NotImplementedError

    def remove(self, name: str) -> None:
        raise NotImplementedError

    def remove_abandoned(self, name: str) -> None:
        """Remove what killed writers have left of the file `name`."""
        raise NotImplementedError

    @contextlib.contextmanager
    def publish(self, name: str, size: int, require_claim: Callable[[], None]) -> Iterator[BinaryIO]:
        """The bytes that the block writes appear whole or not at all, and only while the job still holds the folder."""
        self.touch([marker := f"{name}.{WRITING}"])
        with self.create(name, size) as file:
            yield file
            require_claim()
        require_claim()
        self.remove(marker)

    def hide(self, names: Sequence[str], status: str) -> None:
        """Afterwards there is a file `name.status` for each, and `name` no longer counts."""
        self.touch(f"{name}.{status}" for name in names)

    def unpublished(self, names: Iterable[str]) -> list[str]:
        sizes = self.sizes()
        return [name for name in names if name not in sizes or f"{name}.{WRITING}" in sizes]

    def touch(self, names: Iterable[str]) -> None:
        """Make an empty file for each name that has no file."""
        present = self.sizes()
        for name in (name for name in names if name not in present):
            with self.create(name):
                pass
