"""`reknit drain`."""

from reknit.cli.steering import steer, steering_parser
from reknit.core.commands import Drain

_DESCRIPTION = """\
Remove one worker, on any node, once it has finished its step. It is not replaced
until `reknit scale` asks for more."""

_EXAMPLES = """\
examples:
  reknit drain 2
  reknit drain runs/llama 17"""


def main(argv: list[str]) -> int:
    parser = steering_parser("drain", _DESCRIPTION, _EXAMPLES)
    parser.add_argument("worker", type=int, metavar="WORKER", help="its id, as `reknit status` shows it")
    arguments = parser.parse_intermixed_args(argv)
    return steer(arguments, Drain(arguments.worker))
