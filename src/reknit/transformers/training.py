"""One call of `trainer.train()`. The methods stand in for the Trainer's, in the order in which it calls them."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer

from reknit.errors import ReknitError
from reknit.frameworks import data
from reknit.frameworks.connection import Connection
from reknit.frameworks.patching import replaced, wrapped
from reknit.training.api import Bookkeeping, CallbackAttributes, Loop, Start, to_device
from reknit.transformers import evaluation, internals, refusals
from reknit.transformers.reporters import Reporters, is_reporter

Stock = Callable[..., Any]


class _Counts(NamedTuple):
    """What one micro-batch adds to the Trainer's counters."""

    items: Any
    """What its loss is a sum over, or None if the model returns a mean."""
    flos: float
    tokens: int
    real_tokens: int


class _Endless(IterableDataset[int]):
    def __iter__(self) -> Iterator[int]:
        return itertools.count()


class Training(Bookkeeping):
    """The Trainer takes `gradient_accumulation_steps` placeholders for each step. The last one stands for all work."""

    def __init__(self, trainer: Any, connection: Connection) -> None:
        self._trainer = trainer
        self._args = trainer.args
        self._connection = connection
        self._worker = worker = connection.worker
        self._undo = ExitStack()
        self._per_step = self._args.gradient_accumulation_steps * connection.reference_world_size
        callbacks = [each for each in trainer.callback_handler.callbacks if not is_reporter(each)]
        carrier = partial(
            CallbackAttributes, model=trainer.model, device=worker.device, warn=worker.warn, opaque=internals.OPAQUE
        )
        self._callbacks = carrier(callbacks)
        self._subclass = carrier([trainer], ignored=internals.own_attributes(trainer))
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
        if checkpoint and self._connection.has_state:
            checkpoint = None  # The job's own state is newer, and the lead may be writing to that folder.
        self._on_start = partial(internals.evaluate_on_start, trainer, ignore_keys_for_eval)
        self._evaluates_on_start = self._args.eval_on_start
        with undo:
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
            (trainer, "get_total_train_batch_size", self._get_total_train_batch_size),
            (trainer, "get_batch_samples", self._get_batch_samples),
            (trainer, "training_step", self._training_step),
            (trainer, "floating_point_ops", self._floating_point_ops),
            (handler, "on_substep_end", self._on_substep_end),
            (handler, "on_step_end", self._on_step_end),
            (handler, "on_epoch_end", self._on_epoch_end),
        ]:
            undo.enter_context(wrapped(owner, name, cast(Stock, wrapper)))
        internals.install(trainer, undo, self._after_step, self._save_checkpoint)
        undo.enter_context(replaced(self._args, "eval_on_start", False))  # It must wait for the job's weights.
        stock = Trainer.evaluation_loop

        def evaluation_loop(own: Any, *args: Any, **kwargs: Any) -> Any:
            loop = partial(evaluation.evaluation_loop, self._connection, stock) if own is trainer else stock
            return loop(own, *args, **kwargs)

        # On the base class, since a subclass's own loop must get real batches.
        undo.enter_context(replaced(Trainer, "evaluation_loop", evaluation_loop))

    def _get_train_dataloader(self, stock: Stock) -> Any:
        if self._connection.loop:  # A callback wants it.
            return stock()
        self._prepared = stock()
        self._loader = loader = internals.bare_loader(self._prepared)
        refusals.FRAMEWORK.refuse(data.find_obstacles(loader))
        size, accumulation = self._connection.reference_world_size, self._args.gradient_accumulation_steps
        if data.is_stream(loader):
            self._batches = None
            self._rank_batches = self._args.max_steps * accumulation
            self._tickets = DataLoader(_Endless())
        else:
            # Under DDP, `drop_last` also drops the batches that not every rank would get.
            self._batches = len(loader) - (len(loader) % size if loader.drop_last and len(loader) > size else 0)
            self._rank_batches = math.ceil(self._batches / size)
            tickets: Any = range(math.ceil(self._rank_batches / accumulation) * accumulation)
            self._tickets = DataLoader(tickets)
        return self._tickets

    def _num_examples(self, stock: Stock, loader: Any) -> Any:
        return stock(self._prepared if loader is self._tickets else loader)

    def _get_total_train_batch_size(self, stock: Stock, args: Any) -> Any:
        return stock(args) * self._connection.reference_world_size

    def _get_batch_samples(self, stock: Stock, tickets: Any, count: int, device: Any) -> tuple[list[Any], Any]:
        """The boundary between two steps."""
        if not self._next_step():
            return [], None
        name = getattr(self._trainer.model, "main_input_name", "input_ids")

        # Counts from the host cost no wait for the GPU. But a subclass's own way to count may need the model.
        where = device if internals.counts_in_its_own_way(self._trainer) else torch.device("cpu")

        def count_in(batch: Any) -> tuple[Any, ...]:
            return stock(iter([batch]), 1, where)[1], float(self._stock_flos(batch)), *self._count_tokens(batch, name)

        self._counts = counts = list(
            itertools.starmap(_Counts, self._loop.gather(lambda batch: [count_in(batch)], where, "the count of tokens"))
        )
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
        if is_first and self._evaluates_on_start and self._loop.passes.step == self._first_step:
            self._on_start()
        return True

    def _begin(self) -> None:
        trainer, state = self._trainer, self._trainer.state
        trainer.callback_handler.train_dataloader = self._prepared
        internals.settle_lazy_attributes(trainer.model)
        optimizer = internals.bare_optimizer(trainer.optimizer)
        own = set(trainer.model.parameters())
        tracked = {"model": trainer.model, "optimizer": optimizer, "scheduler": trainer.lr_scheduler, "trainer": self}
        # Such as those of a loss in sentence-transformers.
        if others := [each for group in optimizer.param_groups for each in group["params"] if each not in own]:
            tracked["other_parameters"] = nn.ParameterList(others)
        if trainer.accelerator.scaler is not None:
            tracked["scaler"] = trainer.accelerator.scaler
        per_epoch = math.ceil(self._rank_batches / self._args.gradient_accumulation_steps)
        self._epoch, self._steps_into_epoch = divmod(state.global_step, per_epoch)
        self._first_step = state.global_step + 1
        self._worker.track(tracked, internals.is_from_the_base_model)
        self._connection.begin_loop(
            self._loader,
            Start(state.global_step, self._epoch, self._steps_into_epoch),
            internals.recipe_of(self._args, trainer.model),
            self._follow_lead,
            micro_batches_per_step=self._per_step,
            has_epochs=True,
            epochs=self._batches and state.num_train_epochs,
            max_steps=state.max_steps,
            max_batches=self._batches,
        )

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
        count = len(self._counts)

        def micro_batch(batch: Any, position: int) -> None:
            with self._watching_numbers():
                stock(model, to_device(batch, self._connection.worker.device), num_items_in_batch)

        def backward(loss: Tensor) -> None:
            self._loop.backward(loss * count, 1.0, trainer.accelerator.scaler)  # The Trainer's losses are to be summed.

        # A member without a micro-batch must leave evaluation mode too.
        model.train()
        getattr(trainer.optimizer, "train", lambda: None)()
        with internals.accumulating(trainer, count, self._per_step, backward):
            _, done = self._loop.map_micro_batches(micro_batch, [self._tallies])
        self._steps_into_epoch = self._steps_into_epoch + 1
        self._ends_epoch = done.ends_epoch
        return self._as_loss(done.metrics.loss)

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
                self._connection.worker.warn(
                    f"the training step changes trainer.{name}. Each worker runs that step for its own batches, and "
                    "again after a fault, so the value differs between workers. If the loss depends on it, compute it "
                    "from state.global_step instead"
                )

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
        trainer.control.should_training_stop |= self._epoch + 1 >= trainer.state.num_train_epochs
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

    def _save_checkpoint(self, stock: Stock, *args: Any, **kwargs: Any) -> None:
        def save() -> Any:
            with internals.keeping_configs(self._trainer.model):
                stock(*args, **kwargs)
            return state.best_model_checkpoint

        state = self._trainer.state
        self._trainer.store_flos()
        state.best_model_checkpoint = self._connection.run_on_lead(save, "the Trainer's save", is_a_save=True)

    def _follow_lead(self, is_lead: bool) -> None:
        trainer = self._trainer
        was_lead = self._was_lead
        self._was_lead = is_lead
        internals.set_main_process(trainer, is_lead)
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
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._callbacks.restoring(state["callbacks"]), self._subclass.restoring(state["subclass"]):
            internals.restore(self._trainer, state)
        self._epoch, self._steps_into_epoch, self._first_step, self._is_between_epochs = state["position"]
        self._running_loss.zero_()
        self._carried_loss = state["running_loss"]
        self._reporters.folders = state["tensorboard"]


def _ticket(name: str, tokens: int, real_tokens: int) -> dict[str, Tensor]:
    """Takes no memory, and has the sizes that the Trainer counts."""
    one = torch.ones((), dtype=torch.long)
    return {name: one.expand(tokens), "attention_mask": one.expand(real_tokens)}
