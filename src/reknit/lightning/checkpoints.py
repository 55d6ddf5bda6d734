"""Ties Lightning's checkpoints to the job's own: what its hooks add to them, `ckpt_path`, and the best models."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import fsspec
from torch import Tensor

from reknit.frameworks.connection import Connection
from reknit.lightning import internals, packages
from reknit.training.api import bypassing_guards, checksums, codec

Entries = dict[tuple[str, ...], Any]
"""Entries of a checkpoint or of its `state_dict`, by their keys."""


class Checkpoints:
    def __init__(self, trainer: Any, connection: Connection, undo: ExitStack, before_load: Callable[[], None]) -> None:
        """`before_load` is called before Lightning loads a file into the optimizer."""
        self._trainer = trainer
        self._connection = connection
        self.callbacks = [
            each for each in trainer.callbacks if isinstance(each, packages.each("callbacks.ModelCheckpoint"))
        ]
        self._steps_of_best: dict[int, int] = {}
        owners = [trainer.lightning_module, *trainer.callbacks]
        self._has_hooks = any(internals.has_own_hook(each, "on_save_checkpoint") for each in owners)
        has_state = connection.has_state

        def load_modules(stock: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
            """The file may still shape the module, but the job's own state does not need it."""
            stock(None if has_state and path and not _exists(path) else path, *args, **kwargs)

        def load_training(stock: Callable[[], None]) -> None:
            before_load()
            if not has_state:
                stock()

        internals.watch_loading(trainer, undo, load_modules, load_training)

    def save(self, write: Callable[[], None], path: Any) -> None:
        new = [slot for slot, best in self._best() if best == Path(path)]
        self._steps_of_best |= dict.fromkeys(new, self._trainer.global_step)

        def save() -> None:
            write()
            for slot, best in self._best():
                self._connection.keep_best(slot, self._steps_of_best.get(slot, 0), best, is_new=slot in new)

        self._connection.save(save, "trainer.save_checkpoint")

    def fetch_best(self) -> None:
        for slot, best in self._best():
            self._connection.fetch_best(slot, self._steps_of_best.get(slot, 0), best)

    def warn_of_earlier(self) -> None:
        """For a job that starts from its first step. Lightning gives its new files other names."""
        for folder in (each.dirpath for each in self.callbacks if each.dirpath):
            if any(Path(folder).glob("*.ckpt")):
                self._connection.worker.warn(
                    f"the job has no checkpoint of its own and starts from step 1, although {folder} has Lightning's "
                    "checkpoints. To go on from one, pass it to fit(ckpt_path=...) and launch with a new run folder"
                )

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._steps_of_best, "entries": self._ask_hooks()[1] if self._has_hooks else {}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """What cannot travel, such as a configuration object, is as this worker's own hooks give it."""
        self._steps_of_best = dict(state["best"])
        if not (state["entries"] and self._has_hooks):
            return
        checkpoint, own = self._ask_hooks()
        if checksums(own) != checksums(state["entries"]):
            for (*above, key), value in state["entries"].items():
                holder = checkpoint[above[0]] if above else checkpoint
                holder[key] = codec.decode(value, self._connection.worker.device)
            internals.call_load_hooks(self._trainer, checkpoint)

    @bypassing_guards()
    def _ask_hooks(self) -> tuple[dict[str, Any], Entries]:
        """Returns a checkpoint, and what the hooks have put into it."""
        checkpoint, added = internals.dump_checkpoint(self._trainer)
        weights = self._trainer.lightning_module.state_dict()
        found: Entries = {(key,): checkpoint[key] for key in added}
        entries = checkpoint.get("state_dict", {}).items()
        found |= {("state_dict", key): each for key, each in entries if not _is_same(each, weights.get(key))}
        encoded = {}
        for key, value in found.items():
            with suppress(codec.Unstorable):
                encoded[key] = codec.encode(value)
        return checkpoint, encoded

    def _best(self) -> Iterator[tuple[int, Path]]:
        """One under a URL outlasts the machine anyway."""
        for slot, callback in enumerate(self.callbacks):
            if callback.monitor and callback.best_model_path and "://" not in callback.best_model_path:
                yield slot, Path(callback.best_model_path)


def _exists(path: Any) -> bool:
    system, name = fsspec.core.url_to_fs(str(path))
    return bool(system.exists(name))


def _is_same(saved: Any, own: Any) -> bool:
    """A module's own extra state travels with the module."""
    if type(saved) is Tensor and type(own) is Tensor:
        return saved.data_ptr() == own.data_ptr()
    return own is not None
