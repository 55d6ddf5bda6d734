"""One call of `trainer.train()`. The methods stand in for the Trainer's, in the order in which it calls them."""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from reknit.errors import ReknitError
from reknit.frameworks import data
from reknit.frameworks.connection import Connection
from reknit.frameworks.patching import replaced, wrapped
from reknit.frameworks.world import WORLD
from reknit.training.api import (
    Bookkeeping,
    CallbackAttributes,
    Loop,
    MicroBatch,
    Recount,
    Start,
    settings_as_built,
    to_device,
)
from reknit.transformers import internals, loading, rebatching, refusals
from reknit.transformers.base_weights import BaseWeights
from reknit.transformers.checkpoints import Checkpoints
from reknit.transformers.reporters import Reporters, is_reporter

Stock = Callable[..., Any]
_LARGE_BYTES = 1 << 30


class _Counts(NamedTuple):
    """What one micro-batch adds to the Trainer's counters."""

    items: Any
    """What its loss is a sum over, or None if the model returns a mean."""
    flos: float
    tokens: int
    real_tokens: int


class _Scaling(NamedTuple):
    """How one micro-batch's loss counts in the step."""

    items: Any
    batches: float
    """`training_step` is told to divide by `items` or, without those, by this many accumulated batches."""
    factor: float
    weight: float
    """The step's loss is the mean, by `weight`, of `factor` times what `training_step` gives."""


class _Endless(IterableDataset[int]):
    def __iter__(self) -> Iterator[int]:
        return itertools.count()


class Training(Bookkeeping):
    """The Trainer takes `gradient_accumulation_steps` placeholders for each step. The last one stands for all work."""

    def __init__(self, trainer: Any, connection: Connection, *, trusts_the_base: bool) -> None:
        """With `trusts_the_base`, the script has said whether it supplies the frozen weights again."""
        self._trusts_the_base = trusts_the_base
        self._trainer = trainer
        self._args = trainer.args
        self._connection = connection
        self._worker = worker = connection.worker
        self._undo = ExitStack()
        self._ranks = connection.reference_world_size
        self._per_step = self._args.gradient_accumulation_steps * self._ranks
        self._rebatch = connection.rebatch
        self._rebalancing: Any = None
        """The Trainer's sampler for `batch_rebalance`, whose work reknit takes over."""
        self._checkpoints = Checkpoints(trainer, connection)
        callbacks = [each for each in trainer.callback_handler.callbacks if not is_reporter(each)]
        carrier = partial(
            CallbackAttributes, model=trainer.model, device=worker.device, warn=worker.warn, opaque=internals.OPAQUE
        )
        self._callbacks = carrier(callbacks)
        self._subclass = carrier([trainer], ignored=internals.own_attributes(trainer), has_own_modules=False)
        self.carriers = [self._callbacks, self._subclass]
        self._may_disagree = any(not type(each).__module__.startswith("transformers.") for each in callbacks)
        """A callback of the script's may go by the clock, or act on the lead alone."""
        self._tallies = internals.TrainerTallies(trainer, worker.device)
        self._was_lead = connection.worker.is_lead
        self._epoch = self._steps_into_epoch = 0
        self._running_loss, self._carried_loss = torch.zeros(()), 0.0
        """The Trainer's sum since it last logged, and what a joiner has yet to add to that."""
        self._is_between_epochs = self._has_ended_epoch = self._is_over = False
        self._put_off: set[str] = set()
        """The flags of `control` by which a callback has asked to stop before the step was complete."""
        self._first_batch = self._batch = self._per_step * self._args.per_device_train_batch_size
        """How many samples a step had when the job began, and has now."""
        self._last: dict[str, Tensor] = {}
        self._counts: list[_Counts] = []
        self._until_counted = self._undo.enter_context(ExitStack())
        """Changes that last from a `training_step` until the Trainer counts that step's operations."""

    def run(
        self, train: Stock, checkpoint: Any, trial: Any = None, ignore_keys_for_eval: Any = None, **kwargs: Any
    ) -> Any:
        trainer, undo = self._trainer, self._undo
        refusals.check(trainer)
        refusals.FRAMEWORK.refuse({"a hyperparameter search": trial is not None})
        self._has_state = self._connection.has_state
        if self._has_state:
            checkpoint = None  # The job's own state is newer, and the lead may be writing to that folder.
        self._on_start = partial(internals.evaluate_on_start, trainer, ignore_keys_for_eval)
        self._evaluates_on_start = self._args.eval_on_start
        with undo:
            self._connection.trainer = trainer
            undo.callback(self._connection.end_loop)
            self._reporters = Reporters(trainer, undo)
            self._install(trainer, undo)
            try:
                return train(checkpoint, ignore_keys_for_eval=ignore_keys_for_eval, **kwargs)
            except ReknitError as error:
                error.reword(refusals.FRAMEWORK.wording)
                raise

    @property
    def _loop(self) -> Loop:
        return cast(Loop, self._connection.loop)

    def _install(self, trainer: Any, undo: ExitStack) -> None:
        self._stock_flos = trainer.floating_point_ops
        handler = trainer.callback_handler
        for owner, name, wrapper in [
            (trainer, "get_train_dataloader", self._get_train_dataloader),
            (trainer, "num_examples", self._num_examples),
            (trainer, "set_initial_training_values", self._set_initial_training_values),
            (trainer, "get_batch_samples", self._get_batch_samples),
            (trainer, "training_step", self._training_step),
            (trainer, "floating_point_ops", self._floating_point_ops),
            (handler, "on_substep_end", self._on_substep_end),
            (handler, "on_step_end", self._on_step_end),
            (handler, "on_epoch_end", self._on_epoch_end),
        ]:
            undo.enter_context(wrapped(owner, name, cast(Stock, wrapper)))
        internals.install(
            trainer,
            undo,
            after_step=self._after_step,
            save=self._checkpoints.save,
            load_optimizer=self._load_optimizer,
            load_best=self._checkpoints.load_best,
        )
        if self._connection.shard == "model":
            undo.enter_context(wrapped(trainer.accelerator, "prepare_model", loading.keeping_weights))
        undo.enter_context(replaced(self._args, "eval_on_start", False))  # It must wait for the job's weights.

    def _get_train_dataloader(self, stock: Stock) -> Any:
        if self._connection.loop:  # A callback wants it.
            return stock()
        with internals.choosing_sampler(self._trainer, self._get_train_sampler):
            self._prepared = stock()
        self._loader = loader = internals.bare_loader(self._prepared)
        refusals.FRAMEWORK.refuse(data.find_obstacles(loader, self._ranks))
        accumulation = self._args.gradient_accumulation_steps
        self._reading = internals.reading_of(self._trainer)
        if not data.has_length(loader):
            self._rank_batches = self._args.max_steps * accumulation
        elif self._rebalancing is not None:
            self._rank_batches = len(self._rebalancing)
        elif self._reading.split_batches:
            self._rank_batches = len(loader)
        else:
            self._rank_batches = data.batches_of_a_rank(loader, len(loader), self._ranks)
        if self._reading.split_batches:
            self._split_batches(loader)
        self._per_epoch = math.ceil(self._rank_batches / accumulation)
        tickets: Any = range(self._per_epoch * accumulation) if data.has_length(loader) else _Endless()
        self._tickets = DataLoader(tickets)
        return self._tickets

    def _get_train_sampler(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        if not rebatching.is_rebalancing(sampler := stock(*args, **kwargs)):
            return sampler
        refusals.FRAMEWORK.refuse(
            {"batch_rebalance with split_batches": internals.reading_of(self._trainer).split_batches}
        )
        self._rebatch = True
        self._rebalancing = sampler
        return rebatching.in_the_order_of(sampler)

    def _split_batches(self, loader: Any) -> None:
        is_plain = type(loader.batch_sampler) is BatchSampler and not loader.batch_sampler.batch_size % self._ranks
        refusals.FRAMEWORK.refuse({"split_batches, where a batch does not divide evenly among the ranks": not is_plain})
        if not data.is_stream(loader):
            loader.batch_sampler.batch_size //= self._ranks

    def _num_examples(self, stock: Stock, loader: Any) -> Any:
        return stock(self._prepared if loader is self._tickets else loader)

    def _set_initial_training_values(self, stock: Stock, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """With another batch than it began with, a job may need a part of one more epoch to reach `max_steps`."""
        self._epochs, *others = stock(*args, **kwargs)
        return self._epochs + (self._has_state and self._args.max_steps > 0), *others

    def _load_optimizer(self, stock: Stock, *args: Any, **kwargs: Any) -> None:
        self._connection.built_with = settings_as_built(self._optimizers())
        stock(*args, **kwargs)

    def _optimizers(self) -> dict[str, Any]:
        return {"optimizer": internals.bare_optimizer(self._trainer.optimizer), "scheduler": self._trainer.lr_scheduler}

    def _get_batch_samples(self, stock: Stock, tickets: Any, count: int, device: Any) -> tuple[list[Any], Any]:
        """The boundary between two steps."""
        if not self._next_step():
            return [], None
        name = getattr(self._trainer.model, "main_input_name", "input_ids")

        # Counts from the host cost no wait for the GPU. But a subclass's own way to count may need the model.
        where = device if internals.counts_in_its_own_way(self._trainer) else torch.device("cpu")

        def count_in(batch: Any) -> tuple[Any, ...]:
            return stock(iter([batch]), 1, where)[1], float(self._stock_flos(batch)), *self._count_tokens(batch, name)

        with internals.counting(self._trainer, lambda own: own):
            gathered = self._loop.gather(lambda batch: [count_in(batch)], where, "the count of tokens")
        self._counts = counts = list(itertools.starmap(_Counts, gathered))
        self._last = _ticket(name, sum(each.tokens for each in counts), sum(each.real_tokens for each in counts))
        items = [each.items for each in counts if each.items is not None]
        others = [_ticket(name, 0, 0) for _ in range(self._args.gradient_accumulation_steps - 1)]
        return [*others, self._last], to_device(sum(items), device) if items else None

    def _next_step(self) -> bool:
        trainer = self._trainer
        is_first = self._connection.loop is None
        if is_first:
            self._begin()
        if not self._loop.next_step():
            self._is_over = trainer.control.should_training_stop = True
            internals.hide_warning_of_an_empty_epoch(self._undo)
            return False
        if self._loop.epoch != self._epoch:
            self._epoch = self._loop.epoch
            self._steps_into_epoch = 0
        if self._is_between_epochs:  # The state is that of a finished job, which has now been given more to do.
            self._is_between_epochs = False
            trainer.control = trainer.callback_handler.on_epoch_begin(self._args, trainer.state, trainer.control)
        if is_first and self._connection.starts_afresh:
            self._checkpoints.note_earlier()
        if is_first and self._evaluates_on_start and self._loop.passes.step == self._first_step:
            self._on_start()
        return True

    def _begin(self) -> None:
        trainer, state = self._trainer, self._trainer.state
        trainer.callback_handler.train_dataloader = self._prepared
        internals.settle_lazy_attributes(trainer.model)
        own = set(trainer.model.parameters())
        tracked = {"model": trainer.model, **self._optimizers(), "trainer": self}
        groups = tracked["optimizer"].param_groups
        # Such as those of a loss in sentence-transformers.
        if others := [each for group in groups for each in group["params"] if each not in own]:
            tracked["other_parameters"] = nn.ParameterList(others)
        if trainer.accelerator.scaler is not None:
            tracked["scaler"] = trainer.accelerator.scaler
        self._epoch, self._steps_into_epoch = divmod(state.global_step, self._per_epoch)
        self._steps_into_epoch *= not self._args.ignore_data_skip
        self._first_step = state.global_step + 1
        self._max_steps = state.max_steps
        state.num_train_epochs = self._epochs
        files = self._undo.enter_context(ExitStack())
        base = cache(lambda: BaseWeights(trainer.model, files))
        self._track(tracked, base)
        self._connection.begin_loop(
            self._loader,
            self._reading,
            Start(state.global_step, self._epoch, self._steps_into_epoch),
            internals.recipe_of(self._args, trainer.model),
            self._follow_lead,
            state.max_steps,
            lambda weight: base().find(weight),
            micro_batches_per_step=self._per_step,
            has_epochs=True,
            max_steps=state.max_steps,
            max_batches=self._rank_batches * self._ranks if data.has_length(self._loader) else None,
            recount=self._recount(),
            rebatch=self._rebatch,
            lengths=self._lengths(),
        )
        files.close()

    def _lengths(self) -> Any:
        if self._connection.lengths is not None or not self._rebatch or data.is_stream(self._loader):
            return self._connection.lengths
        return rebatching.lengths_of(self._trainer, self._loader.dataset, self._rebalancing)

    def _track(self, tracked: dict[str, Any], open_base: Callable[[], BaseWeights]) -> None:
        if self._connection.shard == "model":  # It sees to its frozen weights itself, and reads only slices of them.
            self._worker.track(tracked, lambda key, each: False)
            return
        if self._trusts_the_base or self._worker.settings.save_frozen or not self._worker.folder:
            self._worker.track(tracked, internals.is_from_the_base_model)
            return
        base = open_base()
        self._worker.track(tracked, lambda key, each: internals.is_from_the_base_model(key, each) and base.has(each))
        if base.unknown_bytes > _LARGE_BYTES:
            self._worker.warn(
                f"each checkpoint will have {base.unknown_bytes / 1e9:.1f} GB of frozen weights, which are not in "
                "the base model's files. If the script supplies the very same ones each time, pass save_frozen=False"
            )

    def _recount(self) -> Recount | None:
        size = data.batch_size_of(self._loader)
        if self._args.max_steps > 0 or not size:
            return None
        is_whole = self._reading.split_batches and data.is_stream(self._loader)
        return Recount(size * self._per_step // (self._ranks if is_whole else 1), self._per_epoch, ("scheduler",))

    def _count_tokens(self, batch: Any, name: str) -> tuple[int, int]:
        if self._args.include_num_input_tokens_seen in ("no", False) or name not in batch:
            return 0, 0
        padding = getattr(self._trainer.processing_class, "pad_token_id", None)
        mask = batch.get("attention_mask", None if padding is None else batch[name] != padding)
        return batch[name].numel(), batch[name].numel() if mask is None else int(mask.sum())

    def _training_step(self, stock: Stock, model: nn.Module, ticket: Any, num_items_in_batch: Any = None) -> Tensor:
        if ticket is not self._last:
            return self._as_loss(0.0)
        trainer = self._trainer

        def micro_batch(batch: MicroBatch) -> None:
            scaling = self._by_weight(batch) if self._rebatch else self._as_under_ddp(batch, num_items_in_batch)

            def backward(loss: Tensor) -> None:
                self._loop.backward(loss * scaling.factor, scaling.weight, trainer.accelerator.scaler)

            with (
                internals.accumulating(trainer, scaling.batches, backward),
                self._watching_numbers(),
                replaced(self._connection, "is_in_batch", True),
            ):
                items = to_device(scaling.items, self._args.device)
                stock(model, to_device(batch.data, self._worker.device), items)

        # A member without a micro-batch must leave evaluation mode too.
        model.train()
        getattr(trainer.optimizer, "train", lambda: None)()
        _, done = self._loop.map_micro_batches(micro_batch, [self._tallies])
        self._ends_epoch = done.ends_epoch
        if (position := self._loop.position_in_epoch) is None:
            self._steps_into_epoch += 1
        else:
            self._steps_into_epoch = position // self._per_step or self._per_epoch
        return self._as_loss(done.metrics.loss)

    def _as_under_ddp(self, batch: MicroBatch, items: Any) -> _Scaling:
        """A rank sums its losses. It may divide by its own tokens, and DDP then takes the mean over the ranks."""
        count = len(self._counts)
        ranks = self._ranks
        if items is not None and not self._args.average_tokens_across_devices:
            ranks = min(ranks, count)
            items = sum(each.items for each in self._counts[batch.position % ranks :: ranks])
        return _Scaling(items, batches=count / ranks, factor=count / ranks, weight=1.0)

    def _by_weight(self, batch: MicroBatch) -> _Scaling:
        """Each micro-batch gives its own mean. That holds even for a model that ignores the count of its tokens."""
        if (items := self._counts[batch.position].items) is not None:
            ranks = self._ranks if self._args.average_tokens_across_devices else 1
            return _Scaling(items, batches=1.0, factor=1 / ranks, weight=float(items))
        labels = None
        if not internals.has_own_loss(self._trainer):
            labels = rebatching.count_labels(batch.data, is_shifted=internals.shifts_labels(self._trainer))
        return _Scaling(None, batches=1.0, factor=1.0, weight=batch.samples if labels is None else labels)

    def _as_loss(self, loss: float) -> Tensor:
        """The Trainer next waits for the GPU twice, to see whether the loss is finite. For one that is, it need not."""
        if math.isfinite(loss):
            self._until_counted.enter_context(replaced(self._args, "logging_nan_inf_filter", False))
        return torch.full((), loss, device=self._args.device)

    @contextmanager
    def _watching_numbers(self) -> Iterator[None]:
        before = {name: value for name, value in vars(self._trainer).items() if type(value) in (int, float)}
        yield
        for name in before.keys() - internals.SUMS:
            if getattr(self._trainer, name, None) is not before[name]:
                self._connection.written.add(name)
                self._loop.suspect(f"trainer.{name}")

    def _floating_point_ops(self, stock: Stock, ticket: Any) -> float:
        self._until_counted.close()
        return sum(each.flos for each in self._counts) if ticket is self._last else 0.0

    def _on_substep_end(self, stock: Stock, args: Any, state: Any, control: Any) -> Any:
        """The Trainer would stop here, in a step that the other members go on with."""
        control = stock(args, state, control)
        self._put_off |= {flag for flag in ("should_training_stop", "should_epoch_stop") if getattr(control, flag)}
        vars(control).update(dict.fromkeys(self._put_off, False))
        return control

    def _on_step_end(self, stock: Stock, args: Any, state: Any, control: Any) -> Any:
        """A joiner's loop counts its epochs and batches from 0, so it must be told where it is."""
        batches = min(self._steps_into_epoch * args.gradient_accumulation_steps, self._rank_batches)
        state.epoch = self._epoch + batches / self._rank_batches
        vars(control).update(dict.fromkeys(self._put_off, True))
        self._put_off.clear()
        control = stock(args, state, control)
        control.should_epoch_stop |= self._ends_epoch
        return control

    def _on_epoch_end(self, stock: Stock, args: Any, state: Any, control: Any) -> Any:
        self._has_ended_epoch = True
        return control if self._is_over else stock(args, state, control)

    def _after_step(self, stock: Stock, running_loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """The Trainer calls this after an epoch too."""
        trainer = self._trainer
        has_ended_epoch = self._has_ended_epoch
        self._has_ended_epoch = False
        self._running_loss = running_loss.add_(self._carried_loss)
        self._carried_loss = 0.0
        if self._is_over:
            return
        is_busy = self._agree_on_control()
        stock(running_loss, *args, **kwargs)
        if is_busy:
            self._agree_on_control()
        if not has_ended_epoch:
            return
        if self._args.max_steps <= 0 or self._batch == self._first_batch:
            trainer.control.should_training_stop |= self._epoch + 1 >= self._epochs
        if trainer.control.should_training_stop:  # Before the Trainer puts the best model in place of the last.
            self._is_between_epochs = self._ends_epoch
            self._loop.finish()
        elif not self._ends_epoch:  # A callback has set should_epoch_stop.
            self._loop.skip_to(self._epoch + 1)

    def _agree_on_control(self) -> bool:
        """What any member's callbacks ask for, all do. Returns whether more callbacks are about to be called."""
        if self._may_disagree:
            asked = self._connection.exchange(internals.control_flags(self._trainer), "the Trainer's callbacks")
            vars(self._trainer.control).update({flag: any(each[flag] for each in asked) for flag in asked[0]})
        control = self._trainer.control
        return bool(control.should_log or control.should_evaluate or control.should_save)

    def _follow_lead(self, is_lead: bool) -> None:
        trainer = self._trainer
        was_lead = self._was_lead
        self._was_lead = is_lead
        WORLD.follow(is_lead)
        internals.set_main_process(trainer, is_lead)
        trainer.state.max_steps = self._max_steps + self._worker.progress.extra_steps
        if is_lead:
            self._checkpoints.fetch_best()
        if is_lead and self._loop.has_trained:
            self._reporters.open()
        else:
            self._reporters.close()
        for callback in trainer.callback_handler.callbacks if is_lead != was_lead else ():
            if hook := getattr(callback, "on_lead_change", None):
                hook(self._args, trainer.state, trainer.control, model=trainer.model)

    def state_dict(self) -> dict[str, Any]:
        return internals.capture(self._trainer) | {
            "position": (self._epoch, self._steps_into_epoch, self._first_step, self._is_between_epochs),
            "running_loss": float(self._running_loss) + self._carried_loss,
            "callbacks": self._callbacks.capture(),
            "subclass": self._subclass.capture(),
            "tensorboard": self._reporters.folders,
            "first_batch": self._first_batch,
            "earlier": self._checkpoints.earlier,
            "origin": self._connection.origin,
            "output_dir": os.path.abspath(self._args.output_dir),  # noqa: PTH100 (a link stays a link)
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._callbacks.restoring(state["callbacks"]), self._subclass.restoring(state["subclass"]):
            internals.restore(self._trainer, state)
        self._epoch, self._steps_into_epoch, self._first_step, self._is_between_epochs = state["position"]
        self._running_loss.zero_()
        self._carried_loss = state["running_loss"]
        self._reporters.folders = state["tensorboard"]
        self._first_batch = state.get("first_batch", self._batch)
        self._checkpoints.earlier = state.get("earlier", ("", []))
        # The name may have the time in it, and so differ in each worker.
        is_elsewhere = Path(state.get("output_dir", "")).resolve() != Path(self._args.output_dir).resolve()
        if is_elsewhere and self._connection.is_this_launch(state.get("origin")):
            self._args.output_dir = state["output_dir"]


def _ticket(name: str, tokens: int, real_tokens: int) -> dict[str, Tensor]:
    """Takes no memory, and has the sizes that the Trainer counts."""
    one = torch.ones((), dtype=torch.long)
    return {name: one.expand(tokens), "attention_mask": one.expand(real_tokens)}
