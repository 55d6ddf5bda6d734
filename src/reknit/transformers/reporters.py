"""The callbacks that write logs and show progress. Only the lead has them, and its successor carries on."""

import json
import socket
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, ProgressCallback
from transformers.integrations import TensorBoardCallback

from reknit.frameworks.patching import replaced

_OF_TOOLS = {
    "llamafactory.train.callbacks.LogCallback": ("trainer_log.jsonl", "current_steps"),
    "llamafactory.train.callbacks.ReporterCallback": None,
}
"""With the file to which each appends a line of JSON for every log, and the key of the step in that line."""


def is_reporter(callback: object) -> bool:
    is_integration = type(callback).__module__.startswith("transformers.integrations.")
    return is_integration or type(callback) in (PrinterCallback, ProgressCallback) or _name_of(callback) in _OF_TOOLS


class Reporters:
    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        self._trainer = trainer
        self._handler = trainer.callback_handler
        self._all = list(self._handler.callbacks)
        self._reporters = list(filter(is_reporter, self._all))
        self._boards = [each for each in self._reporters if isinstance(each, TensorBoardCallback)]
        self.folders = [_folder_of(each, trainer.args) for each in self._boards]
        """For TensorBoard. A default one has the time in its name, so the first lead's is carried along."""
        self.close()
        undo.callback(self._put_back)

    def open(self) -> None:
        """Log the present step again, since the last lead may have been lost before it could."""
        trainer, step = self._trainer, self._trainer.state.global_step
        self._put_back()
        for board in self._boards:
            if board.tb_writer is None:  # TensorBoard hides what earlier files hold from `purge_step` on.
                board.tb_writer = _summary_writer(board.logging_dir, purge_step=step or None)
        self._call(self._reporters, "on_train_begin")
        for reporter in self._reporters:
            if lines := _OF_TOOLS.get(_name_of(reporter)):
                self._log_again(reporter, _cut_back(Path(trainer.args.output_dir, lines[0]), lines[1], step))
            elif not isinstance(reporter, PrinterCallback | ProgressCallback):
                self._log_again(reporter, step)

    def close(self) -> None:
        self._handler.callbacks = [each for each in self._handler.callbacks if not is_reporter(each)]

    def _put_back(self) -> None:
        """Also after training, since this worker may be the lead of a later evaluation."""
        for board, folder in zip(self._boards, self.folders, strict=False):
            board.logging_dir = folder
            if getattr(self._trainer.args, "logging_dir", None):  # Where transformers 4 looks for it.
                self._trainer.args.logging_dir = folder
        for place, callback in enumerate(self._all):
            if is_reporter(callback) and callback not in self._handler.callbacks:
                self._handler.callbacks.insert(place, callback)

    def _log_again(self, reporter: Any, from_step: int) -> None:
        state = self._trainer.state
        for count, entry in enumerate(history := state.log_history, 1):
            if entry["step"] >= from_step:
                with replaced(state, "log_history", history[:count]), replaced(state, "global_step", entry["step"]):
                    self._call([reporter], "on_log", logs={key: each for key, each in entry.items() if key != "step"})

    def _call(self, callbacks: list[Any], event: str, **kwargs: Any) -> None:
        trainer = self._trainer
        with replaced(self._handler, "callbacks", callbacks):
            self._handler.call_event(event, trainer.args, trainer.state, trainer.control, **kwargs)


def _name_of(callback: object) -> str:
    return f"{type(callback).__module__}.{type(callback).__name__}"


def _cut_back(log: Path, key: str, step: int) -> int:
    """Remove the lines from this step on. Returns the first step that the file then lacks, as on a new disk."""
    if not (step and log.exists()):
        return 0
    lines = log.read_text("utf-8").split("\n")[:-1]  # The last lead may have died within one.
    kept = {at: number for at, line in enumerate(lines) if (number := int(json.loads(line)[key])) < step}
    log.write_text("".join(f"{lines[at]}\n" for at in kept), "utf-8")
    return max(kept.values(), default=-1) + 1


def _folder_of(board: Any, args: Any) -> str:
    chosen = getattr(board, "logging_dir", None) or getattr(args, "logging_dir", None)
    return str(chosen or Path(args.output_dir, "runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}"))


def _summary_writer(folder: str, purge_step: int | None) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        return None  # The callback makes tensorboardX's.
    return SummaryWriter(folder, purge_step=purge_step)
