"""`reknit status` and `reknit report`."""

from pathlib import Path

import msgspec

from reknit.cli import run_folder_parser
from reknit.errors import UsageError
from reknit.observe.log import find_run
from reknit.observe.status import describe, read_status


def status(argv: list[str]) -> int:
    description = "Show the state of a live, finished or crashed job."
    parser = run_folder_parser("status", description, "", "runs/llama --json | jq .step")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args(argv)
    status, job = read_status(find_run(arguments.run))
    print(msgspec.json.encode(status).decode() if arguments.json else describe(status, job))
    return 0


def report(argv: list[str]) -> int:
    description = "Write one self-contained HTML page about a run, live or over."
    parser = run_folder_parser("report", description, "", "runs/llama -o llama.html")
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
