"""`rebatch` under the Trainer: the samples' lengths, the order of `batch_rebalance`, and a micro-batch's weight."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DistributedSampler

_IGNORED_LABEL = -100


def is_rebalancing(sampler: Any) -> bool:
    """Older releases do not have the class."""
    return any(kind.__name__ == "BatchRebalanceSampler" for kind in type(sampler).__mro__)


def in_the_order_of(rebalancing: Any) -> DistributedSampler[int]:
    """Each step gets the samples that this sampler would have divided among the ranks."""
    return DistributedSampler(
        range(len(rebalancing.lengths)),  # type: ignore[arg-type]
        num_replicas=1,
        rank=0,
        shuffle=rebalancing.shuffle,
        seed=rebalancing.seed,
    )


def lengths_of(trainer: Any, dataset: Any, rebalancing: Any) -> Any:
    """TRL may cut a sample short only as it makes the batch."""
    lengths = _find_lengths(trainer, dataset) if rebalancing is None else rebalancing.lengths
    longest = getattr(trainer.args, "max_length", None)
    return np.minimum(lengths, longest) if longest and lengths is not None else lengths


def _find_lengths(trainer: Any, dataset: Any) -> Any:
    """The tokens come first, since a column that happens to be called "length" may count anything."""
    if (counted := _count_tokens(dataset, getattr(trainer.model, "main_input_name", "input_ids"))) is not None:
        return counted
    whole, column = trainer.train_dataset, trainer.args.length_column_name
    if column not in (getattr(whole, "column_names", None) or ()) or len(whole) != len(dataset):
        return None
    given = whole.with_format("numpy")[column][:]
    return given if np.issubdtype(given.dtype, np.number) else None


def _count_tokens(dataset: Any, name: str) -> list[int] | None:
    """`dataset` is the loader's, with the model's columns.

    The length of the input says nothing of an image or of a target text. And to read every sample of a dataset that
    computes them would hold up each joiner. So in those cases there is no count.
    """
    is_a_table = hasattr(dataset, "with_format") and dataset.format["type"] != "custom"
    if not (is_a_table or isinstance(dataset, list | tuple)) or not _is_one_sequence(dataset[0], name):
        return None
    if not is_a_table:
        return [len(row[name]) for row in dataset]
    from pyarrow.compute import list_value_length  # `datasets` depends on it.

    pieces = dataset.select_columns(name).with_format("arrow").iter(batch_size=10_000)
    return [length for piece in pieces for length in list_value_length(piece[name]).to_pylist()]


def count_labels(batch: Any, *, is_shifted: bool) -> int | None:
    """What a stock model's mean loss is a mean over, if it has a label for each token. None stands for the samples.

    A causal model shifts its labels, and so predicts no first token.
    """
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not (isinstance(labels, Tensor) and labels.dim() > 1 and not labels.is_floating_point()):
        return None
    return int((labels[..., int(is_shifted) :] != _IGNORED_LABEL).sum())


def _is_one_sequence(row: Any, name: str) -> bool:
    """Whether all that a sample has beside single numbers goes with the tokens of its input."""
    if not (isinstance(row, Mapping) and name in row):
        return False
    parts = {key: each.tolist() if hasattr(each, "tolist") else each for key, each in row.items()}
    sequences = [each for each in parts.values() if not isinstance(each, int | float | str)]
    return isinstance(parts[name], Sized) and all(
        isinstance(each, list) and len(each) == len(parts[name]) and all(isinstance(x, int | float) for x in each[:1])
        for each in sequences
    )
