"""Shares an evaluation's batches out, and replays the results through the stock loop, so that metrics see them all."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import find_batch_size

from reknit.frameworks.connection import Connection
from reknit.frameworks.data import is_stream
from reknit.frameworks.patching import replaced, wrapped
from reknit.transformers import internals


def evaluation_loop(
    connection: Connection,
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

    def on_every_member(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with connection.on_every_member():
            return step(*args, **kwargs)

    loader = internals.bare_loader(dataloader)
    args = trainer.args
    loop = connection.loop
    if not (loop and loop.can_share and type(loader) is DataLoader and not is_stream(loader) and len(loader)):
        with wrapped(trainer, "prediction_step", on_every_member):
            return run(dataloader)

    only_loss = args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
    step, shrink = trainer.prediction_step, trainer.preprocess_logits_for_metrics
    tallies = internals.TrainerTallies(trainer, connection.worker.device)
    latest = list[Any]()

    def predict(batch: Any) -> tuple[Any, ...]:
        inputs = dict(batch) if "inputs" in args.include_for_metrics else find_batch_size(batch)
        with tallies.set_aside() as additions:
            loss, logits, labels = step(trainer.model, batch, only_loss, ignore_keys=ignore_keys)
        return inputs, additions, loss, shrink(logits, labels) if shrink and logits is not None else logits, labels

    def replay(results: Iterator[tuple[Any, ...]]) -> Iterator[Any]:
        for inputs, additions, *latest[:] in results:
            tallies.add([additions])
            yield inputs if isinstance(inputs, dict) else {"size": inputs and torch.empty(inputs)}

    with (
        loop.evaluation(
            loader, predict, "trainer.predict" if description == "Prediction" else "trainer.evaluate"
        ) as shared,
        replaced(trainer, "prediction_step", lambda *_, **__: tuple(latest)),
        replaced(trainer, "preprocess_logits_for_metrics", None),
    ):
        try:
            return run(
                internals.Replay(dataloader, len(shared), replay(shared.each_output(connection.reference_world_size)))
            )
        finally:
            trainer.callback_handler.eval_dataloader = dataloader
