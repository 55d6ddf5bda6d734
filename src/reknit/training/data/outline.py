"""What the members must agree on about a step's data, and the check that they do."""

from msgspec import Struct

from reknit.errors import UsageError
from reknit.training.data.plan import BatchPlan
from reknit.training.data.same_data import Listings, warn_if_listings_differ
from reknit.training.state.progress import Progress
from reknit.training.warn import WarnOnce
from reknit.wording import Message

SAMPLER_RULES = (
    "Seed a sampler's own generator, and keep its state in its attributes. Change a sampler, or the dataset's length, "
    "only when step.ends_epoch, and give job.steps epochs=N so that no step has two. Resume with the same sampler, "
    "and a batch size that divides the old one"
)


class Outline(Struct, array_like=True):
    """A step's data, as one member sees it. A stream's is empty."""

    epoch_length: int | None = None
    orders: dict[int, int] = {}
    """With `order=` or a `DataLoader`: the fingerprint of each epoch that the step draws on."""
    listings: Listings = {}
    """Checksums of the dataset's lists, as they were when the epoch began or the script last changed it."""
    sizes: list[int] = []
    """The samples in the step or, with a `DataLoader`, in each of its micro-batches."""
    lengths: int = 0
    """With `rebatch`, a checksum of the samples' lengths."""


def require_same_outlines(
    outlines: dict[int, Outline], step: int, progress: Progress, plan: BatchPlan, warn: WarnOnce
) -> None:
    """Compares these outlines, which are by worker id, with each other and with the orders of the last step."""
    warn_if_listings_differ([each.listings for each in outlines.values()], "members", warn)
    first_worker, first = next(iter(outlines.items()))
    for worker, other in outlines.items():
        _require_same_orders(progress.orders, other.orders, plan)
        _require_same_orders(first.orders, other.orders, plan)
        if other.epoch_length != first.epoch_length:
            raise UsageError(
                f"at step {step}, the dataset has {first.epoch_length} samples on worker {first_worker} and "
                f"{other.epoch_length} on worker {worker}. Change it alike on every member"
            )
        if other.sizes != first.sizes:
            cause = plan.schedule.name if plan.schedule else "the DataLoader's batches"
            raise UsageError(
                f"step {step} has {' + '.join(map(str, first.sizes))} samples on worker {first_worker} and "
                f"{' + '.join(map(str, other.sizes))} on worker {worker}. Make {cause} the same on every member, "
                "whatever its rank and the world size are"
            )
        if other.lengths != first.lengths:
            raise UsageError(
                f"the samples of step {step} have other lengths on worker {worker} than on worker {first_worker}. "
                "Give every member the same `lengths`"
            )


def _require_same_orders(first: dict[int, int], second: dict[int, int], plan: BatchPlan) -> None:
    for epoch in first.keys() & second.keys():
        if first[epoch] != second[epoch] and plan.has_loader:
            raise UsageError(
                Message(
                    "sampler-changed",
                    "the DataLoader's sampler has given two different orders of epoch {epoch}, so samples would be "
                    "repeated and skipped",
                    SAMPLER_RULES,
                    epoch=epoch,
                )
            )
        if first[epoch] != second[epoch]:
            raise UsageError(
                f"order({epoch}) has given two different orders, so samples would be repeated and skipped. It must "
                "depend on the epoch alone: shuffle a fresh list, with the global generators or one seeded by the epoch"
            )
