"""A result, and how it is shown."""

import statistics
from dataclasses import dataclass
from typing import Any

from bench.turns import Series


@dataclass(frozen=True)
class Target:
    bound: float
    at_least: bool = False
    absolute: bool = False
    """It bounds the median itself, and not its ratio to the peer's."""

    def is_met(self, value: float) -> bool:
        return value >= self.bound if self.at_least else value <= self.bound


@dataclass(frozen=True)
class Row:
    what: str
    series: Series[float]
    unit: str
    peer: Series[float] | None = None
    target: Target | None = None
    paired: bool = False
    """Each value was taken next to the peer's of the same index, so the ratio is the median of their ratios."""
    note: str = ""

    @property
    def median(self) -> float | None:
        return statistics.median(self.series.values) if self.series.values else None

    @property
    def ratio(self) -> float | None:
        if self.median is None or self.peer is None or not self.peer.values:
            return None
        if self.paired:
            return paired_ratio(self.series.values, self.peer.values)
        return self.median / statistics.median(self.peer.values)

    @property
    def is_met(self) -> bool | None:
        """None without a target, or without all that it takes to judge."""
        if self.target is None or self.series.problem:
            return None
        value = self.median if self.target.absolute else self.ratio
        return None if value is None else self.target.is_met(value)

    def __str__(self) -> str:
        values = self.series.values
        parts = [f"{f'{self.what}: {self.series.name}':<58}"]
        if self.median is None:
            parts.append(f"{'no result':>12}")
        else:
            parts += [f"{_number(self.median):>7} {self.unit:<5}", f"{_spread(values):<25}", f"n={len(values):<3}"]
        if self.peer is not None:
            parts.append(f"{'?' if self.ratio is None else f'{self.ratio:.3f}'} x {self.peer.name}")
        if target := self.target:
            bound = f"{'>=' if target.at_least else '<='} {target.bound:g} {self.unit if target.absolute else 'x'}"
            parts.append(f"| target {bound}: { {True: 'met', False: 'MISSED', None: 'not judged'}[self.is_met] }")
        parts += [f"({remark})" for remark in (self.series.problem, self.note) if remark]
        return " ".join(parts).rstrip()

    def as_json(self) -> dict[str, Any]:
        return {
            "what": self.what,
            "system": self.series.name,
            "unit": self.unit,
            "median": self.median,
            "values": self.series.values,
            "peer": self.peer and self.peer.name,
            "ratio": self.ratio,
            "target": self.target and vars(self.target),
            "met": self.is_met,
            "problem": self.series.problem,
            "note": self.note,
        }


def paired_ratio(values: list[float], peers: list[float]) -> float:
    return statistics.median(value / peer for value, peer in zip(values, peers, strict=False))


def _spread(values: list[float]) -> str:
    if len(values) < 8:
        return f"range {_number(min(values))} to {_number(max(values))}"
    low, _, high = statistics.quantiles(values, n=4)
    return f"quartiles {_number(low)} to {_number(high)}"


def _number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}" if abs(value) >= 1 else f"{value:.3f}"
