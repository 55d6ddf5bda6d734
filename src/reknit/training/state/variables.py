"""The script's own variables, which no joiner is sent. reknit reads them to find schedulers, and to name a mistake."""

import itertools
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from reknit.training.process import frames
from reknit.training.rng import GENERATORS, generator_state
from reknit.training.state.checksums import checksums
from reknit.training.state.data_flow import flows_in
from reknit.training.state.objects import is_helper, is_own_class, read_attributes
from reknit.training.state.reach import reach
from reknit.training.state.snapshots import SCALARS, Snapshots, find_changed
from reknit.training.state.tracked import TrackedObjects
from reknit.training.tensors import is_plain

TRACK_IT = (
    "Compute it from step.number. Or start a new run, which keeps such state in a dict or an object that you give to "
    "job.track"
)
_MOST_VALUES = 20_000
_MOST_COMPARED = 256
_SHOWN = 6
_ITERATORS: tuple[type, ...] = (itertools.count, type(iter([])), type(iter(())), type(iter(range(0))))
_SNAPSHOT = Snapshots(0, by_identity=True)


class Summary(NamedTuple):
    """Stands for a variable's value in another process."""

    checksum: int
    is_counter: bool
    """It is a whole number or a generator, and so no timer or running loss."""
    is_generator: bool


Summaries = dict[str, Summary]


class ScriptVariables:
    def __init__(self, tracked: TrackedObjects) -> None:
        """Make it when the loop starts."""
        self._tracked = tracked
        self._loops = frames.scripts_for_statements()
        self._at_start = self.snapshot()
        self._flows = flows_in([(each.code, each.line) for each in self._loops], frames.scripts_variables())
        self._first_counters = self._read_counters()

    def read(self) -> dict[str, Any]:
        """By their paths, as in `meter.values[0]`. What the tracked modules hold in plain attributes comes last."""
        modules = dict(self._tracked.index().modules)
        skipped = {*self._tracked.ids(), *map(id, modules.values())}
        held = {".".join(key): each for key, each in read_attributes(modules).items() if type(each) not in SCALARS}

        def enters(value: Any) -> bool:
            if id(value) in skipped or issubclass(type(value), Optimizer | Dataset | DataLoader):
                return False
            return issubclass(type(value), nn.Module) or is_helper(value) or is_own_class(type(value))

        own = frames.scripts_variables().items()
        roots = {name: each for name, each in own if type(each) in SCALARS or id(each) not in skipped}
        return dict(reach(roots | held, enters, _MOST_VALUES))

    def snapshot(self) -> dict[str, object]:
        return _SNAPSHOT(_states(self.read()))

    def changed_since(self, snapshot: Mapping[str, object]) -> dict[str, Any]:
        """Only those that the loop keeps from step to step, as far as its code shows."""
        values = _states(self.read())
        changed = find_changed(snapshot, _SNAPSHOT(values))
        kept = {root for root in set(map(root_of, changed)) if self.is_kept(root)}
        return {path: values[path] for path in changed if root_of(path) in kept}

    def summarize(self) -> Summaries:
        """Those that have changed in the loop."""
        changed = dict(itertools.islice(self.changed_since(self._at_start).items(), _MOST_COMPARED))
        generators = {path: generator_state(each) for path, each in changed.items() if type(each) in GENERATORS}
        return {
            path: Summary(checksum, path in generators or type(changed[path]) in (int, bool), path in generators)
            for path, checksum in checksums(changed | generators).items()
        }

    def counters(self) -> dict[str, int]:
        """A checksum of each number that the loop has changed, keeps, and trains with."""
        return dict(self._read_counters().items() - self._first_counters.items())

    def suspects(self) -> list[str]:
        """The untracked variables that the loop writes and keeps, first those that it trains with. Then any others."""
        flows, values = self._flows, frames.scripts_variables()
        bearing = flows.to_gradient | flows.to_update
        names = sorted(flows.written & values.keys(), key=lambda name: (name not in bearing, name))
        own = (name for name in names if not type(values[name]).__module__.startswith("reknit."))
        return [*(name for name in own if self.is_kept(name) and not self._is_tracked(values[name])), *self.summarize()]

    def is_kept(self, name: str) -> bool:
        """False if each step assigns this variable before it reads it."""
        uses = (each.reads_first(name) for each in self._loops)
        return next((each for each in uses if each is not None), True)

    def is_read_after_the_loop(self, name: str) -> bool:
        return any(each.reads_first(name, after=True) for each in self._loops)

    def describe(self, paths: Iterable[str]) -> str:
        """As in "`count` (train.py:12), `ema`". Each variable comes once."""
        first = {root_of(path): path for path in reversed(list(paths))}
        shown = []
        for root, path in list(reversed(first.items()))[:_SHOWN]:
            line = next(filter(None, (each.where_set(root) for each in self._loops)), None)
            shown.append(f"`{path}` ({line})" if line else f"`{path}`")
        return ", ".join(shown + ["and more"] * (len(first) > _SHOWN))

    def _read_counters(self) -> dict[str, int]:
        """A generator counts if it bears on the update. One that only the loss draws from may be meant to differ."""
        flows = self._flows
        values = frames.scripts_variables() if flows.to_gradient or flows.to_update else {}
        found = {name: values.get(name) for name in flows.to_gradient | flows.to_update if self.is_kept(name)}
        states: dict[str, Any] = {name: each for name, each in found.items() if type(each) in (int, float)}
        states = {name: each for name, each in states.items() if name in flows.written}
        drawn = (item for item in found.items() if item[0] in flows.to_update and type(item[1]) in GENERATORS)
        return checksums(states | {name: generator_state(each) for name, each in drawn})

    def _is_tracked(self, value: Any) -> bool:
        return type(value) not in SCALARS and id(value) in self._tracked.ids()


def find_differing(summaries: list[Summaries]) -> dict[str, bool]:
    """The variables in which workers differ, each with whether it is a counter. The counters come first."""
    paths = {path: each.is_counter for one in summaries for path, each in one.items()}
    differing = (item for item in paths.items() if len({one.get(item[0]) for one in summaries}) > 1)
    return dict(sorted(differing, key=lambda item: not item[1]))


def root_of(path: str) -> str:
    return re.split(r"\W", path, maxsplit=1)[0]


def _states(values: dict[str, Any]) -> dict[str, Any]:
    """The values that hold something themselves. An iterator stands for how far it has come."""
    states: dict[str, Any] = {}
    for path, value in values.items():
        kind = type(value)
        if kind in _ITERATORS:
            states[path] = (
                int(re.sub(r"\D", "", repr(value))) if kind is itertools.count else operator.length_hint(value)
            )
        elif kind in (list, dict, set):
            states[path] = float(len(value))
        elif kind is nn.Parameter and is_plain(value):
            states[path] = value.data  # A snapshot shows no write to a parameter, so this always counts as changed.
        elif kind in (*SCALARS, *GENERATORS, np.ndarray) or (kind is Tensor and is_plain(value)):
            states[path] = value
    return states
