"""Shares an evaluation's batches out, and replays the results through the stock loop, so that metrics see them all.

Under DDP, the loss of a batch is divided by the tokens of all ranks' batches. Here it is given that same count.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import find_batch_size

from reknit.frameworks.connection import Connection, Sharers, latest_connection
from reknit.frameworks.data import is_stream
from reknit.frameworks.patching import replaced, wrapped
from reknit.frameworks.world import WORLD
from reknit.transformers import internals

T = TypeVar("T")
Count = tuple[int | None, int]
"""A batch's tokens, if its loss is a sum over those, and its samples."""


def evaluation_loop(
    stock: Callable[..., Any],
    trainer: Any,
    dataloader: Any,
    description: str,
    prediction_loss_only: bool | None = None,
    ignore_keys: list[str] | None = None,
    metric_key_prefix: str = "eval",
) -> Any:
    def run(loader: Any) -> Any:
        return stock(trainer, loader, description, prediction_loss_only, ignore_keys, metric_key_prefix)

    connection = latest_connection()
    evaluation = _Evaluation(
        trainer, dataloader, run, connection if connection and connection.trains(trainer) else None
    )
    call = "trainer.predict" if description == "Prediction" else "trainer.evaluate"
    loader = internals.bare_loader(dataloader)
    is_plain = type(loader) is DataLoader and not is_stream(loader) and len(loader)
    try:
        if connection and is_plain and (sharers := connection.find_sharers(trainer, trainer.model, [loader], call)):
            only_loss = trainer.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
            return evaluation.shared(sharers, call, only_loss, ignore_keys)
        return evaluation.alone()
    finally:
        trainer.callback_handler.eval_dataloader = dataloader


class _Evaluation:
    def __init__(self, trainer: Any, prepared: Any, run: Callable[[Any], Any], connection: Connection | None) -> None:
        self._trainer = trainer
        self._prepared = prepared
        self._loader = internals.bare_loader(prepared)
        self._run = run
        self._connection = connection
        self._counts_tokens = WORLD.size > 1 and internals.counts_across_devices(trainer)
        self._tokens: float | None = None
        """What the present batch's loss is to be divided by."""

    def alone(self) -> Any:
        def on_every_member(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self._connection.on_every_member() if self._connection else nullcontext():
                return step(*args, **kwargs)

        def batches() -> Iterator[tuple[Any, bool]]:
            for own, following in itertools.pairwise(itertools.chain(_rounds(self._loader), [[]])):
                for number, tokens in enumerate(_tokens_of(list(map(self._count, own))), start=1):
                    self._tokens = tokens
                    yield own[number - 1], number == len(own) and not following

        with wrapped(self._trainer, "prediction_step", on_every_member), internals.counting(self._trainer, self._total):
            return self._run(internals.Replay(self._prepared, batches()))

    def shared(self, sharers: Sharers, call: str, only_loss: bool, ignore_keys: list[str] | None) -> Any:
        trainer = self._trainer
        step, shrink = trainer.prediction_step, trainer.preprocess_logits_for_metrics
        tallies = internals.TrainerTallies(trainer, trainer.args.device)
        tokens: list[float | None] = []
        prediction: tuple[Any, ...] = ()
        if self._counts_tokens:
            with sharers.evaluation(self._loader, self._count, call) as counted:
                tokens = [each for own in _rounds(counted.each_output(WORLD.size)) for each in _tokens_of(own)]

        def predict(batch: Any) -> tuple[Any, ...]:
            self._tokens = tokens[shared.position] if tokens else None
            inputs = dict(batch) if "inputs" in trainer.args.include_for_metrics else find_batch_size(batch)
            with tallies.set_aside() as additions:
                loss, logits, labels = step(trainer.model, batch, only_loss, ignore_keys=ignore_keys)
            return inputs, additions, loss, shrink(logits, labels) if shrink and logits is not None else logits, labels

        def replay() -> Iterator[tuple[Any, bool]]:
            nonlocal prediction
            for number, (inputs, additions, *outputs) in enumerate(shared.each_output(WORLD.size), start=1):
                prediction = tuple(outputs)
                tallies.add([additions])
                yield (
                    inputs if isinstance(inputs, dict) else {"size": inputs and torch.empty(inputs)},
                    number == len(shared),
                )

        with (
            sharers.evaluation(self._loader, predict, call) as shared,
            internals.counting(trainer, self._total),
            replaced(trainer, "prediction_step", lambda *_, **__: prediction),
            replaced(trainer, "preprocess_logits_for_metrics", None),
        ):
            return self._run(internals.Replay(self._prepared, replay()))

    def _count(self, batch: Any) -> Count:
        tokens = internals.count_items(self._trainer, batch) if self._counts_tokens else None
        return None if tokens is None else int(tokens), find_batch_size(batch) or 1

    def _total(self, own: Any) -> Any:
        return own * WORLD.size if self._tokens is None else own * 0 + self._tokens


def _rounds(batches: Iterable[T]) -> Iterator[list[T]]:
    """One batch for each rank."""
    left = iter(batches)
    return iter(lambda: list(itertools.islice(left, WORLD.size)), [])


def _tokens_of(counts: list[Count]) -> list[float | None]:
    """In a short round too, the mean over its samples must come out as the mean over its tokens."""
    tokens = sum(each or 0 for each, _ in counts)
    samples = sum(size for _, size in counts)
    return [None if own is None else tokens * WORLD.size * size / samples for own, size in counts]
