"""One call of `trainer.fit()`."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

from torch.utils.data import DataLoader

from reknit.errors import UsageError
from reknit.frameworks import data
from reknit.frameworks.connection import Connection
from reknit.lightning import internals, packages, refusals
from reknit.lightning.checkpoints import Checkpoints
from reknit.lightning.loaders import Placeholders, TrainingLoader
from reknit.lightning.loggers import Journal, show_progress_bar
from reknit.lightning.results import Results
from reknit.lightning.step import TrainingStep
from reknit.recipe import CHANGES
from reknit.training.api import (
    NO_SPLIT,
    Bookkeeping,
    CallbackAttributes,
    Loop,
    Recount,
    Start,
    samples_of,
    settings_as_built,
)

_OF_THE_MACHINE = re.compile(
    r"(^|_)(workers|gpus?|devices?|(local|global|node)_rank|pin_memory|log_(every|freq|interval|steps)|resume)(_|$)"
    r"|^(num_nodes|nnodes|(max_)?time(stamp|out)?)$"
)


class Fit(Bookkeeping):
    step: TrainingStep
    """This exists from `start` on."""

    def __init__(self, trainer: Any, connection: Connection, set_rank: Callable[[bool], None]) -> None:
        """Make it before the first hook of the fit."""
        refusals.check(trainer)
        connection.trainer = trainer
        self._trainer = trainer
        self._connection = connection
        self._set_rank = set_rank
        self._undo = ExitStack()
        self._undo.callback(connection.end_loop)
        self._ranks = connection.reference_world_size
        self._data: TrainingLoader | None = None
        self._callbacks = [
            each for each in trainer.callbacks if not isinstance(each, packages.each("callbacks.ProgressBar"))
        ]
        has_state = connection.has_state
        for writer in internals.config_writers(trainer) if has_state else ():
            writer.already_saved = True  # The job's log folder is not known yet.
        worker = connection.worker
        opaque = (
            *packages.each("Callback"),
            *packages.each("LightningDataModule"),
        )  # Their state travels in another way.
        self._attributes = CallbackAttributes(
            self._callbacks,
            trainer.lightning_module,
            worker.device,
            worker.warn,
            ignored=internals.CLOCKS,
            opaque=opaque,
        )
        self.carriers = [self._attributes]
        self._results = Results(trainer, self._undo, trainer.fit_loop.epoch_loop)
        self._journals = [Journal(logger, self._undo) for logger in trainer.loggers]
        self._was_lead = connection.worker.is_lead
        self._has_open_logs = self._was_lead and not has_state
        for journal in () if self._has_open_logs else self._journals:
            journal.mute()
        self._start = Start()
        self._has_ended = False
        self.checkpoints = Checkpoints(trainer, connection, self._undo, self._note_built)
        internals.install(trainer, self._undo, self._next_step, self._finish)

    def take_loader(self, loader: Any) -> Placeholders:
        obstacles = data.find_obstacles(loader, self._ranks)
        refusals.FRAMEWORK.refuse(obstacles | {"several training loaders": self._data is not None})
        self._data = TrainingLoader(loader, self._trainer, self._ranks)
        return self._data.placeholders()

    def start(self) -> None:
        trainer = self._trainer
        self.step = TrainingStep(trainer, self._connection, self._results)
        self.step.around_pass = self._confirming_logs
        # With a limit, a stream goes on from one of Lightning's epochs into the next.
        self.step.ends_epochs = data.has_length(self._loader) or not isinstance(trainer.limit_train_batches, int)
        self._start = internals.find_start(trainer)
        internals.place_before_epoch(trainer, self._start.epoch)
        self._confirm_logs(self._start.step)
        for journal in self._journals:
            journal.hold()

    def compare_validation_data(self) -> None:
        """Every member takes its own loaders for the whole."""
        if not self._connection.loop:
            return
        loaders = [each for each in internals.validation_loaders(self._trainer) if isinstance(each, DataLoader)]
        own = [(len(each), samples_of(each.dataset)) for each in loaders if not data.is_stream(each)]
        for other in self._connection.exchange(own, "the start of a validation"):
            for (length, fields), (theirs, their_fields) in zip(own, other, strict=True):
                if length != theirs or any(their_fields.get(key, each) != each for key, each in fields.items()):
                    raise UsageError(
                        f"the workers have different validation data, and each needs all of it. {NO_SPLIT}"
                    )

    def close(self) -> None:
        self._undo.close()

    @property
    def _loader(self) -> Any:
        return cast(TrainingLoader, self._data).loader

    def _next_step(self) -> Iterator[tuple[Any, bool]]:
        """The boundary between two steps."""
        trainer = self._trainer
        is_first = self._connection.loop is None
        loop = self._connection.loop or self._begin()
        if not loop.next_step():
            return iter(())
        if is_first and self._connection.starts_afresh:
            self.checkpoints.warn_of_earlier()
        if is_first and not self._connection.worker.progress.deals_like_ddp:
            internals.resize_epoch(trainer, self._batches_in_turn or trainer.num_training_batches)
        internals.rewind_to_boundary(trainer)
        if self._has_ended:  # The state is that of a finished job, which has now been given more to do.
            batches = internals.batches_into_epoch(trainer)
            self._has_ended = False
            trainer.should_stop = False
            internals.place_in_epoch(trainer, trainer.current_epoch - bool(batches), batches, calls_hooks=not batches)
        if self.step.ends_epochs and loop.epoch != trainer.current_epoch:
            refusals.FRAMEWORK.refuse(
                {"a hook that ends an epoch early, as by returning -1 from on_train_batch_start": True}
            )
        return self.step.batches(loop)

    def _begin(self) -> Loop:
        trainer, start, loader = self._trainer, self._start, cast(TrainingLoader, self._data)
        accumulation = trainer.accumulate_grad_batches
        internals.drop_signal_handlers(trainer)
        internals.name_metrics(trainer.lightning_module)
        internals.place_in_epoch(trainer, start.epoch, start.steps_into_epoch * accumulation)
        tracked = {"model": trainer.lightning_module, "optimizer": trainer.optimizers[0], "trainer": self}
        tracked |= {name: config.scheduler for name, config in self._schedulers().items()}
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            tracked["scaler"] = scaler
        epochs, max_steps = (None if each in (None, -1) else each for each in (trainer.max_epochs, trainer.max_steps))
        if not self.step.ends_epochs:
            per_epoch = math.ceil(trainer.limit_train_batches / accumulation)
            last = epochs and start.step + (epochs - start.epoch) * per_epoch - start.steps_into_epoch
            epochs = None
            max_steps = min(filter(None, (last, max_steps)), default=None)
            start = Start(start.step, 0, start.step)
        self._batches_in_turn = loader.batches_in_turn()
        self._connection.worker.track(tracked, lambda *_: self._connection.shard != "model")  # That sees to its own.
        return self._connection.begin_loop(
            self._loader,
            data.Reading(sets_epoch=not self.step.ends_epochs),
            start,
            self._recipe(),
            self._follow_lead,
            total if 0 < (total := trainer.estimated_stepping_batches) < math.inf else None,
            micro_batches_per_step=accumulation * self._ranks,
            has_epochs=self.step.ends_epochs,
            epochs=epochs,
            max_steps=max_steps,
            max_batches=self._batches_in_turn and self._batches_in_turn * self._ranks,
            dealing=loader.dealing(),
            recount=None if max_steps else self._recount(),
            rebatch=self._connection.rebatch,
            lengths=self._connection.lengths,
        )

    def _schedulers(self) -> dict[str, Any]:
        return {f"scheduler{number or ''}": each for number, each in enumerate(self._trainer.lr_scheduler_configs)}

    def _note_built(self) -> None:
        schedulers = {name: config.scheduler for name, config in self._schedulers().items()}
        self._connection.built_with = settings_as_built({"optimizer": self._trainer.optimizers[0], **schedulers})

    def _recount(self) -> Recount | None:
        accumulation, batches = self._trainer.accumulate_grad_batches, self._trainer.num_training_batches
        if not (size := data.batch_size_of(self._loader)) or math.isinf(batches):
            return None
        names = tuple(
            name for name, each in self._schedulers().items() if (each.interval, each.frequency) == ("step", 1)
        )
        return Recount(size * accumulation * self._ranks, math.ceil(batches / accumulation), names)

    def _recipe(self) -> dict[str, object]:
        """Of the hyperparameters only the numbers count, since a string is often the path of this launch's output."""
        trainer = self._trainer
        names = ("max_epochs", "max_steps", "gradient_clip_val", "precision")
        recipe = {name: getattr(trainer, name) for name in (*names, "accumulate_grad_batches", "limit_train_batches")}
        recipe |= {"batch_size": self._loader.batch_size}
        numbers = (
            (name, each) for name, each in trainer.lightning_module.hparams.items() if isinstance(each, int | float)
        )
        return recipe | {f"hparams.{name}": each for name, each in numbers if not _OF_THE_MACHINE.search(str(name))}

    @contextmanager
    def _confirming_logs(self) -> Iterator[None]:
        self._flush_logs()
        yield
        self._confirm_logs(internals.logged_step(self._trainer))

    def _flush_logs(self) -> None:
        for journal in self._journals if self._trainer.is_global_zero else ():
            journal.flush()

    def _confirm_logs(self, step: int) -> None:
        for journal in self._journals:
            journal.confirm(step)

    def _finish(self) -> None:
        self._has_ended = True
        self._flush_logs()
        if self._connection.loop:
            self._connection.loop.finish()
            self.checkpoints.fetch_best()

    def _follow_lead(self, is_lead: bool) -> None:
        trainer = self._trainer
        was_lead = self._was_lead
        self._was_lead = is_lead
        self._set_rank(is_lead)
        if is_lead and not self._has_open_logs:
            for journal in self._journals:
                journal.take_over(rewinds=cast(Loop, self._connection.loop).has_trained)
            internals.log_hyperparameters(trainer)
            for writer in internals.config_writers(trainer):
                internals.write_config(trainer, writer, overwrites=CHANGES in self._connection.worker.allowed)
            self.checkpoints.fetch_best()
            show_progress_bar(trainer)
        self._has_open_logs = is_lead
        for journal in self._journals:
            journal.release()
        if is_lead != was_lead:
            for callback in trainer.callbacks:
                getattr(callback, "on_lead_change", lambda *_: None)(trainer, trainer.lightning_module)
            getattr(trainer.lightning_module, "on_lead_change", lambda: None)()

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        return internals.capture(trainer) | {
            "flags": (trainer.should_stop, self._has_ended),
            "results": self._results.state_dict(),
            "callbacks": {each.state_key: state for each in self._callbacks if (state := each.state_dict())},
            "attributes": self._attributes.capture(),
            "datamodule": trainer.datamodule.state_dict() if trainer.datamodule else {},
            "loggers": [journal.state_dict() for journal in self._journals],
            "checkpoints": self.checkpoints.state_dict(),
            "origin": self._connection.origin,
            "batch_size": data.batch_size_of(self._loader) or 1,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        (trainer.should_stop, self._has_ended) = state["flags"]
        self._has_open_logs = False
        self._results.load_state_dict(state["results"])
        internals.restore(trainer, state)
        self._recount_batches(state.get("batch_size"))
        self._load_callbacks_and_loggers(state)
        if state["datamodule"]:
            trainer.datamodule.load_state_dict(state["datamodule"])
        if "checkpoints" in state:
            self.checkpoints.load_state_dict(state["checkpoints"])

    def _load_callbacks_and_loggers(self, state: dict[str, Any]) -> None:
        """A folder's name may have the time in it, and so differ in each worker and each launch."""
        trainer, connection, origin = self._trainer, self._connection, state.get("origin")

        def keeps_folder(saved: str) -> bool:
            return connection.is_this_launch(origin) or (connection.is_this_job(origin) and Path(saved).exists())

        savers = self.checkpoints.callbacks
        followers = [each for each in savers if each.dirpath == internals.default_checkpoint_folder(each, trainer)]
        for journal, own in zip(self._journals, state["loggers"], strict=False):
            journal.load_state_dict(own, keeps_folder)
        folders = [
            internals.default_checkpoint_folder(each, trainer) if each in followers else each.dirpath for each in savers
        ]
        with self._attributes.restoring(state["attributes"]):
            for callback in self._callbacks:
                if own := state["callbacks"].get(callback.state_key):
                    internals.load_callback(callback, own)
        for saver, folder in zip(savers, folders, strict=True):
            if not keeps_folder(saver.dirpath):
                internals.move_checkpoints(saver, folder)

    def _recount_batches(self, saved_size: int | None) -> None:
        """Checkpoint format 2 has no size, and counts each step as one batch."""
        trainer, size = self._trainer, data.batch_size_of(self._loader) or 1
        if saved_size != size:
            done = internals.batch_index(trainer)
            done = done * saved_size // size if saved_size else done * trainer.accumulate_grad_batches
            internals.move_to_batch(trainer, min(done, trainer.num_training_batches), anew=True)
