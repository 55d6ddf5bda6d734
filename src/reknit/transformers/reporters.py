"""The callbacks that write logs and show progress. Only the lead has them, and its successor carries on."""

import socket
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import PrinterCallback, ProgressCallback
from transformers.integrations import TensorBoardCallback

from reknit.frameworks.patching import replaced


def is_reporter(callback: object) -> bool:
    is_integration = type(callback).__module__.startswith("transformers.integrations.")
    return is_integration or type(callback) in (PrinterCallback, ProgressCallback)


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
        integrations = [each for each in self._reporters if not isinstance(each, PrinterCallback | ProgressCallback)]
        for entry in trainer.state.log_history:
            if entry["step"] == step:
                self._call(integrations, "on_log", logs={key: each for key, each in entry.items() if key != "step"})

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

    def _call(self, callbacks: list[Any], event: str, **kwargs: Any) -> None:
        trainer = self._trainer
        with replaced(self._handler, "callbacks", callbacks):
            self._handler.call_event(event, trainer.args, trainer.state, trainer.control, **kwargs)


def _folder_of(board: Any, args: Any) -> str:
    chosen = getattr(board, "logging_dir", None) or getattr(args, "logging_dir", None)
    return str(chosen or Path(args.output_dir, "runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}"))


def _summary_writer(folder: str, purge_step: int | None) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        return None  # The callback makes tensorboardX's.
    return SummaryWriter(folder, purge_step=purge_step)
