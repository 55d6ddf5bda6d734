"""Fetches micro-batches, in this process or ahead of time in a DataLoader's."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker as loader_process

from reknit.training.data.plan import Processes
from reknit.training.process.signals import stop_signals

Task = TypeVar("Task")
Result = TypeVar("Result")


class Loader(Generic[Task, Result]):
    """Turns a stream of tasks into their results, in order. Task i goes to process i modulo `num_workers`."""

    def __init__(
        self, fetch: Callable[[Task], Result], dataset: Any, processes: Processes, device: torch.device
    ) -> None:
        self._fetching = _Fetching(fetch, dataset)
        self.processes = processes
        self._device = device
        self._tasks = _Tasks()
        self._loader: DataLoader[Result] | None = None

    def start(self, tasks: Iterator[Task], seed: int) -> Iterator[Result]:
        """Drop whatever was fetched ahead, and go on with `tasks`. New processes get `seed` in their worker info."""
        if not (processes := self.processes).num_workers:
            return map(self._fetching.fetch, tasks)
        if self._loader is None:
            self._loader = DataLoader(
                self._fetching,  # type: ignore[arg-type]
                batch_size=None,
                sampler=self._tasks,
                collate_fn=_as_it_is,
                num_workers=processes.num_workers,
                persistent_workers=True,
                pin_memory=processes.pin_memory and self._device.type == "cuda",
                worker_init_fn=partial(_show_dataset, processes.worker_init_fn),
                prefetch_factor=processes.prefetch_factor,
                timeout=processes.timeout,
                multiprocessing_context=processes.multiprocessing_context,
                generator=torch.Generator().manual_seed(seed),
            )
        self._tasks.current = tasks
        return iter(self._loader)

    def close(self) -> None:
        """The processes end when the last iterator is dropped too. A later `start` copies the dataset afresh."""
        self._loader = None


@contextmanager
def as_only_reader() -> Iterator[None]:
    """Hide this loader process from a dataset that would split itself by `get_worker_info()`."""
    info = loader_process._worker_info
    loader_process._worker_info = None
    try:
        yield
    finally:
        loader_process._worker_info = info


class _Tasks:
    current: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.current


@dataclass
class _Fetching:
    fetch: Callable[[Any], Any]
    dataset: Any

    def __getitem__(self, task: Any) -> Any:
        return self.fetch(task)


def _as_it_is(result: Any) -> Any:
    return result


def _show_dataset(scripts_own: Callable[[int], None] | None, number: int) -> None:
    info: Any = loader_process._worker_info
    object.__setattr__(info, "dataset", info.dataset.dataset)  # The script's own, as `get_worker_info` promises.
    set_up_process(scripts_own, number)


def set_up_process(scripts_own: Callable[[int], None] | None, number: int) -> None:
    _leave_stopping_to_the_parent()
    if scripts_own is not None:
        scripts_own(number)


def _leave_stopping_to_the_parent() -> None:
    """A terminal or a scheduler signals every process of a job, and the parent needs this one to finish its step."""
    if not hasattr(signal, "sigwaitinfo"):
        return
    parent = os.getppid()
    signals = stop_signals()
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)

    def listen() -> None:
        while (sent := signal.sigwaitinfo(signals)).si_pid != parent or sent.si_signo != signal.SIGTERM:
            pass
        os._exit(0)

    threading.Thread(target=listen, name="reknit-signals", daemon=True).start()
