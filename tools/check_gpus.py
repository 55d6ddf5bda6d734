"""What `make test-gpu` runs: the tests for real GPUs and two measurements, and then a table to paste into a bug report.

The most important part comes first, and no part begins after the time is up. The arguments go to pytest.
"""

import importlib.metadata
import json
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch

import reknit

ROOT = Path(__file__).resolve().parents[1]
_WAYS = ROOT / "tests/e2e/gpu/test_ways_to_train.py"
_TIME_S = 420
_PACKAGES = ("transformers", "peft", "lightning", "bitsandbytes")


class Row(NamedTuple):
    name: str
    value: str
    is_failure: bool = False


class Test(NamedTuple):
    name: str
    outcome: str
    reason: str


def main(arguments: list[str]) -> int:
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU. `make test` runs the same tests on a simulated one")
    deadline, rows = time.monotonic() + _TIME_S, list(_versions())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows += map(_way, _run_tests([_WAYS], arguments, folder / "ways.xml", deadline))
        rows += _measure(folder / "figures.json") if time.monotonic() < deadline else [Row("Figures", "out of time")]
        rows += _others(_run_tests(_other_files(), arguments, folder / "others.xml", deadline))
    print(table(rows))
    return any(row.is_failure for row in rows)


def table(rows: list[Row]) -> str:
    """It is Markdown, and lines up as plain text too."""
    cells = [("reknit", reknit.__version__), ("---", "---"), *((name, _one_line(value)) for name, value, _ in rows)]
    width = max(len(name) for name, _ in cells)
    return "".join(f"\n| {name:<{width}} | {value} |" for name, value in cells)


def _versions() -> Iterator[Row]:
    names = Counter(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.version.cuda else None
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    yield Row("GPUs", ", ".join(f"{count} x {name}" for name, count in names.items()))
    yield Row("Python", platform.python_version())
    yield Row("torch", f"{torch.__version__}, CUDA {torch.version.cuda}, NCCL {nccl}")
    yield Row("Frameworks", ", ".join(f"{name} {installed.get(name, 'missing')}" for name in _PACKAGES))


def _other_files() -> list[Path]:
    """Only files that have tests for GPUs are loaded, since the rest need further packages or download a model."""
    folders = (ROOT / "tests/e2e" / name for name in ("gpu", "training", "manual"))
    files = (file for folder in folders for file in sorted(folder.glob("test_*.py")))
    return [file for file in files if file != _WAYS and re.search("@on_gpus|@on_every_device", file.read_text())]


def _run_tests(files: list[Path], arguments: list[str], report: Path, deadline: float) -> list[Test]:
    pytest = [sys.executable, "-m", "pytest", "-m", "gpu", *files]
    listing = subprocess.run([*pytest, "--collect-only", "-q", *arguments], cwd=ROOT, capture_output=True, text=True)
    if listing.returncode not in (0, 5):  # 5 means that the arguments choose no test in these files.
        print(listing.stdout, listing.stderr, file=sys.stderr)
        return [Test("pytest", "FAILED", "the tests could not be loaded")]
    tests = {name: Test(name, "not run", "out of time") for name in re.findall(r"\.py::(.+)", listing.stdout)}
    if tests and (left_s := deadline - time.monotonic()) > 0:
        flags = f"-v -n auto --maxprocesses 4 --maxschedchunk 1 --session-timeout {left_s:.0f}".split()
        subprocess.run([*pytest, *flags, f"--junit-xml={report}", *arguments], cwd=ROOT)
        tests |= {test.name: test for test in read_results(report)}
    return list(tests.values())


def read_results(report: Path) -> Iterator[Test]:
    for case in ElementTree.parse(report).iterfind(".//testcase[@name]"):
        problem = next((each for each in case if each.tag in ("failure", "error", "skipped")), None)
        if problem is None:
            yield Test(case.attrib["name"], "passed", "")
        else:
            outcome = "skipped" if problem.tag == "skipped" else "FAILED"
            yield Test(case.attrib["name"], outcome, problem.get("message", ""))


def _way(test: Test) -> Row:
    name = re.sub(r".*\[(.*)-gpu]", r"\1", test.name)
    return Row(name, f"{test.outcome}: {test.reason}".removesuffix(": "), test.outcome in ("FAILED", "not run"))


def _others(tests: list[Test]) -> list[Row]:
    counts = Counter(test.outcome for test in tests)
    failures = (Row("Failed", f"{test.name}: {test.reason}", True) for test in tests if test.outcome == "FAILED")
    return [Row("Other tests", ", ".join(f"{count} {outcome}" for outcome, count in counts.items())), *failures]


def _measure(file: Path) -> Iterator[Row]:
    subprocess.run([sys.executable, "-m", "bench", "gpu", "--json", file], cwd=ROOT)
    if not file.exists():
        yield Row("Figures", "FAILED: the benchmark did not run", True)
        return
    for row in json.loads(file.read_text())["measures"]["gpu"]["rows"]:
        if row["median"] is None:
            yield Row(row["what"].capitalize(), f"FAILED: {row['problem']}", True)
            continue
        ratio = f", {row['ratio']:.3f} x {row['peer']}" if row["ratio"] else ", DDP gave no result" * bool(row["peer"])
        yield Row(row["what"].capitalize(), f"{row['median']:.3g} {row['unit']}{ratio} ({row['note']})")


def _one_line(text: str) -> str:
    return text.partition("\n")[0][:200].replace("|", "\\|")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
