"""`reknit scale`, `drain` and `stop`. Each sends a command to the supervisor that the run folder's log names."""

import socket
from argparse import Namespace
from pathlib import Path

import msgspec

from reknit.cli import Parser, flags
from reknit.core.messages import Answer, Command, CommandStatus, Drain, Scale, Stop
from reknit.errors import ReknitError, UsageError
from reknit.observe import text
from reknit.observe.log import find_run, is_running, read_writers
from reknit.observe.status import read_status
from reknit.system.ipc import Connection

_SCALE_DESCRIPTION = """\
Set the number of workers on this node, and return once the job trains with them.
Workers come and go between two steps, so no work is lost."""
_SCALE_EXAMPLES = """\
examples:
  reknit scale 4
  reknit scale runs/llama 6"""
_DRAIN_DESCRIPTION = """\
Remove one worker, on any node, once it has finished its step. It is not replaced
until `reknit scale` asks for more."""
_DRAIN_EXAMPLES = """\
examples:
  reknit drain 2
  reknit drain runs/llama 17"""
_STOP_DESCRIPTION = """\
Finish the step, write a checkpoint and end the job on every node.
To resume, run the same command on the same run folder."""
_STOP_EXAMPLES = """\
examples:
  reknit stop
  reknit stop runs/llama"""


def steering_parser(name: str, description: str, examples: str) -> Parser:
    parser = Parser(f"reknit {name}", description, examples)
    parser.add_argument("run", nargs="?", type=Path, metavar="DIR", help="a run folder (default: the newest)")
    parser.add_argument("--node", metavar="NAME", help="the node to ask, if the job has several on this machine")
    parser.add_argument(
        "--timeout", type=flags.duration, default=900.0, metavar="TIME", help="how long to wait for it (default: 15m)"
    )
    return parser


def steer(arguments: Namespace, command: Command) -> int:
    print(send(find_run(arguments.run, must_be_unique=True), command, timeout_s=arguments.timeout, node=arguments.node))
    return 0


def scale(argv: list[str]) -> int:
    parser = steering_parser("scale", _SCALE_DESCRIPTION, _SCALE_EXAMPLES)
    parser.add_argument("workers", type=int, metavar="N", help="how many workers this node is to run")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.workers < 0:
        parser.error("N cannot be negative")
    return steer(arguments, Scale(arguments.workers))


def drain(argv: list[str]) -> int:
    parser = steering_parser("drain", _DRAIN_DESCRIPTION, _DRAIN_EXAMPLES)
    parser.add_argument("worker", type=int, metavar="WORKER", help="its id, as `reknit status` shows it")
    arguments = parser.parse_intermixed_args(argv)
    return steer(arguments, Drain(arguments.worker))


def stop(argv: list[str]) -> int:
    return steer(steering_parser("stop", _STOP_DESCRIPTION, _STOP_EXAMPLES).parse_args(argv), Stop())


def send(run: Path, command: Command, *, timeout_s: float, node: str | None = None) -> str:
    """Wait until the command is carried out, and return what came of it."""
    control = _find_control(run, node, any_node=not isinstance(command, Scale))
    with socket.socket(socket.AF_UNIX) as unix_socket:
        unix_socket.settimeout(timeout_s)
        connection = Connection(unix_socket)
        try:
            unix_socket.connect(control)
            connection.send(command)
            answer: Answer = connection.receive(Answer, timeout_s)
        except (ConnectionResetError, msgspec.DecodeError):
            raise ReknitError("the supervisor went away without an answer: see `reknit status`") from None
        except PermissionError:
            raise UsageError(f"only the user who started the job in {run} can steer it") from None
        except TimeoutError:
            raise ReknitError(f"not done after {timeout_s:g} s. The request stands: see `reknit status`") from None
        except OSError as error:
            raise ReknitError(f"cannot reach the supervisor at {control}: {error.strerror or error}") from None
    message = text.one_line(answer.message)
    if answer.result is not CommandStatus.DONE:
        raise UsageError(message) if answer.result is CommandStatus.REFUSED else ReknitError(message)
    return message


def _find_control(run: Path, node: str | None, *, any_node: bool) -> str:
    # A large job's logs run to gigabytes, so try those that are most likely this machine's first.
    for host in (socket.gethostname(), None):
        unended = [writer.started for writer in read_writers(run, host) if not writer.ended]
        if here := {str(event.node): event.start for event in unended if event.start and is_running(event)}:
            break
    else:
        state = read_status(run)[0].state
        hosts = sorted({started.start.host for started in unended if started.start and is_running(started) is None})
        if hosts and state in ("running", "unknown"):
            raise UsageError(f"the job in {run} has no supervisor on this machine: run this on {', '.join(hosts)}")
        raise UsageError(f"the job in {run} is not running: it has {state}")
    if node in here or (node is None and (any_node or len(here) == 1)):
        return here[node or min(here)].control
    raise UsageError(f"the job's nodes on this machine are {', '.join(sorted(here))}: name one with --node")
