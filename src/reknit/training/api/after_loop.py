"""The calls of a `Loop` that an adapter needs in order to share an evaluation once that loop has ended."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch import nn

from reknit.training.api.loop import evaluation
from reknit.training.api.worker import Worker
from reknit.training.rounds import outputs
from reknit.training.rounds.last_group import LastGroup
from reknit.training.state.checksums import checksum
from reknit.training.step.evaluation import Evaluation

T = TypeVar("T")


class AfterLoop:
    def __init__(self, worker: Worker, group: LastGroup) -> None:
        self._worker = worker
        self._group = group

    @classmethod
    def find(cls, worker: Worker, call: str, model: nn.Module, describe_data: Callable[[], Any]) -> "AfterLoop | None":
        """None unless all workers of the last loop make this call, with the same weights and the same data."""
        group = worker.last_group
        if group and group.is_open and group.agrees_on(call, checksum([model.state_dict(), describe_data()])):
            return cls(worker, group)
        return None

    def evaluation(
        self, data: Any, fn: Callable[[Any], Any], call: str, **options: Any
    ) -> AbstractContextManager[Evaluation]:
        return evaluation(self._worker, data, fn, call, self._group, **options)

    def exchange(self, value: T, call: str) -> list[T]:
        parts = self._group.map(call, lambda group: outputs.pack(value, call))
        return outputs.unpack_all(parts, self._worker.device) or [value]
