"""One call of `trainer.fit()`. To Lightning, each of reknit's steps is one batch."""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import ProgressBar

from reknit.errors import UsageError
from reknit.frameworks import data
from reknit.frameworks.connection import Connection
from reknit.frameworks.patching import replaced
from reknit.lightning import internals, refusals
from reknit.lightning.loggers import Journal, show_progress_bar
from reknit.lightning.results import Results
from reknit.lightning.step import TrainingStep
from reknit.training.api import Bookkeeping, CallbackAttributes, Loop, Start

_OF_THE_MACHINE = re.compile(
    r"(^|_)(workers|gpus?|devices?|(local|global|node)_rank|pin_memory|log_(every|freq|interval|steps)|resume)(_|$)"
    r"|^(num_nodes|nnodes|(max_)?time(stamp|out)?)$"
)


class _Placeholders:
    """What Lightning takes for the training loader."""

    def __init__(self, loader: Any) -> None:
        self.dataset = loader.dataset
        self.batch_size = loader.batch_size
        self.collate_fn = loader.collate_fn
        self.sampler = loader.sampler
        self.batch_sampler = loader.batch_sampler
        self.drop_last = loader.drop_last
        self.num_workers = loader.num_workers

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(internals.PLACEHOLDER)


class _CountedPlaceholders(_Placeholders):
    def __init__(self, loader: Any, steps: int) -> None:
        super().__init__(loader)
        self._loader = loader
        self._steps = steps

    def __iter__(self) -> Iterator[Any]:
        """For a hook that reads `trainer.train_dataloader`. Lightning makes this iterator, but never advances it."""
        yield from self._loader

    def __len__(self) -> int:
        return self._steps


class Fit(Bookkeeping):
    step: TrainingStep
    """This exists from `start` on."""

    def __init__(self, trainer: Any, connection: Connection, set_rank: Callable[[bool], None]) -> None:
        """Make it before the first hook of the fit."""
        refusals.check(trainer)
        self._trainer = trainer
        self._connection = connection
        self._set_rank = set_rank
        self._undo = ExitStack()
        self._undo.callback(connection.end_loop)
        self._accumulation = trainer.accumulate_grad_batches
        self._limit = trainer.limit_train_batches
        self._count_in_steps()
        self._loader: Any = None
        self._batches: int | None = None
        """How many batches an epoch has, unless it is a stream."""
        self._callbacks = [each for each in trainer.callbacks if not isinstance(each, ProgressBar)]
        worker = connection.worker
        opaque = Callback, LightningDataModule  # Their state travels in another way.
        self._attributes = CallbackAttributes(
            self._callbacks,
            trainer.lightning_module,
            worker.device,
            worker.warn,
            ignored=internals.CLOCKS,
            opaque=opaque,
        )
        self.carriers = [self._attributes]
        self._results = Results(trainer, self._undo)
        self._journals = [Journal(logger, self._undo) for logger in trainer.loggers]
        self._was_lead = connection.worker.is_lead
        self._has_open_logs = self._was_lead and not connection.has_state
        for journal in () if self._has_open_logs else self._journals:
            journal.mute()
        self._start = Start()
        self._has_ended = False
        internals.install(trainer, self._undo, self._next_batch, self._finish)

    def take_loader(self, loader: Any) -> _Placeholders:
        refusals.FRAMEWORK.refuse(data.find_obstacles(loader) | {"several training loaders": self._loader is not None})
        self._loader = loader
        size = self._connection.reference_world_size
        if data.is_stream(loader):
            return _Placeholders(loader)
        length = len(loader)
        limit = self._limit
        # These are the batches of one rank under DDP. With `drop_last`, it drops those that not every rank would get.
        batches = max(length // size, min(length, 1)) if loader.drop_last else math.ceil(length / size)
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
        if length and not batches:
            raise UsageError(f"limit_train_batches={limit} leaves none of the {length} training batches: raise it")
        self._batches = min(batches * size, length)
        self._trainer.limit_train_batches = 1.0
        return _CountedPlaceholders(loader, math.ceil(batches / self._accumulation))

    def start(self) -> None:
        trainer = self._trainer
        self.step = TrainingStep(trainer, self._connection, self._results, self._accumulation)
        self.step.around_pass = self._confirming_logs
        # With a limit, a stream goes on from one of Lightning's epochs into the next.
        self.step.ends_epochs = self._batches is not None or not isinstance(self._limit, int)
        self._start = internals.find_start(trainer)
        internals.place_before_epoch(trainer, self._start.epoch)
        self._confirm_logs(self._start.step)
        for journal in self._journals:
            journal.hold()

    def close(self) -> None:
        self._undo.close()

    def _count_in_steps(self) -> None:
        trainer = self._trainer
        self._undo.enter_context(replaced(trainer, "accumulate_grad_batches", 1))
        for name in ("val_check_interval", "limit_train_batches"):
            value = getattr(trainer, name)
            steps = math.ceil(value / self._accumulation) if isinstance(value, int) else value
            self._undo.enter_context(replaced(trainer, name, steps))

    def _next_batch(self) -> tuple[Any, bool]:
        """The boundary between two steps."""
        trainer = self._trainer
        loop = self._connection.loop or self._begin()
        if not loop.next_step():
            return None, False
        internals.rewind_to_boundary(trainer)
        if self._has_ended:  # The state is that of a finished job, which has now been given more to do.
            steps = internals.steps_into_epoch(trainer)
            self._has_ended = False
            trainer.should_stop = False
            internals.place_in_epoch(trainer, trainer.current_epoch - bool(steps), steps, calls_hooks=not steps)
        if self.step.ends_epochs and loop.epoch != trainer.current_epoch:
            refusals.FRAMEWORK.refuse(
                {"a hook that ends an epoch early, as by returning -1 from on_train_batch_start": True}
            )
        batch = loop.first_micro_batch() if self.step.needs_batch else internals.PLACEHOLDER
        return batch, self._batches is not None and bool(loop.passes.ends_epoch)

    def _begin(self) -> Loop:
        trainer, start = self._trainer, self._start
        internals.drop_signal_handlers(trainer)
        internals.name_metrics(trainer.lightning_module)
        internals.place_in_epoch(trainer, start.epoch, start.steps_into_epoch)
        tracked = {"model": trainer.lightning_module, "optimizer": trainer.optimizers[0], "trainer": self}
        for number, config in enumerate(trainer.lr_scheduler_configs):
            tracked[f"scheduler{number or ''}"] = config.scheduler
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            tracked["scaler"] = scaler
        epochs, max_steps = (None if each in (None, -1) else each for each in (trainer.max_epochs, trainer.max_steps))
        if not self.step.ends_epochs:
            last = epochs and start.step + (epochs - start.epoch) * trainer.limit_train_batches - start.steps_into_epoch
            epochs = None
            max_steps = min(filter(None, (last, max_steps)), default=None)
            start = Start(start.step, 0, start.step)
        self._connection.worker.track(tracked)
        return self._connection.begin_loop(
            self._loader,
            start,
            self._recipe(),
            self._follow_lead,
            micro_batches_per_step=self._accumulation * self._connection.reference_world_size,
            has_epochs=self.step.ends_epochs,
            epochs=epochs,
            max_steps=max_steps,
            max_batches=self._batches,
        )

    def _recipe(self) -> dict[str, object]:
        """Of the hyperparameters only the numbers count, since a string is often the path of this launch's output."""
        trainer = self._trainer
        names = ("max_epochs", "max_steps", "gradient_clip_val", "precision")
        recipe = {name: getattr(trainer, name) for name in names}
        recipe |= {"accumulate_grad_batches": self._accumulation, "limit_train_batches": self._limit}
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

    def _follow_lead(self, is_lead: bool) -> None:
        trainer = self._trainer
        was_lead = self._was_lead
        self._was_lead = is_lead
        self._set_rank(is_lead)
        if is_lead and not self._has_open_logs:
            for journal in self._journals:
                journal.take_over(rewinds=cast(Loop, self._connection.loop).has_trained)
            internals.log_hyperparameters(trainer)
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
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        (trainer.should_stop, self._has_ended) = state["flags"]
        self._has_open_logs = False
        self._results.load_state_dict(state["results"])
        internals.restore(trainer, state)
        with self._attributes.restoring(state["attributes"]):
            for callback in self._callbacks:
                if own := state["callbacks"].get(callback.state_key):
                    internals.load_callback(callback, own)
        if state["datamodule"]:
            trainer.datamodule.load_state_dict(state["datamodule"])
        for journal, own in zip(self._journals, state["loggers"], strict=False):
            journal.load_state_dict(own)
