"""Replays a trace through the elastic rules, and shows what each event did."""

import io
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from reknit.core import ElasticConfig, ElasticCoordinator, IllegalTransition, WorldSizeError, hashed_assignment
from reknit.errors import ReknitError
from reknit.simulate.trace import TimedEvent


@dataclass(frozen=True)
class ReplayedEvent:
    """What an accepted event did. `--json` prints these fields, so their names are public."""

    line: int
    time_s: float
    event: str
    worker: int
    name: str
    version: int
    world_size: int
    members: list[int]
    learning_rate: float
    warmup_learning_rate: float
    """The rate in the first step after the event."""
    moved_block: int
    moved_hashed: int


def replay(trace: Iterable[TimedEvent], config: ElasticConfig, *, strict: bool) -> Iterator[ReplayedEvent]:
    """Yield what each accepted event did. A refused event is listed on stderr, or raised if `strict`."""
    coordinator = ElasticCoordinator(config)
    blocks = hashed = _owners({})
    for timed in trace:
        try:
            snapshot = coordinator.apply(timed.event)
        except (IllegalTransition, WorldSizeError) as refusal:
            reason = str(refusal).replace(f"worker {timed.event.worker} ", f"worker {timed.name} ", 1)
            if strict:
                raise ReknitError(f"line {timed.line}: {reason}") from refusal
            print(f"reknit: skipped line {timed.line}: {reason}", file=sys.stderr)
            continue
        old_blocks, blocks = blocks, _owners(snapshot.assignment)
        old_hashed, hashed = hashed, _owners(hashed_assignment(snapshot.members, config.dataset_shards))
        yield ReplayedEvent(
            line=timed.line,
            time_s=timed.time_s,
            event=type(timed.event).__name__.lower(),
            worker=timed.event.worker,
            name=timed.name,
            version=snapshot.version,
            world_size=snapshot.world_size,
            members=snapshot.members,
            learning_rate=snapshot.scaled_learning_rate,
            warmup_learning_rate=coordinator.warmup_learning_rate(0),
            moved_block=_moved(old_blocks, blocks),
            moved_hashed=_moved(old_hashed, hashed),
        )


def print_table(events: Iterable[ReplayedEvent], trace: Sequence[TimedEvent], config: ElasticConfig) -> None:
    """Print a row for each event as it comes, then a summary."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For names that the locale cannot encode.
    time_width = max(len("time"), *(len(_clock(timed.time_s)) for timed in trace))
    name_width = max(len("worker"), *(len(timed.name) for timed in trace))
    row = f"{{:>{time_width}}}  {{:<5}}  {{:<{name_width}}}  {{:>7}}  {{:>5}}  {{:>9}}  {{:>11}}  {{:>12}}"
    if config.warmup_steps:
        row += "  {:>10}"
    print(
        row.format("time", "event", "worker", "version", "world", "rate", "block moved", "hashed moved", "first rate")
    )

    sizes: list[tuple[float, int]] = []
    moved_block = moved_hashed = 0
    for event in events:
        subject = _clock(event.time_s), event.event, event.name
        rate, first_rate = f"{event.learning_rate:.4g}", f"{event.warmup_learning_rate:.4g}"
        moved = f"{event.moved_block:,}", f"{event.moved_hashed:,}"
        print(row.format(*subject, event.version, event.world_size, rate, *moved, first_rate))
        sizes.append((event.time_s, event.world_size))
        moved_block += event.moved_block
        moved_hashed += event.moved_hashed

    duration = _clock(trace[-1].time_s - trace[0].time_s)
    print(f"\nevents        {len(sizes):,} accepted and {len(trace) - len(sizes):,} refused in {duration}")
    if sizes:
        print(f"world size    {_describe_sizes(sizes, end_s=trace[-1].time_s)}")
        print(
            f"shards moved  {moved_block:,} by blocks, {moved_hashed:,} by hashing ({config.dataset_shards:,} shards)"
        )


def _owners(assignment: Mapping[int, Sequence[int]]) -> NDArray[np.uint64]:
    """The member that holds each shard; empty for an empty world."""
    shards = np.fromiter(itertools.chain.from_iterable(assignment.values()), np.intp)
    owners = np.empty(len(shards), np.uint64)
    owners[shards] = np.fromiter(assignment, np.uint64).repeat([len(held) for held in assignment.values()])
    return owners


def _moved(before: NDArray[np.uint64], after: NDArray[np.uint64]) -> int:
    """How many shards passed from one member to another. None do when the world was empty, or becomes so."""
    return int(np.count_nonzero(before != after)) if before.size and after.size else 0


def _describe_sizes(sizes: list[tuple[float, int]], end_s: float) -> str:
    text = f"{sizes[-1][1]} at the end, {max(size for _, size in sizes)} at most"
    if (duration_s := end_s - sizes[0][0]) > 0:
        ends = [time_s for time_s, _ in sizes[1:]] + [end_s]
        worker_seconds = sum(size * (end - start) for (start, size), end in zip(sizes, ends, strict=True))
        text += f", {worker_seconds / duration_s:.1f} on average over time"
    return text


def _clock(time_s: float) -> str:
    minutes, seconds = divmod(round(time_s, 3), 60)
    hours, minutes = divmod(int(minutes), 60)
    return f"{hours}:{minutes:02}:{seconds:06.3f}".removesuffix(".000")
