"""`reknit rendezvous`."""

from reknit.cli import Parser
from reknit.rendezvous.config import C10D_PORT, parse_endpoint
from reknit.rendezvous.stores.tcp_server import serve_until_signal

_EXAMPLES = """\
example:
  head$ reknit rendezvous head:29400
  node$ reknit run --nnodes 2:8 --rdzv-backend c10d --rdzv-endpoint head:29400 --rdzv-id JOB train.py

The store has no authentication, so listen on a trusted network only."""


def main(argv: list[str]) -> int:
    parser = Parser(
        "reknit rendezvous",
        "Host the store for jobs of several machines, so that they can lose any node that trains.\n"
        "It serves any number of jobs, each under its own --rdzv-id, until it is stopped.",
        _EXAMPLES,
    )
    parser.add_argument(
        "endpoint",
        metavar="HOST[:PORT]",
        help=f"where to listen; 0.0.0.0 is every interface (default port: {C10D_PORT}; 0 picks a free one)",
    )
    serve_until_signal(parse_endpoint(parser.parse_args(argv).endpoint, C10D_PORT))
    return 0
