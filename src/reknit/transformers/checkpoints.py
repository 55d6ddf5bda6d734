"""Ties the Trainer's `checkpoint-N` folders to the job's own checkpoints."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reknit.errors import CheckpointError
from reknit.frameworks.connection import Connection
from reknit.transformers import internals

_FOLDER = re.compile(r"checkpoint-(\d+)")
_NOT_THE_MODEL = ("optimizer.pt",)


class Checkpoints:
    def __init__(self, trainer: Any, connection: Connection) -> None:
        self._trainer = trainer
        self._connection = connection
        self.earlier: tuple[str, list[str]] = "", []
        """Where an earlier run's folders are to go, and their names."""

    def save(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        trainer, connection = self._trainer, self._connection

        name = f"checkpoint-{trainer.state.global_step}"

        def save() -> Any:
            self._set_aside(name)
            with internals.keeping_configs(trainer.model):
                stock(*args, **kwargs)
            internals.copy_generators(Path(trainer.args.output_dir, name), connection.reference_world_size)
            for step, path in self._best():
                connection.keep_best(0, step, path, is_new=step == trainer.state.global_step, without=_NOT_THE_MODEL)
            return trainer.state.best_model_checkpoint

        trainer.store_flos()
        trainer.state.best_model_checkpoint = connection.save(save, "the Trainer's save")

    def load_best(self, stock: Callable[[], None]) -> None:
        if not self.fetch_best() and self._connection.worker.is_lead:
            raise CheckpointError(
                f"the best model is not in {self._trainer.state.best_model_checkpoint}, and the job's checkpoint "
                "folder has no copy. Put it back and launch again, or remove load_best_model_at_end to keep the last"
            )
        stock()

    def fetch_best(self) -> bool:
        """Returns whether it is there now. One that an earlier launch had in another folder comes into this one's."""
        for step, path in self._best():
            if not path.exists():
                path = Path(self._trainer.args.output_dir, path.name)
                self._trainer.state.best_model_checkpoint = str(path)
                return self._connection.fetch_best(0, step, path)
        return True

    def note_earlier(self) -> None:
        """For a job that starts from its first step."""
        folder = Path(self._trainer.args.output_dir)
        if self._trainer.args.save_strategy != "no" and (names := _checkpoints_in(folder)):
            aside = next(name for at in itertools.count(1) if not (folder / (name := f"earlier-run-{at}")).exists())
            self.earlier = aside, names
            self._connection.worker.warn(
                f"the job has no checkpoint of its own and starts from step 1, although {folder} has the Trainer's "
                f"checkpoints. Those that it would overwrite or delete will be moved to {folder / aside}. To go on "
                "from one, pass it as resume_from_checkpoint and launch with a new run folder"
            )

    def _set_aside(self, name: str) -> None:
        """Not before the save of `name` would harm them, since the script may have loaded its model from one."""
        folder, limit = Path(self._trainer.args.output_dir), self._trainer.args.save_total_limit
        aside, names = self.earlier
        left = [each for each in names if (folder / each).exists() and not (folder / aside / each).exists()]
        too_many = max(len({*_checkpoints_in(folder), name}) - limit, 0) if limit else 0
        for each in (each for at, each in enumerate(left) if at < too_many or each == name):
            (folder / aside).mkdir(exist_ok=True)
            (folder / each).rename(folder / aside / each)

    def _best(self) -> list[tuple[int, Path]]:
        path = Path(self._trainer.state.best_model_checkpoint or "")
        return [(int(found[1]), path)] if (found := _FOLDER.fullmatch(path.name)) else []


def _checkpoints_in(folder: Path) -> list[str]:
    """The oldest come first."""
    found = (each for each in folder.glob("checkpoint-*") if _FOLDER.fullmatch(each.name))
    return [each.name for each in sorted(found, key=lambda each: each.stat().st_mtime)]
