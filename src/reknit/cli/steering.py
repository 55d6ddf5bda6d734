"""What `reknit scale`, `drain` and `stop` share."""

from argparse import Namespace
from pathlib import Path

from reknit.cli import Parser, flags
from reknit.core.commands import Command
from reknit.observe.client import send
from reknit.observe.log import find_run


def steering_parser(name: str, description: str, examples: str) -> Parser:
    parser = Parser(f"reknit {name}", description, examples)
    parser.add_argument("run", nargs="?", type=Path, metavar="DIR", help="a run folder (default: the newest)")
    parser.add_argument("--node", metavar="NAME", help="the node to ask, if the job has several on this machine")
    parser.add_argument(
        "--timeout", type=flags.duration, default=900.0, metavar="TIME", help="how long to wait for it (default: 15m)"
    )
    return parser


def steer(arguments: Namespace, command: Command) -> int:
    print(send(find_run(arguments.run, to_steer=True), command, timeout_s=arguments.timeout, node=arguments.node))
    return 0
