"""Runs reknit and its peers in turn on the same work, and prints each figure beside its target.

Give it the machine to itself. It exits with 1 if reknit could not be measured, but not for a missed target.
"""

import argparse
import json
import os
import platform
import signal
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import reknit
from bench import texts
from bench.linux import is_isolated, isolate
from bench.measures import MEASURES
from bench.rows import Row
from bench.settings import GPUS


def main() -> int:
    arguments = _parse()
    if not is_isolated() and {"sft", "lengths"}.intersection(arguments.measures or MEASURES):
        texts.download()
    isolate()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # Unwinding ends every job.
    machine = {
        "cores": len(os.sched_getaffinity(0)),
        "gpus": GPUS,
        "load": round(os.getloadavg()[0], 2),
        "python": platform.python_version(),
        "torch": version("torch"),
        "reknit": reknit.__version__,
    }
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    if 0 < GPUS < 3:
        print("Workers share a GPU, and NCCL connects them through sockets. With a GPU each, the times would differ.")
    report: dict[str, Any] = {"machine": machine, "measures": {}}
    rows: list[Row] = []
    for name in arguments.measures or MEASURES:
        began = time.monotonic()
        measured = _run(name, arguments.runs)
        seconds = time.monotonic() - began
        print(f"  took {seconds:.0f} s", flush=True)
        rows += measured
        report["measures"][name] = {"seconds": seconds, "rows": [row.as_json() for row in measured]}
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    verdicts = [row.is_met for row in rows if row.target]
    print(f"\nTargets: {verdicts.count(True)} met, {verdicts.count(False)} missed, {verdicts.count(None)} not judged")
    return int(any(row.series.problem and row.series.name.startswith("reknit") for row in rows))


def _run(name: str, runs: int | None) -> list[Row]:
    measure, rows = MEASURES[name], []
    print(f"\n{name}: {measure.__doc__}", flush=True)
    for row in measure(runs) if runs else measure():
        print(f"  {row}", flush=True)
        rows.append(row)
    return rows


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog="measures:\n" + "\n".join(f"  {name:<16} {measure.__doc__}" for name, measure in MEASURES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help="default: all")
    parser.add_argument("--runs", type=int, metavar="N", help="in place of each measure's own number")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every value there, after each measure")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.measures if name not in MEASURES]:
        parser.error(f"there is no measure {unknown[0]!r}: choose from {', '.join(MEASURES)}")
    if arguments.runs is not None and arguments.runs < 1:
        parser.error("--runs must be at least 1")
    if arguments.json and (arguments.json.is_dir() or not os.access(arguments.json.parent, os.W_OK)):
        parser.error(f"cannot write {arguments.json}")
    return arguments


if __name__ == "__main__":
    sys.exit(main())
