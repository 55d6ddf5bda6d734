"""All that the adapter knows of Lightning's private and undocumented names."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch.callbacks import ModelCheckpoint, ThroughputMonitor
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.loggers.utilities import _log_hyperparams
from lightning.pytorch.loops.loop import _Loop
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils._pytree import tree_unflatten
from torchmetrics import Metric

from reknit.frameworks.patching import replaced, wrapped
from reknit.training.api import Start

TESTED = {"lightning": ("2.5", "2.6")}
PLACEHOLDER = torch.zeros(1)
"""The batch that Lightning gets if no hook looks at it."""
CLOCKS = ("_last_time_checked", "_start_time", "_end_time", "_offset")
"""Attributes of the stock callbacks that mean nothing in another process."""
_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_RESULT_FIELDS = ("value", "cumulated_batch_size", "_forward_cache")


def overrides(owner: Any, hook: str) -> bool:
    return bool(is_overridden(hook, owner))


def may_read_its_arguments(owner: Any, hook: str) -> bool:
    """Lightning's own hooks read neither the batch nor the outputs beyond the loss, except to measure throughput."""
    home = getattr(getattr(owner, hook), "__module__", None) or ""
    return not home.startswith("lightning.") or isinstance(owner, ThroughputMonitor)


def parameters_of(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def validates_by_the_clock(trainer: Any) -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None


def syncs_batch_norm(trainer: Any) -> bool:
    return trainer._accelerator_connector._layer_sync is not None


def guard_prepare_data(trainer: Any, guard: Callable[[Callable[[], None], bool], None]) -> None:
    """For the next call only. `guard` is told whether each machine needs its own."""
    connector = trainer._data_connector
    owners = filter(None, (trainer.datamodule, trainer.lightning_module))
    per_node = [each.prepare_data_per_node for each in owners if is_overridden("prepare_data", each)]

    def prepare_data() -> None:
        del connector.prepare_data
        guard(connector.prepare_data, any(per_node))

    if per_node:
        connector.prepare_data = prepare_data


def drop_signal_handlers(trainer: Any) -> None:
    """Lightning's would end the worker before it has handed over or saved."""
    trainer._signal_connector.teardown()


# The loops


class _Fetcher:
    """Lightning's own would read ahead in a stream, and so pass the boundary of a step too early."""

    def __init__(self, batch: Any, is_last: bool) -> None:
        self._batch = batch
        self.done = is_last

    def __next__(self) -> tuple[Any, int, int]:
        return self._batch, 0, 0


class _NoStepLeft(Exception):
    pass


def install(
    trainer: Any, undo: ExitStack, next_batch: Callable[[], tuple[Any, bool]], finish: Callable[[], None]
) -> None:
    """`next_batch` also says whether the batch is known to be its epoch's last. `finish` precedes `on_train_end`.

    If the batch is None, no hook of an epoch's end follows.
    """

    def advance_step(stock: Callable[[Any], None], fetcher: Any) -> None:
        batch, is_last = next_batch()
        if batch is None:
            raise _NoStepLeft
        stock(_Fetcher(batch if batch is PLACEHOLDER else _nested(trainer, batch), is_last))

    def advance_epoch(stock: Callable[[], None]) -> None:
        try:
            stock()
        except _NoStepLeft:
            raise StopIteration from None

    def on_run_end(stock: Callable[[], None]) -> None:
        finish()
        stock()

    undo.enter_context(wrapped(trainer.fit_loop.epoch_loop, "advance", advance_step))
    undo.enter_context(wrapped(trainer.fit_loop, "advance", advance_epoch))
    undo.enter_context(wrapped(trainer.fit_loop, "on_run_end", on_run_end))
    undo.callback(setattr, trainer.fit_loop, "_combined_loader", None)


def find_start(trainer: Any) -> Start:
    """Where `ckpt_path` or an earlier fit has left the counters."""
    epochs, loop = trainer.fit_loop.epoch_progress.current, trainer.fit_loop.epoch_loop
    if epochs.started <= epochs.processed:
        return Start(trainer.global_step, epochs.processed)
    if loop.batch_progress.is_last_batch:
        return Start(trainer.global_step, epochs.processed + 1)
    steps = loop.automatic_optimization.optim_progress.optimizer.step.current.completed
    return Start(trainer.global_step, epochs.processed, steps)


def place_before_epoch(trainer: Any, epoch: int) -> None:
    """Lightning's restart mode is of no use here: it skips an epoch's hooks and a step of `ReduceLROnPlateau`."""
    for tracker in (trainer.fit_loop.epoch_progress.total, trainer.fit_loop.epoch_progress.current):
        tracker.ready = tracker.started = tracker.processed = tracker.completed = epoch
    _leave_restart_mode(trainer.fit_loop)


def place_in_epoch(trainer: Any, epoch: int, steps: int, *, calls_hooks: bool = False) -> None:
    place_before_epoch(trainer, epoch)
    fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    if calls_hooks:
        fit_loop.on_advance_start()
    else:
        fit_loop.epoch_progress.increment_ready()
        fit_loop.epoch_progress.increment_started()
    loop.reset()
    batches, updates = loop.batch_progress, loop.automatic_optimization.optim_progress.optimizer.step.current
    batches.current.ready = batches.current.started = batches.current.processed = batches.current.completed = steps
    updates.ready = updates.completed = steps
    batches.total.ready = batches.total.started = batches.total.processed = batches.total.completed = (
        trainer.global_step
    )
    loop._batches_that_stepped = trainer.global_step


def steps_into_epoch(trainer: Any) -> int:
    """Of the last epoch that was begun, or 0 if it ran to its end."""
    loop = trainer.fit_loop.epoch_loop
    return 0 if loop._num_ready_batches_reached() else int(loop.batch_progress.current.completed)


def rewind_to_boundary(trainer: Any) -> None:
    """State may have been taken after Lightning had counted the step's batch as ready."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    progress.total.ready = progress.total.completed
    progress.current.ready = progress.current.completed


def end_epoch_with_this_batch(trainer: Any) -> None:
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True


def logged_step(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def prepare_batch(trainer: Any, batch: Any) -> Any:
    module = trainer.lightning_module
    batch = _nested(trainer, batch)
    batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def _nested(trainer: Any, batch: Any) -> Any:
    """If the script gave its loader in a list or a dict, the batch comes in one too."""
    return tree_unflatten([batch], trainer.fit_loop._combined_loader._spec)


def name_metrics(module: Any) -> None:
    """Lightning would do this in the first step, by ids that a joiner must not be given."""
    module._metric_attributes = {
        id(part): name for name, part in module.named_modules() if isinstance(part, Metric)
    } or None


def capture(trainer: Any) -> dict[str, Any]:
    validation = trainer.fit_loop.epoch_loop.val_loop
    return {
        "loops": trainer.fit_loop.state_dict(),
        "metrics": {name: dict(getattr(trainer._logger_connector, name)) for name in _METRICS},
        "validated": dict(validation._seen_batches_per_dataloader),
    }


def restore(trainer: Any, captured: dict[str, Any]) -> None:
    fit_loop, connector = trainer.fit_loop, trainer._logger_connector
    fit_loop.load_state_dict(captured["loops"])
    _leave_restart_mode(fit_loop)
    fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader.update(captured["validated"])
    vars(connector).update(captured["metrics"])
    if fit_loop.epoch_loop.batch_progress.current.completed:
        connector._first_loop_iter = False  # Or the next `self.log` would start the epoch's means afresh.


def _leave_restart_mode(loop: Any) -> None:
    vars(loop).update(_restarting=False, _loaded_from_state_dict=False, _resuming_from_checkpoint=False)
    getattr(loop, "reset_restart_stage", lambda: None)()
    for inner in vars(loop).values():
        if isinstance(inner, _Loop):
            _leave_restart_mode(inner)


def load_callback(callback: Any, state: dict[str, Any]) -> None:
    if isinstance(callback, ModelCheckpoint):
        # Its default has a logger's version in it, which this worker has guessed.
        callback.dirpath = state["dirpath"]
    callback.load_state_dict(state)


# What `self.log` collects in training


def watch_log(trainer: Any, undo: ExitStack, watcher: Callable[..., None]) -> Callable[..., None]:
    """`watcher(stock, hook, name, value, **settings)` gets every call, with its defaults filled in. Returns `stock`."""
    results = trainer.fit_loop.epoch_loop._results
    stock: Callable[..., None] = results.log
    undo.enter_context(wrapped(results, "log", watcher))
    return stock


@contextmanager
def in_training_step(module: Any) -> Iterator[None]:
    with replaced(module, "_current_fx_name", "training_step"):
        yield


def read_result(trainer: Any, hook: str, name: str) -> dict[str, Any] | None:
    """What has been collected under this name in the present epoch. A metric holds its own."""
    result = trainer.fit_loop.epoch_loop._results.get(f"{hook}.{name}")
    if result is None or result.has_reset:
        return None
    return {key: getattr(result, key) for key in _RESULT_FIELDS if result.is_tensor and hasattr(result, key)}


def write_result(trainer: Any, hook: str, name: str, fields: dict[str, Any]) -> None:
    vars(trainer.fit_loop.epoch_loop._results[f"{hook}.{name}"]).update(fields)


def forget_results(trainer: Any) -> None:
    trainer.fit_loop.epoch_loop._results.clear()


# Loggers


class _Mute:
    def __getattr__(self, name: str) -> Callable[..., "_Mute"]:
        return lambda *args, **kwargs: self


def has_files(logger: Any) -> bool:
    return isinstance(logger, CSVLogger | TensorBoardLogger)


def log_hyperparameters(trainer: Any) -> None:
    if getattr(trainer, "enable_autolog_hparams", True):
        _log_hyperparams(trainer)


def set_version(logger: Any, version: Any) -> None:
    logger._version = version


def mute(logger: Any) -> None:
    logger._experiment = _Mute()


def unmute(logger: Any) -> None:
    logger._experiment = None


def reopen_tensorboard(logger: Any, purge_step: int) -> None:
    logger.experiment.close()
    unmute(logger)
    with replaced(logger, "_kwargs", logger._kwargs | {"purge_step": purge_step or None}):
        logger.experiment.flush()


def reopen_csv(logger: Any, columns: list[str]) -> None:
    """Its writer would delete the file that it finds."""
    unmute(logger)
    with replaced(ExperimentWriter, "_check_log_dir_exists", lambda writer: None):
        logger.experiment.metrics_keys = columns
