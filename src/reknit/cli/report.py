"""`reknit report`."""

from pathlib import Path

from reknit.cli import Parser
from reknit.errors import UsageError
from reknit.observe.log import find_run

_EXAMPLES = """\
examples:
  reknit report
  reknit report runs/llama -o llama.html"""


def main(argv: list[str]) -> int:
    parser = Parser("reknit report", "Write one self-contained HTML page about a run, live or over.", _EXAMPLES)
    parser.add_argument("run", nargs="?", type=Path, metavar="DIR", help="a run folder (default: the newest)")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: report.html in the run folder")
    arguments = parser.parse_args(argv)
    run = find_run(arguments.run)
    output = arguments.output or run / "report.html"
    if output.suffix == ".jsonl":
        raise UsageError(f"{output} looks like an event log: name an .html file")

    from reknit.observe.report import render_report  # matplotlib is too slow to import for `--help`.

    page = render_report(run)
    try:
        output.write_text(page, "utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None
    print(output)
    return 0
