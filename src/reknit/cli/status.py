"""`reknit status`."""

from pathlib import Path

import msgspec

from reknit.cli import Parser
from reknit.observe.log import find_run
from reknit.observe.status import describe, read_status

_EXAMPLES = """\
examples:
  reknit status
  reknit status runs/llama --json | jq .step"""


def main(argv: list[str]) -> int:
    parser = Parser("reknit status", "Show the state of a live, finished or crashed job.", _EXAMPLES)
    parser.add_argument("run", nargs="?", type=Path, metavar="DIR", help="a run folder (default: the newest)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args(argv)
    status, job = read_status(find_run(arguments.run))
    print(msgspec.json.encode(status).decode() if arguments.json else describe(status, job))
    return 0
