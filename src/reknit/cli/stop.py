"""`reknit stop`."""

from reknit.cli.steering import steer, steering_parser
from reknit.core.commands import Stop

_DESCRIPTION = """\
Finish the step, write a checkpoint and end the job on every node.
To resume, run the same command on the same run folder."""

_EXAMPLES = """\
examples:
  reknit stop
  reknit stop runs/llama"""


def main(argv: list[str]) -> int:
    return steer(steering_parser("stop", _DESCRIPTION, _EXAMPLES).parse_args(argv), Stop())
