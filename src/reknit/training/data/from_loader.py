"""Takes a script's `DataLoader` apart. reknit never iterates it, since each worker reads only some of its batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, default_collate

from reknit.errors import UsageError
from reknit.training.data.fetching import Fetcher, length_of_dataset
from reknit.training.data.plan import Processes
from reknit.wording import Message


def take_apart(loader: DataLoader[Any], caller: str | Message) -> tuple[Fetcher, Processes]:
    for method in ("__iter__", "_get_iterator"):
        if getattr(type(loader), method) is not getattr(DataLoader, method):
            raise UsageError(
                Message(
                    "custom-loader",
                    "this {kind} has its own {method}, which {caller} would skip",
                    "Pass DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, "
                    "collate_fn=loader.collate_fn), and move what {method} does to the batches into collate_fn",
                    kind=type(loader).__name__,
                    method=method,
                    caller=caller,
                )
            )
    length_of_dataset(loader.dataset, caller)
    collate_fn: Callable[[list[Any]], Any] | None = loader.collate_fn
    if loader.batch_sampler is None:
        collate_fn = _Unbatched(loader.collate_fn)
    elif collate_fn is default_collate:
        collate_fn = None
    return Fetcher(loader.dataset, collate_fn), Processes.of(loader)


def refuse_beside_a_loader(caller: str, **is_given: bool) -> None:
    if names := [name for name, given in is_given.items() if given]:
        raise UsageError(
            f"{caller} was given a DataLoader, whose own settings decide how batches are made and read. "
            f"Leave out {' and '.join(names)}, or pass loader.dataset in place of the loader"
        )


@dataclass
class _Unbatched:
    """With `batch_size=None`, the collate function gets one item of the dataset, and not a list."""

    convert: Callable[[Any], Any]

    def __call__(self, items: list[Any]) -> Any:
        return self.convert(items[0])
