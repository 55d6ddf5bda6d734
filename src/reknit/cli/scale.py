"""`reknit scale`."""

from reknit.cli.steering import steer, steering_parser
from reknit.core.commands import Scale

_DESCRIPTION = """\
Set the number of workers on this node, and return once the job trains with them.
Workers come and go between two steps, so no work is lost."""

_EXAMPLES = """\
examples:
  reknit scale 4
  reknit scale runs/llama 6"""


def main(argv: list[str]) -> int:
    parser = steering_parser("scale", _DESCRIPTION, _EXAMPLES)
    parser.add_argument("workers", type=int, metavar="N", help="how many workers this node is to run")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.workers < 0:
        parser.error("N cannot be negative")
    return steer(arguments, Scale(arguments.workers))
