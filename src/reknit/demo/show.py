"""The demo's schedule of faults for the second run, and what it prints."""

import re
import signal
import textwrap
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from reknit.core.events import count
from reknit.demo.run import MAX_WORKERS, Run, find_hardware
from reknit.errors import UsageError

_SHORTEST_TEXT = 100
_LONGEST_TEXT = 5_000_000
"""The demo reads less than this in all, so more would only slow its start."""


class _Fault(NamedTuple):
    due: float
    """When to inject it, as a fraction of the steps."""
    members: int
    """How many must be present, so that the job has recovered from the fault before."""
    inject: Callable[[Run], str]
    needs_gpu: bool = False


def _grow(run: Run) -> str:
    run.command("scale", str(MAX_WORKERS))
    return f"reknit scale {MAX_WORKERS}"


_FAULTS = [
    _Fault(0.10, 3, lambda run: f"SIGKILL to {run.signal_member(signal.SIGKILL, lead=False)}"),
    _Fault(0.25, 3, lambda run: f"SIGSTOP to {run.signal_member(signal.SIGSTOP, lead=False)}"),
    _Fault(0.35, 3, lambda run: f"a CUDA error on {run.signal_member(signal.SIGUSR2, lead=True)}", needs_gpu=True),
    _Fault(0.45, 3, _grow),
    _Fault(0.60, 4, lambda run: f"SIGKILL to {run.signal_member(signal.SIGKILL, lead=True)}"),
]


def show(data: Path | None, steps: int | None, folder: Path) -> int:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    text, text_file = _read_text(data), folder / "text.txt"
    try:
        folder.mkdir(parents=True)
        text_file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot make the new folder {folder}: {error.strerror}") from None
    hardware = find_hardware()
    steps = steps or hardware.steps
    console.print(f"Training a character-level transformer on {len(text):,} characters for {steps} steps, twice.")
    console.print(f"The workers use {count(hardware.gpus, 'GPU') + ' and NCCL' if hardware.gpus else 'the CPU'}.")

    console.print("\n1. Undisturbed, on 2 workers", style="bold")
    with closing(Run(folder / "undisturbed", hardware, 2, text_file, steps)) as run:
        _watch(console, run, steps, [])
        undisturbed = run.result()

    timeout = f"heartbeat timeout: {hardware.heartbeat_timeout_s:g} s"
    console.print(f"\n2. Through faults, from 3 workers ({timeout})", style="bold")
    with closing(Run(folder / "disturbed", hardware, 3, text_file, steps)) as run:
        _watch(console, run, steps, [fault for fault in _FAULTS if hardware.gpus or not fault.needs_gpu])
        disturbed = run.result()
        report = folder / "report.html"
        has_report = run.command("report", "-o", str(report)).wait() == 0

    console.print("\nA sample from the model that went through the faults:", style="bold")
    console.print(textwrap.indent(textwrap.fill(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", disturbed["sample"]), 76), "  "))
    console.print("\nSHA-256 of the final weights:", style="bold")
    console.print(f"  undisturbed  {undisturbed['hash']}\n  with faults  {disturbed['hash']}")
    if is_same := undisturbed["hash"] == disturbed["hash"]:
        console.print("The weights are identical, bit for bit.", style="bold green")
    else:
        console.print("The weights differ. This is a bug in reknit.", style="bold red")
    if has_report:
        console.print(f"\nThe report on the second run is {report}")
    return 0 if is_same else 1


def _read_text(data: Path | None) -> str:
    if data is None:
        from pydoc_data.topics import topics

        return re.sub(r"[-=*~+]{4,}|\s+", " ", " ".join(topics.values())).replace("  ", " ")
    try:
        with data.open(encoding="utf-8-sig") as file:
            text = file.read(_LONGEST_TEXT)
    except OSError as error:
        raise UsageError(f"cannot read {data}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{data} is not UTF-8 text") from None
    if len(text) < _SHORTEST_TEXT:
        raise UsageError(f"{data} has {len(text)} characters, and the demo needs at least {_SHORTEST_TEXT}")
    return text


def _watch(console: Console, run: Run, steps: int, faults: list[_Fault]) -> None:
    columns = TextColumn("  step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}")
    quarters_shown = 0
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=4) as progress:
        bar = progress.add_task("starting", total=steps)
        is_running = True
        while is_running:
            time.sleep(0.05)
            is_running = run.is_running
            for event in run.new_events():
                if line := _describe(event):
                    console.print(f"      {line}")
            state = f"loss {run.loss:.3f}, {len(run.members)} workers" if run.step else "starting"
            progress.update(bar, completed=run.step, description=state)
            if not console.is_terminal and 4 * run.step // steps > quarters_shown:
                quarters_shown = 4 * run.step // steps
                console.print(f"  step {run.step}/{steps}: {state}")
            is_short = bool(faults) and len(run.members) != faults[0].members
            # Slow steps would distort the measured time of a recovery.
            run.slow_down(is_short and not run.is_recovering)
            is_ready = faults and not (is_short or run.is_recovering)
            if is_ready and is_running and faults[0].due * steps <= run.step < 0.9 * steps:
                console.print(f"  step {run.step}: {faults.pop(0).inject(run)}", style="yellow")
    if faults:
        console.print(f"  The run ended before {len(faults)} of the faults were due: try more --steps.")


def _describe(event: dict[str, Any]) -> str | None:
    match event["kind"]:
        case "worker_lost":
            return f"worker {event['worker']} is lost in step {event['step']} ({event['cause']})"
        case "worker_joined":
            return f"worker {event['worker']} has copied the state from a peer, after step {event['step']}"
        case "recovered":
            return f"cost: {event['seconds'] * 1000:,.0f} ms until step {event['step']} was committed"
    return None
