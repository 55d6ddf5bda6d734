"""The one way in which members find out whether they agree: checksums first, and details only if those differ."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from reknit.training.comm.group import Group

T = TypeVar("T")


def details_if_unequal(
    group: Group, topic: str, checksums: Mapping[int, object], describe: Callable[[], T], kind: type[T]
) -> dict[int, T]:
    """Every member calls this with the same `checksums`, which has those of the workers that must agree.

    Returns nothing if they are equal, and otherwise what `describe` gives on each of those workers.
    """
    if len(set(checksums.values())) <= 1:
        return {}
    details = dict(zip(group.members, group.exchange(topic, describe(), kind), strict=True))
    return {worker: details[worker] for worker in checksums}
