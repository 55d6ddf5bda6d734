"""What the members must agree on about a step's data, and the check that they do."""

from msgspec import Struct

from reknit.errors import UsageError
from reknit.training.checks.same_data import Listings, warn_if_listings_differ
from reknit.training.data.plan import BatchPlan, Progress
from reknit.training.warn import WarnOnce


class Outline(Struct, array_like=True):
    """A step's data, as one member sees it. A stream's is empty."""

    epoch_length: int | None = None
    orders: dict[int, int] = {}
    """With `order=`: the fingerprint of each epoch that the step draws on."""
    listings: Listings = {}
    """Checksums of the dataset's lists, as they were when the epoch began or the script last changed it."""


def require_same_outlines(
    outlines: dict[int, Outline], step: int, progress: Progress, plan: BatchPlan, warn: WarnOnce
) -> None:
    """`outlines` has every member's, by its worker id."""
    warn_if_listings_differ([each.listings for each in outlines.values()], "members", warn)
    first_worker, first = next(iter(outlines.items()))
    for worker, other in outlines.items():
        _require_same_orders(progress.orders, other.orders)
        _require_same_orders(first.orders, other.orders)
        if other.epoch_length != first.epoch_length:
            raise UsageError(
                f"at step {step}, the dataset has {first.epoch_length} samples on worker {first_worker} and "
                f"{other.epoch_length} on worker {worker}. Change it alike on every member"
            )


def _require_same_orders(first: dict[int, int], second: dict[int, int]) -> None:
    for epoch in first.keys() & second.keys():
        if first[epoch] != second[epoch]:
            raise UsageError(
                f"order({epoch}) has given two different orders, so samples would be repeated and skipped. It must "
                "depend on the epoch alone: shuffle a fresh list, with the global generators or one seeded by the epoch"
            )
