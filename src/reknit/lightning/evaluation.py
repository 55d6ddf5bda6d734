"""Shares out the batches of a validation or a test, and replays each through Lightning's loop on every member.

That is right only if all that a step leaves behind can be replayed: what it logs, its metrics, and what it appends to
the module's lists. So every member first runs one batch itself, and looks for other side effects. If there are any,
then or later, every member runs the remaining batches too.
"""

import builtins
import itertools
import math
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from reknit.errors import UsageError
from reknit.frameworks import data
from reknit.frameworks.connection import Connection, Sharers
from reknit.frameworks.patching import replaced
from reknit.lightning import internals, packages
from reknit.lightning.results import Results
from reknit.training.api import (
    Evaluation,
    Replayed,
    RunningMetrics,
    SideEffects,
    Tallies,
    can_send,
    fork_rng,
    needs_every_batch,
)

_MOST_ITEMS = 1 << 18
"""With more than this in its objects, a script's side effects would take too long to look for."""

Step = Callable[..., Any]
Item = tuple[Any, int]
"""A batch, and its index."""


class EvaluationLoop:
    def __init__(self, trainer: Any, connection: Connection, step: Step, undo: ExitStack) -> None:
        """`step` is the stock strategy's `validation_step` or `test_step`."""
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._connection = connection
        self._stock_step = step
        self._stage = "test" if trainer.state.fn == "test" else "validation"
        self._call = f"the {self._stage}"
        self._loop = internals.evaluation_loop(trainer)
        self._results = Results(trainer, undo, self._loop)
        self._replayed: list[Replayed] = []
        self._needs_outputs = False
        self._data: set[int] = set()
        """The ids of the datasets, and of what they hold."""
        self._replayable: set[int] = set()
        """The loaders of which this worker has run a batch that had no other side effects."""
        self._instead: Step | None = None
        """Takes the place of the step for the batch that Lightning is about to run."""
        internals.feed_evaluation(self._loop, undo, self._batches)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        instead = self._instead
        self._instead = None
        return (instead or self._run_here)(*args, **kwargs)

    def _run_here(self, *args: Any, **kwargs: Any) -> Any:
        with self._connection.on_every_member():
            return self._in_batch(*args, **kwargs)

    def _in_batch(self, *args: Any, **kwargs: Any) -> Any:
        """A validation steers the training, so a collective in one of its batches is refused."""
        with replaced(self._connection, "is_in_batch", self._stage == "validation"):
            return self._stock_step(*args, **kwargs)

    def _batches(self, loaders: list[Any], limits: list[float], undo: ExitStack) -> list[Iterator[Item]] | None:
        """One iterator for each loader. None leaves the evaluation to Lightning."""
        is_plain = all(type(each) is DataLoader and not data.is_stream(each) and len(each) for each in loaders)
        if not is_plain or self._has_hook("start"):  # Such a hook would come after the work on its batch.
            return None
        if needs_every_batch(getattr(self._module, f"{self._stage}_step"), self._module):
            return None
        datasets = [loader.dataset for loader in loaders]
        self._data = {id(part) for each in datasets for part in (each, *getattr(each, "__dict__", {}).values())}
        if not (sharers := self._connection.find_sharers(self._trainer, self._module, loaders, self._call)):
            return None
        self._needs_outputs = self._has_hook("end")
        device = self._connection.worker.device
        try:
            self._replayed = [RunningMetrics(self._module), self._results, Tallies(self._module, device)]
            return [
                self._of_loader(sharers, number, self._open(sharers, number, loader, undo), int(limit))
                for number, (loader, limit) in enumerate(zip(loaders, limits, strict=True))
            ]
        except UsageError:  # The loader cannot be taken apart, or a metric does not say how to join its states.
            return None

    def _has_hook(self, when: str) -> bool:
        hook = f"on_{self._stage}_batch_{when}"
        return any(internals.may_read_its_arguments(each, hook) for each in [self._module, *self._trainer.callbacks])

    def _open(self, sharers: Sharers, number: int, loader: Any, undo: ExitStack) -> Evaluation:
        def compute(batch: Any) -> Any:
            with internals.in_evaluation_step(self._loop, batch, shared.position, number) as arguments:
                output, *done = self._set_aside(self._in_batch, *arguments)
            result = [output if self._needs_outputs else None, *done]
            return result if can_send(result) else None

        undo.enter_context(fork_rng(self._connection.worker.device))
        shared = undo.enter_context(sharers.evaluation(loader, compute, self._call, is_bare=True))
        return shared

    def _of_loader(self, sharers: Sharers, number: int, shared: Evaluation, limit: int) -> Iterator[Item]:
        left = range(min(limit, len(shared)))
        may_share = all(sharers.exchange(number in self._replayable, self._call))
        if left and not may_share:
            self._instead = partial(self._probe, number)
            yield from shared.read(left[:1])
            left = left[1:]
            may_share = all(sharers.exchange(number in self._replayable, self._call))
        if may_share:
            left = yield from self._share(sharers, shared, left)
        yield from shared.read(left)

    def _probe(self, number: int, *args: Any, **kwargs: Any) -> Any:
        before = self._note_objects(_MOST_ITEMS)
        result = self._set_aside(self._run_here, *args, **kwargs)
        is_replayable = before.is_complete and not before.find(only_own=False)
        (self._replayable.add if is_replayable else self._replayable.discard)(number)
        return self._replay(result)

    def _share(self, sharers: Sharers, shared: Evaluation, left: range) -> Generator[Item, None, range]:
        """Returns the batches that could not be shared."""
        rounds = shared.each_round(left, first_count=self._connection.worker.member.world_size)
        while left:
            before = self._note_objects()
            results = next(rounds)
            if any(sharers.exchange(bool(before.find(only_own=True)), self._call)) or None in results:
                if lost := before.take_back():
                    raise UsageError(
                        f"{self._stage}_step changes {lost[0]} for some batches only, and each member runs other "
                        "batches. Collect such values in a list attribute of the module, or in a torchmetrics metric"
                    )
                break
            done, left = left[: len(results)], left[len(results) :]
            items = shared.read(done) if self._needs_outputs else zip(itertools.repeat(internals.PLACEHOLDER), done)
            for item, result in zip(items, results, strict=True):
                self._instead = partial(self._replay, result)
                yield item
        return left

    def _set_aside(self, step: Step, *args: Any, **kwargs: Any) -> list[Any]:
        self._results.batch = args[0]
        with ExitStack() as stack:
            done = [stack.enter_context(each.set_aside()) for each in self._replayed]
            return [step(*args, **kwargs), *done]

    def _replay(self, result: list[Any], *_: Any, **__: Any) -> Any:
        output, *done = result
        for each, own in zip(self._replayed, done, strict=True):
            each.add([own])
        self._results.replay([0], f"{self._stage}_step")
        return output

    def _note_objects(self, max_items: float = math.inf) -> SideEffects:
        trainer, module = self._trainer, self._module
        script = vars(sys.modules[type(module).__module__])
        callbacks = [each for each in trainer.callbacks if not packages.is_lightnings(type(each).__module__)]
        roots = {"self": module, "the datamodule": trainer.datamodule, "the callbacks": callbacks, "the script": script}
        metrics = {id(each) for each in module.modules() if type(each).__module__.startswith("torchmetrics.")}
        kinds = ("Trainer", "loggers.Logger", "strategies.Strategy", "callbacks.ProgressBar")
        opaque = tuple(each for kind in kinds for each in packages.each(kind))
        return SideEffects(roots, opaque, {*metrics, *self._data, id(vars(builtins)), id(trainer.strategy)}, max_items)
