"""Keeps one continuous log, and a progress bar, through changes of the lead.

Every member keeps the rows that the lead may not have written yet. A new lead cuts the log back to before those, and
writes them again. So does a resume.
"""

import csv
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import fsspec

from reknit.frameworks.patching import wrapped
from reknit.lightning import internals

Row = tuple[int | None, dict[str, float]]


class Journal:
    """Keeps what one logger is told, until it is known whether this worker should write that."""

    def __init__(self, logger: Any, undo: ExitStack) -> None:
        self._logger = logger
        self._is_muted = False
        self._last_written: Row | None = None
        self._rows: list[Row] = []
        self._from_step = 0
        """No row in `_rows` is of an earlier step than this."""
        self._held: list[Row] | None = None
        self._log = logger.log_metrics
        undo.enter_context(wrapped(logger, "log_metrics", self._note))
        undo.callback(self._unmute)

    def mute(self) -> None:
        """Until this worker is the lead, and knows the job's folder."""
        if internals.has_files(self._logger):
            internals.mute(self._logger)
            self._is_muted = True

    def hold(self) -> None:
        """Write nothing until the job has said where it is: earlier hooks may log for a step that is long past."""
        self._held = []

    def release(self) -> None:
        held = self._held or []
        self._held = None
        for step, metrics in held:
            self._logger.log_metrics(metrics, step)

    def confirm(self, step: int) -> None:
        """The lead has written all rows so far. Those of `step` are kept: TensorBoard forgets only whole steps."""
        count = next((at for at, row in enumerate(self._rows) if row[0] == step), len(self._rows))
        self._last_written = self._rows[count - 1] if count else self._last_written
        self._rows = self._rows[count:]
        self._from_step = step

    def take_over(self, *, rewinds: bool) -> None:
        """A fit that has ended must not rewind, since a later one may have logged more."""
        logger = self._logger
        self._is_muted = False
        if internals.is_tensorboard(logger):
            internals.reopen_tensorboard(logger, self._from_step if rewinds else 0)
        elif internals.is_csv(logger):
            internals.reopen_csv(logger, self._mend_csv(rewinds=rewinds))
        for step, metrics in self._rows if rewinds else ():
            self._log(metrics, step)
        self.flush()

    def flush(self) -> None:
        if self._rows:
            self._logger.save()
            if internals.is_tensorboard(self._logger):
                self._logger.experiment.flush()

    def state_dict(self) -> dict[str, Any]:
        logger = self._logger
        rows = self._rows + (self._held or [])
        state = {"version": None, "rows": (self._last_written, rows, self._from_step)}
        if not internals.has_files(logger):
            return state
        return state | {"version": logger.version, "folder": self._folder()}

    def load_state_dict(self, state: dict[str, Any], keeps_folder: Callable[[str], bool]) -> None:
        folder = state.get("folder")
        if folder and folder != self._folder() and keeps_folder(str(Path(*folder))):
            internals.set_folder(self._logger, *folder)
        (self._last_written, self._rows, self._from_step) = state["rows"]
        self._held = None
        if state["version"] is not None:
            internals.set_version(self._logger, state["version"])

    def _folder(self) -> tuple[str, str]:
        folder = self._logger.save_dir
        return folder if "://" in folder else str(Path(folder).expanduser().absolute()), self._logger.name

    def _note(self, stock: Callable[..., None], metrics: Any, step: int | None = None) -> None:
        numbers = {}
        for name, value in metrics.items():
            with suppress(TypeError, ValueError, RuntimeError):
                numbers[name] = value if type(value) is int else float(value)
        (self._rows if self._held is None else self._held).append((step, numbers))
        if self._held is None:
            stock(metrics, step)

    def _mend_csv(self, *, rewinds: bool) -> list[str]:
        """Returns the columns."""
        system, path = fsspec.core.url_to_fs(f"{self._logger.log_dir}/metrics.csv")
        if not system.isfile(path):
            return []
        with system.open(path, "r", newline="") as file:
            lines = [line for line in file if line.endswith("\n")]  # The last lead may have died within one.
        rows = list(reader := csv.DictReader(lines))
        columns = list(reader.fieldnames or ())
        with system.open(draft := f"{path}.partial", "w", newline="") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(rows[: self._count_confirmed(rows)] if rewinds else rows)
        system.mv(draft, path)
        return columns

    def _count_confirmed(self, rows: list[dict[str, str]]) -> int:
        if self._last_written is None:
            return next((at for at, row in enumerate(rows) if float(row["step"]) >= self._from_step), len(rows))
        step, metrics = self._last_written
        found = (at for at, row in enumerate(rows, 1) if row["step"] == str(step) and all(map(row.get, metrics)))
        return max(found, default=len(rows))

    def _unmute(self) -> None:
        if self._is_muted:
            internals.unmute(self._logger)


def show_progress_bar(trainer: Any) -> None:
    """On a new lead, in the middle of an epoch."""
    if bar := trainer.progress_bar_callback:
        if not getattr(bar, "is_enabled", False):
            bar.enable()
            bar.on_train_start(trainer, trainer.lightning_module)
        bar.on_train_epoch_start(trainer, trainer.lightning_module)
