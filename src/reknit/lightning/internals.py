"""All that the adapter knows of Lightning's private and undocumented names."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_unflatten
from torchmetrics import Metric

from reknit.frameworks.patching import replaced, wrapped
from reknit.lightning import packages
from reknit.training.api import Start

TESTED = ("2.5", "2.6")
PLACEHOLDER = torch.zeros(1)
"""The batch that Lightning gets if no hook looks at it."""
CLOCKS = ("_last_time_checked", "_start_time", "_end_time", "_offset")
"""Attributes of the stock callbacks that mean nothing in another process."""
_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_OF_A_CHECKPOINT = (
    *("epoch", "global_step", "pytorch-lightning_version", "state_dict", "loops", "callbacks", "optimizer_states"),
    *("lr_schedulers", "hyper_parameters", "datamodule_hyper_parameters"),
)
_RESULT_FIELDS = ("value", "cumulated_batch_size", "_forward_cache")


def overrides(owner: Any, hook: str) -> bool:
    return bool(packages.package_of(owner).utilities.model_helpers.is_overridden(hook, owner))


def has_own_hook(owner: Any, hook: str) -> bool:
    return not packages.is_lightnings(getattr(getattr(owner, hook), "__module__", None) or "")


def may_read_its_arguments(owner: Any, hook: str) -> bool:
    """Lightning's own hooks read neither the batch nor the outputs beyond the loss, except to measure throughput."""
    return has_own_hook(owner, hook) or isinstance(owner, packages.each("callbacks.ThroughputMonitor"))


def parameters_of(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def validates_by_the_clock(trainer: Any) -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None


def syncs_batch_norm(trainer: Any) -> bool:
    return trainer._accelerator_connector._layer_sync is not None


def adds_distributed_sampler(trainer: Any) -> bool:
    return bool(trainer._accelerator_connector.use_distributed_sampler)


def validation_loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop.epoch_loop.val_loop._combined_loader.flattened)


def guard_prepare_data(trainer: Any, guard: Callable[[Callable[[], None], bool], None]) -> None:
    """For the next call only. `guard` is told whether each machine needs its own."""
    connector = trainer._data_connector
    owners = filter(None, (trainer.datamodule, trainer.lightning_module))
    per_node = [each.prepare_data_per_node for each in owners if overrides(each, "prepare_data")]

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
    trainer: Any, undo: ExitStack, next_step: Callable[[], Iterator[tuple[Any, bool]]], finish: Callable[[], None]
) -> None:
    """`next_step` gives a step's batches, each with whether it is known to be its epoch's last.

    If it gives none, no hook of an epoch's end follows. `finish` precedes `on_train_end`.
    """
    loop = trainer.fit_loop.epoch_loop

    def advance_step(stock: Callable[[Any], None], fetcher: Any) -> None:
        """The other members go on with the step, so a stop must wait for its end."""
        count = 0
        stops = False
        for count, (batch, is_last) in enumerate(next_step(), start=1):
            if count > 1:
                stops |= trainer.should_stop
                trainer.should_stop = False
                loop.on_advance_end(fetcher)
                loop.on_iteration_done()
            stock(_Fetcher(batch if batch is PLACEHOLDER else _nested(trainer, batch), is_last))
        trainer.should_stop |= stops
        if not count:
            raise _NoStepLeft

    def take_output(stock: Callable[..., Any], *args: Any) -> Any:
        """Lightning refuses a skipped batch in a larger world, where DDP would hang."""
        with replaced(trainer.strategy, "world_size", 1) if trainer.strategy.has_skipped_batch else nullcontext():
            return stock(*args)

    def advance_epoch(stock: Callable[[], None]) -> None:
        try:
            stock()
        except _NoStepLeft:
            raise StopIteration from None

    def on_run_end(stock: Callable[[], None]) -> None:
        finish()
        stock()

    undo.enter_context(wrapped(loop, "advance", advance_step))
    undo.enter_context(wrapped(loop.automatic_optimization, "_training_step", take_output))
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


def place_in_epoch(trainer: Any, epoch: int, batches: int, *, calls_hooks: bool = False) -> None:
    place_before_epoch(trainer, epoch)
    fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    if calls_hooks:
        fit_loop.on_advance_start()
    else:
        fit_loop.epoch_progress.increment_ready()
        fit_loop.epoch_progress.increment_started()
    loop.reset()
    updates = loop.automatic_optimization.optim_progress.optimizer.step.current
    updates.ready = updates.completed = math.ceil(batches / trainer.accumulate_grad_batches)
    loop._batches_that_stepped = trainer.global_step
    rewind_to_boundary(trainer)
    move_to_batch(trainer, batches, anew=True)


def move_to_batch(trainer: Any, index: int, *, anew: bool = False) -> None:
    """Make the present batch the `index`th of its epoch. With `anew`, the count over all epochs is worked out too."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    if anew or index != progress.current.completed:
        length = trainer.num_training_batches
        total = (
            trainer.current_epoch * length + index
            if math.isfinite(length)
            else trainer.global_step * trainer.accumulate_grad_batches
        )
        for tracker, count in ((progress.current, index), (progress.total, total)):
            shift = count - tracker.completed
            for name in ("ready", "started", "processed", "completed"):
                setattr(tracker, name, getattr(tracker, name) + shift)


def batch_index(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.completed)


def batches_into_epoch(trainer: Any) -> int:
    """Of the last epoch that was begun, or 0 if it ran to its end."""
    return 0 if trainer.fit_loop.epoch_loop._num_ready_batches_reached() else batch_index(trainer)


def resize_epoch(trainer: Any, batches: int) -> None:
    if batches != trainer.num_training_batches:
        trainer.fit_loop.max_batches = batches
        if isinstance(trainer.val_check_interval, float):
            trainer.val_check_batch = max(int(batches * trainer.val_check_interval), 1)


def rewind_to_boundary(trainer: Any) -> None:
    """State may have been taken after Lightning had counted the step's batch as ready."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    for tracker in (progress.total, progress.current):
        tracker.ready = tracker.started = tracker.processed = tracker.completed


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
        if isinstance(inner, packages.each("loops._Loop")):
            _leave_restart_mode(inner)


def default_checkpoint_folder(callback: Any, trainer: Any) -> str:
    with replaced(callback, "dirpath", None):
        return str(callback._ModelCheckpoint__resolve_ckpt_dir(trainer))


def load_callback(callback: Any, state: dict[str, Any]) -> None:
    if isinstance(callback, packages.each("callbacks.ModelCheckpoint")):
        callback.dirpath = state["dirpath"]  # Or it would forget its best models.
    callback.load_state_dict(state)


def move_checkpoints(callback: Any, folder: str) -> None:
    """A `ModelCheckpoint` goes on in another folder, with the same names for its files."""
    before = callback.dirpath

    def moved(path: Any) -> Any:
        return folder + path.removeprefix(before) if isinstance(path, str) and path.startswith(before) else path

    vars(callback).update({name: moved(each) for name, each in vars(callback).items()})
    callback.best_k_models = {moved(path): score for path, score in callback.best_k_models.items()}


# Validations and tests


def evaluation_loop(trainer: Any) -> Any:
    loops = {"validate": trainer.validate_loop, "test": trainer.test_loop}
    return loops.get(trainer.state.fn.value, trainer.fit_loop.epoch_loop.val_loop)


class _EvaluationFetcher:
    def __init__(self, of_loaders: list[Iterator[tuple[Any, int]]], count: float) -> None:
        self._items = ((batch, index, number) for number, each in enumerate(of_loaders) for batch, index in each)
        self._left = count

    @property
    def done(self) -> bool:
        return self._left <= 0

    def __next__(self) -> tuple[Any, int, int]:
        self._left -= 1
        return next(self._items)


def feed_evaluation(loop: Any, undo: ExitStack, batches: Callable[..., list[Iterator[tuple[Any, int]]] | None]) -> None:
    """`batches(loaders, limits, undo)` may give each loader's batches and their indices. That `undo` is for one run."""
    trainer, of_run = loop.trainer, ExitStack()

    def run(stock: Callable[[], Any]) -> Any:
        with of_run:
            return stock()

    def on_run_start(stock: Callable[[], None]) -> None:
        stock()
        takes_batches = "DataLoaderIter" not in type(loop._data_fetcher).__name__
        if not (loop._is_sequential and takes_batches):
            return
        name_metrics(trainer.lightning_module)
        if of_loaders := batches(loop._combined_loader.flattened, loop.max_batches, of_run):
            of_run.enter_context(replaced(loop, "_data_fetcher", _EvaluationFetcher(of_loaders, sum(loop.max_batches))))
            of_run.enter_context(wrapped(trainer.precision_plugin, "convert_input", _unless_a_placeholder))
            of_run.enter_context(wrapped(trainer.lightning_module, "_on_before_batch_transfer", _unless_a_placeholder))

    undo.enter_context(wrapped(loop, "run", run))
    undo.enter_context(wrapped(loop, "on_run_start", on_run_start))


def _unless_a_placeholder(stock: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    return batch if batch is PLACEHOLDER else stock(batch, *args, **kwargs)


@contextmanager
def in_evaluation_step(loop: Any, batch: Any, index: int, loader: int) -> Iterator[tuple[Any, ...]]:
    """For a batch that Lightning's loop has not come to. It gives the arguments of the step."""
    trainer, module = loop.trainer, loop.trainer.lightning_module
    hook = "test_step" if trainer.testing else "validation_step"
    batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), dataloader_idx=loader)
    batch = trainer.strategy.batch_to_device(batch, dataloader_idx=loader)
    arguments = loop._build_kwargs(batch, index, loader if loop.num_dataloaders > 1 else None)
    # In the first iteration, a call of `self.log` would reset what has been logged.
    with replaced(module, "_current_fx_name", hook), replaced(trainer._logger_connector, "_first_loop_iter", False):
        yield loop._build_step_args_from_hook_kwargs(arguments, hook)


# Checkpoints


def watch_loading(trainer: Any, undo: ExitStack, modules: Callable[..., None], training: Callable[..., None]) -> None:
    """`modules(stock, path, ...)` reads the file, and `training(stock)` loads the optimizer and the loops from it."""
    undo.enter_context(wrapped(trainer._checkpoint_connector, "_restore_modules_and_callbacks", modules))
    undo.enter_context(wrapped(trainer._checkpoint_connector, "restore_training_state", training))


def dump_checkpoint(trainer: Any) -> tuple[dict[str, Any], list[str]]:
    """Also returns the keys that the hooks have added."""
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    parts = (type(each).__qualname__ for each in (trainer.precision_plugin, trainer.datamodule))
    own = {*_OF_A_CHECKPOINT, *parts}
    return checkpoint, [key for key in checkpoint if key not in own and "hparams_" not in str(key)]


def call_load_hooks(trainer: Any, checkpoint: dict[str, Any]) -> None:
    for callback in trainer.callbacks:
        if has_own_hook(callback, "on_load_checkpoint"):
            callback.on_load_checkpoint(trainer, trainer.lightning_module, checkpoint)
    trainer.lightning_module.on_load_checkpoint(checkpoint)


def config_writers(trainer: Any) -> list[Any]:
    """LightningCLI's callbacks. Their module is imported only by programs that use it."""
    return [
        each for each in trainer.callbacks if any(kind.__name__ == "SaveConfigCallback" for kind in type(each).__mro__)
    ]


def write_config(trainer: Any, writer: Any, *, overwrites: bool) -> None:
    """On the lead alone."""
    with replaced(trainer.strategy, "broadcast", lambda value: value), replaced(writer, "overwrite", True):
        if writer.save_to_log_dir and (overwrites or not Path(trainer.log_dir, writer.config_filename).exists()):
            writer.already_saved = False
            writer.setup(trainer, trainer.lightning_module, "fit")


# What `self.log` collects


def watch_log(loop: Any, undo: ExitStack, watcher: Callable[..., None]) -> Callable[..., None]:
    """`watcher(stock, hook, name, value, **settings)` gets every call, with its defaults filled in. Returns `stock`."""
    results = loop._results
    stock: Callable[..., None] = results.log
    undo.enter_context(wrapped(results, "log", watcher))
    return stock


@contextmanager
def in_training_step(module: Any, *, is_last_batch: bool) -> Iterator[None]:
    progress = module.trainer.fit_loop.epoch_loop.batch_progress
    with replaced(module, "_current_fx_name", "training_step"), replaced(progress, "is_last_batch", is_last_batch):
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
    return is_csv(logger) or is_tensorboard(logger)


def is_csv(logger: Any) -> bool:
    return isinstance(logger, packages.each("loggers.CSVLogger"))


def is_tensorboard(logger: Any) -> bool:
    return isinstance(logger, packages.each("loggers.TensorBoardLogger"))


def log_hyperparameters(trainer: Any) -> None:
    if getattr(trainer, "enable_autolog_hparams", True):
        packages.package_of(trainer).loggers.utilities._log_hyperparams(trainer)


def set_folder(logger: Any, save_dir: str, name: str) -> None:
    vars(logger).update(_save_dir=save_dir, _root_dir=save_dir, _name=name)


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
    with replaced(
        packages.package_of(logger).loggers.csv_logs.ExperimentWriter, "_check_log_dir_exists", lambda writer: None
    ):
        logger.experiment.metrics_keys = columns


def arguments_of(strategy: Any) -> dict[str, Any]:
    """A strategy keeps most of its constructor's arguments, some under private names."""
    return {name.lstrip("_"): each for name, each in vars(strategy).items()}
