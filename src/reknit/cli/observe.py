"""`reknit status` and `reknit report`."""

from pathlib import Path

import msgspec

from reknit.cli import Parser
from reknit.errors import UsageError
from reknit.observe.log import find_run
from reknit.observe.status import describe, read_status

_STATUS_EXAMPLES = """\
examples:
  reknit status
  reknit status runs/llama --json | jq .step"""
_REPORT_EXAMPLES = """\
examples:
  reknit report
  reknit report runs/llama -o llama.html"""


def status(argv: list[str]) -> int:
    parser = Parser("reknit status", "Show the state of a live, finished or crashed job.", _STATUS_EXAMPLES)
    parser.add_argument("run", nargs="?", type=Path, metavar="DIR", help="a run folder (default: the newest)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args(argv)
    status, job = read_status(find_run(arguments.run))
    print(msgspec.json.encode(status).decode() if arguments.json else describe(status, job))
    return 0


def report(argv: list[str]) -> int:
    parser = Parser("reknit report", "Write one self-contained HTML page about a run, live or over.", _REPORT_EXAMPLES)
    parser.add_argument("run", nargs="?", type=Path, metavar="DIR", help="a run folder (default: the newest)")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: report.html in the run folder")
    arguments = parser.parse_args(argv)
    run = find_run(arguments.run)
    output = arguments.output or run / "report.html"
    if output.suffix == ".jsonl":
        raise UsageError(f"{output} looks like an event log: name an .html file")

    from reknit.observe.report.page import render_report  # matplotlib is too slow to import for `--help`.

    page = render_report(run)
    try:
        output.write_text(page, "utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None
    print(output)
    return 0
