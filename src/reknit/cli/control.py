"""`reknit scale`, `drain`, `stop` and `checkpoint save`. Each sends a command to the supervisor that the log names."""

import socket
from argparse import Namespace
from pathlib import Path

import msgspec

from reknit.cli import Parser, flags, run_folder_parser
from reknit.core.messages import Answer, Command, CommandStatus, Drain, Save, Scale, Stop
from reknit.errors import ReknitError, UsageError
from reknit.observe import text
from reknit.observe.log import find_run, is_running, read_writers
from reknit.observe.status import read_status
from reknit.system.ipc import Connection

_SCALE = """\
Set the number of workers on this node, and return once the job trains with them.
Workers come and go between two steps, so no work is lost."""
_DRAIN = """\
Remove one worker, on any node, once it has finished its step. It is not replaced
until `reknit scale` asks for more."""
_STOP = """\
Finish the step, write a checkpoint and end the job on every node.
To resume, run the same command on the same run folder."""
_SAVE = """\
Have a live job write a checkpoint after its present step, and return once that is
published. Training waits for the write, and then goes on."""


def scale(argv: list[str]) -> int:
    parser = _parser("scale", _SCALE, "4", "runs/llama 6")
    parser.add_argument("workers", type=int, metavar="N", help="how many workers this node is to run")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.workers < 0:
        parser.error("N cannot be negative")
    return _send(Scale(arguments.workers), arguments)


def drain(argv: list[str]) -> int:
    parser = _parser("drain", _DRAIN, "2", "runs/llama 17")
    parser.add_argument("worker", type=int, metavar="WORKER", help="its id, as `reknit status` shows it")
    arguments = parser.parse_intermixed_args(argv)
    return _send(Drain(arguments.worker), arguments)


def stop(argv: list[str]) -> int:
    return _send(Stop(), _parser("stop", _STOP, "", "runs/llama").parse_args(argv))


def save(argv: list[str]) -> int:
    parser = _parser("checkpoint save", _SAVE, "", "runs/llama")
    if any("://" in word for word in argv):
        parser.error("this asks the running job, so DIR is its run folder, and not the URL of its checkpoints")
    return _send(Save(), parser.parse_args(argv))


def _parser(name: str, description: str, *examples: str) -> Parser:
    parser = run_folder_parser(name, description, *examples)
    parser.add_argument("--node", metavar="NAME", help="the node to ask, if the job has several on this machine")
    parser.add_argument(
        "--timeout", type=flags.duration, default=900.0, metavar="TIME", help="how long to wait for it (default: 15m)"
    )
    return parser


def _send(command: Command, arguments: Namespace) -> int:
    """Wait until the command has been carried out, and print the supervisor's answer."""
    run, timeout_s = find_run(arguments.run, must_be_unique=True), arguments.timeout
    control = _find_control(run, arguments.node, any_node=not isinstance(command, Scale))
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
            raise UsageError(f"only the user who started the job in {run} can control it") from None
        except TimeoutError:
            raise ReknitError(f"not done after {timeout_s:g} s. The request stands: see `reknit status`") from None
        except OSError as error:
            raise ReknitError(f"cannot reach the supervisor at {control}: {error.strerror or error}") from None
    message = text.one_line(answer.message)
    if answer.result is not CommandStatus.DONE:
        raise UsageError(message) if answer.result is CommandStatus.REFUSED else ReknitError(message)
    print(message)
    return 0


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
